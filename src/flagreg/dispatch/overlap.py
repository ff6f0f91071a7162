"""Tells whether a call's written operands share memory with its others."""

from collections.abc import Callable

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import finder, is_dense, is_expanded, span


def _extent(tensor: Tensor) -> tuple[int, int]:
    start, width = torch.sym_int(tensor.storage_offset()), tensor.element_size()
    return start * width, (start + span(tensor.shape, tensor.stride())) * width


def _collide(target: Tensor, other: Tensor, *, may_coincide: bool) -> bool:
    ours, theirs = _extent(target), _extent(other)
    if may_coincide and (ours, target.stride()) == (theirs, other.stride()):
        return False
    return max(ours[0], theirs[0]) < min(ours[1], theirs[1])


def partly_overlap(target: Tensor, other: Tensor) -> bool:
    """Whether two dense views share some elements. PyTorch looks for no other overlap."""
    can_tell = torch_runtime.shares_storage(target, other) and is_dense(target) and is_dense(other)
    return can_tell and _collide(target, other, may_coincide=True)


def overlapping(op: Op) -> Callable[[Args, Kwargs], bool]:
    """Tests whether a written operand is expanded, or shares elements with another operand.

    A pointwise op may write to the very view that it reads, as in `x += x`.
    """
    written = finder(op.written)
    others = finder(a for a in op.arguments if a not in op.written)
    is_alias, may_coincide = torch_runtime.shares_storage, op.is_pointwise

    def test(args: Args, kwargs: Kwargs) -> bool:
        for target in written(args, kwargs):
            if 0 in target.stride() and is_expanded(target):
                return True
            for other in others(args, kwargs):
                if is_alias(target, other) and _collide(target, other, may_coincide=may_coincide):
                    return True
        return False

    return test
