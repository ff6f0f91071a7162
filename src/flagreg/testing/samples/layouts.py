"""Variations of where a call's operands lie in memory."""

from dataclasses import replace

import torch
from torch import Tensor

from flagreg.compat.torch_runtime import negative_view
from flagreg.testing.calls import Alias, Call
from flagreg.testing.comparison.outcome import surrounding
from flagreg.testing.samples import shapes
from flagreg.testing.samples.forms import Inapplicable


def _in_order(tensor: Tensor, dims: list[int]) -> Tensor:
    """Lays a tensor out with these dimensions from the outermost to the innermost."""
    return torch.empty_permuted(tensor.shape, dims, dtype=tensor.dtype).copy_(tensor)


def transposed(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4:
        return channels_last(tensor)
    return _in_order(tensor, list(reversed(range(tensor.ndim))))


def channels_last(tensor: Tensor) -> Tensor:
    return _in_order(tensor, [0, *range(2, tensor.ndim), 1]) if tensor.ndim > 3 else tensor


def permuted(tensor: Tensor) -> Tensor:
    """Swaps the two dimensions before the last, as attention does with heads and positions."""
    last = tensor.ndim - 1
    return _in_order(tensor, [*range(last - 2), last - 1, last - 2, last]) if last > 1 else tensor


def _wider(tensor: Tensor, columns: int) -> Tensor:
    return torch.full((*tensor.shape[:-1], columns), surrounding(tensor), dtype=tensor.dtype)


def sliced(tensor: Tensor) -> Tensor:
    """Lays a tensor out as every other column of a wider one."""
    return _wider(tensor, 2 * tensor.size(-1))[..., ::2].copy_(tensor) if tensor.ndim else tensor


def narrowed(tensor: Tensor) -> Tensor:
    """Lays a tensor out as the first columns of a wider one, whose rows are not aligned."""
    if not tensor.ndim:
        return tensor
    return _wider(tensor, 2 * tensor.size(-1) + 1)[..., : tensor.size(-1)].copy_(tensor)


def padded(tensor: Tensor) -> Tensor:
    """Lays a tensor out as the first columns of a wider one, whose rows are aligned.

    A compiler may then load several columns at once, past the last.
    """
    if not tensor.ndim:
        return tensor
    return _wider(tensor, tensor.size(-1) // 16 * 16 + 16)[..., : tensor.size(-1)].copy_(tensor)


def misaligned(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def conjugate(tensor: Tensor) -> Tensor:
    return tensor.conj().resolve_conj().conj()


def negative(tensor: Tensor) -> Tensor:
    return negative_view(-tensor) if tensor.is_floating_point() else tensor


def expanded(call: Call, target: str) -> Call:
    """Expands one value to every element, as the gradient of a sum does."""
    if call.writes(target):
        raise Inapplicable
    return overlapping_itself(call, target)


def overlapping_itself(call: Call, target: str) -> Call:
    tensor = call.operands[target]
    return call.having({target: shapes.first_element(tensor).expand(tensor.shape)})


def aliased(call: Call, target: str) -> Call:
    """Puts an input in the memory of the written operand, `place=shift` elements along."""
    place, _, shift = target.partition("=")
    owner = next(at for at in call.operands if call.writes(at))
    read, written = call.operands[place], call.operands[owner]
    if place == owner or (read.shape, read.dtype) != (written.shape, written.dtype):
        raise Inapplicable
    return replace(call.having({owner: read}), alias=Alias(place, owner, int(shift)))


def out_of_shape(call: Call, target: str) -> Call:
    def misfit(tensor: Tensor) -> Tensor:
        return tensor.new_ones(0 if target == "empty" else (tensor.numel() + 1, 2))

    return call.having({at: misfit(t) for at, t in call.operands.items() if at not in call.inputs})
