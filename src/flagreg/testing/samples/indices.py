"""Variations of index operands. The CPU checks their bounds, and so decides which are valid."""

from contextlib import suppress

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.samples import shapes
from flagreg.testing.samples.forms import Inapplicable, with_outputs


def places(call: Call) -> list[str]:
    """The operands that hold positions."""
    found = (at for at, t in call.inputs.items() if at not in call.data and t.numel())
    return [place for place in found if call.inputs[place].dtype in (torch.int64, torch.int32)]


def negative(call: Call, target: str) -> Call:
    """Counts every other index from the end."""
    index = call.inputs[target]
    is_even = torch.arange(index.numel()).view(index.shape) % 2 == 0
    return call.having({target: torch.where(is_even & (index >= 0), ~index, index)})


def repeated(call: Call, target: str) -> Call:
    index = call.inputs[target]
    return call.having({target: torch.full_like(index, int(index.max()))})


def at_ends(call: Call, target: str) -> Call:
    """Moves the least index to 0, and the greatest to the last position that the op accepts."""
    index = call.inputs[target]
    for size in sorted(shapes.sizes(call), reverse=True):
        moved = index.where(index != index.min(), 0).where(index != index.max(), size - 1)
        with suppress(RuntimeError, IndexError):
            with_outputs(changed := call.having({target: moved})).run_on_copies()
            return changed
    raise Inapplicable


def _indexed_by(call: Call, indices: list[Tensor | None]) -> Call:
    changed = call.having({"indices": indices})
    if (values := call.arguments.get("values")) is not None:
        shape = torch.ops.aten.index(call.arguments["self"], indices).shape
        cycle = torch.arange(shape.numel()) % values.numel()
        changed = changed.having({"values": values.flatten()[cycle].view(shape)})
    return changed


def as_mask(call: Call, target: str) -> Call:
    """Selects with a mask over this many leading dimensions."""
    shape = call.arguments["self"].shape[: int(target)]
    return _indexed_by(call, [torch.arange(shape.numel()).view(shape) % 3 != 1])


def on_dimension(call: Call, target: str) -> Call:
    """Indexes one dimension, and leaves those before it whole, as `x[:, index]` does."""
    size = call.arguments["self"].size(dim := int(target))
    return _indexed_by(call, [*[None] * dim, torch.randperm(size)[: max(size - 1, 1)]])
