"""Runs a call on a device, and collects its results and its effects on memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flagreg.testing.calls import Call, cells, misalignment

MARGIN = 64
"""The cells on either side of each operand, where a stray write lands and shows."""


@dataclass(frozen=True)
class Outcome:
    values: dict[str, Any]
    """The results, as `result` or `result[0]`, and the operands that the op writes."""
    devices: dict[str, str]
    aliases: dict[str, str | None]
    """The operand whose memory each result shares."""
    corrupted: dict[str, str]
    """How each operand, or the memory around it, changed when it should not have."""

    @staticmethod
    def of(call: Call, returned: Any) -> "Outcome":
        """The outcome of a call that has just run on its own operands. Nothing is copied."""
        results, operands = named(returned), call.operands
        tensors = {name: value for name, value in results.items() if isinstance(value, Tensor)}
        owners = {tensor.untyped_storage(): place for place, tensor in operands.items()}
        return Outcome(
            values=results | {place: t for place, t in operands.items() if call.writes(place)},
            devices={name: str(tensor.device) for name, tensor in tensors.items()},
            aliases={n: owners.get(t.untyped_storage()) for n, t in tensors.items() if t.numel()},
            corrupted={},
        )

    def on_cpu(self) -> "Outcome":
        tensors = {name: v for name, v in self.values.items() if isinstance(v, Tensor)}
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return replace(self, values=self.values | copies)


def filler(dtype: torch.dtype) -> float:
    """The value for guard cells. An integer may be read as an index, so it is a small one."""
    return 77.0 if dtype.is_floating_point else 1


def named(result: Any) -> dict[str, Any]:
    if isinstance(result, list | tuple):
        return {f"result[{index}]": item for index, item in enumerate(result)}
    return {"result": result}


def _memory(tensor: Tensor) -> Tensor:
    margin = torch.full((MARGIN,), filler(tensor.dtype), dtype=tensor.dtype)
    return torch.cat([margin, margin[: misalignment(tensor)], cells(tensor), margin])


def _view(memory: Tensor, like: Tensor) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), MARGIN + misalignment(like))


def _packed(tensor: Tensor) -> Tensor:
    """Flattens a tensor to a stride of 1, which `contiguous` does not ensure for one element."""
    flat = tensor.flatten()
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = _packed(a), _packed(b)
    if a.dtype is torch.bool:  # any byte but 0 is true, and a copy may change which
        return torch.equal(a.view(torch.uint8) != 0, b.view(torch.uint8) != 0)
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def observe(
    call: Call,
    device: torch.device,
    during: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Outcome:
    """Runs a call on guarded copies of its operands. `during` is entered for the call alone."""
    before = {place: _memory(tensor) for place, tensor in call.operands.items()}
    memory = {
        at: m.to("cpu" if at in call.on_cpu else device, copy=True) for at, m in before.items()
    }
    operands = {place: _view(memory[place], tensor) for place, tensor in call.operands.items()}
    placed = call.having(operands).bound_for(device)
    with during():
        returned = placed.run()

    in_place = Outcome.of(placed, returned)
    outcome = in_place.on_cpu()
    written = {place: tensor for place, tensor in operands.items() if call.writes(place)}

    corrupted = {}
    for place, tensor in call.operands.items():
        after = memory[place].cpu()
        if place in written and written[place].shape != tensor.shape:
            continue  # it was resized, and may have grown into its margin
        if place in written:
            _view(before[place], tensor).copy_(_view(after, tensor))
        elif operands[place].shape != tensor.shape:
            corrupted[place] = f"the shape of `{place}` changed"
        if not same_bits(before[place], after):
            intact = same_bits(*(_view(m, tensor) for m in (before[place], after)))
            corrupted[place] = (
                f"memory around `{place}` changed" if intact else f"`{place}` changed"
            )

    # The allocator may give these blocks to the next run, where they would pass for its results.
    for name, owner in outcome.aliases.items():
        if owner is None and (tensor := in_place.values[name]).device == device:
            cells(tensor.detach()).fill_(filler(tensor.dtype))
    return replace(outcome, corrupted=corrupted)
