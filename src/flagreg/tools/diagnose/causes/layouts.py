"""Keeps an operand's layout while its shape, dtype or values change."""

import torch
from torch import Tensor

from flagreg.dispatch.operands import span
from flagreg.testing.calls import misalignment
from flagreg.testing.comparison.outcome import filler


def placed(tensor: Tensor, stride: tuple[int, ...], offset: int) -> Tensor:
    """A copy with these strides, whose gaps hold the guard value."""
    length = offset + span(tensor.shape, stride)
    memory = torch.full((length,), filler(tensor.dtype), dtype=tensor.dtype)
    view = memory.as_strided(tensor.shape, stride, offset)
    distinct = tuple(slice(None if step else 1) for step in stride)
    view[distinct].copy_(tensor[distinct])
    return view


def dense(tensor: Tensor) -> Tensor:
    """A contiguous copy, which is as misaligned as the tensor."""
    return placed(tensor, torch.empty(tensor.shape, device="meta").stride(), misalignment(tensor))


def like(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy with a model's order of dimensions, gaps, expanded dimensions and misalignment.

    Dimensions are matched from the last.
    """
    extra = tensor.ndim - model.ndim
    layout = [(1, span(model.shape, model.stride()) or 1)] * max(extra, 0)
    layout += list(zip(model.shape, model.stride(), strict=True))[max(-extra, 0) :]
    # A dimension that the model has lost leaves no gap.
    theirs = sorted(zip(model.stride(), model.shape, strict=True))
    ends = {1} | {step * size for step, size in theirs if size > 1}
    if model.is_contiguous():
        stride = list(torch.empty(tensor.shape, device="meta").stride())
    else:
        stride, reach = [0] * tensor.ndim, 1
        for dim in sorted(range(tensor.ndim), key=lambda dim: (layout[dim][1], -dim)):
            size, step = layout[dim]
            if step or size == 1:
                stride[dim] = reach * (2 if size > 1 and step not in ends else 1)
                reach = stride[dim] * max(tensor.size(dim), 1)
    offset = misalignment(model) % max(16 // tensor.element_size(), 1) or bool(misalignment(model))
    return placed(tensor, tuple(stride), int(offset))
