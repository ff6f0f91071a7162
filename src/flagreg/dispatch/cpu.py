"""Runs one call on the CPU, as if it had run on its operands' device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.torch_runtime import tree_map
from flagreg.dispatch import overlap
from flagreg.dispatch.operands import finder

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def run_on_cpu(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Copies the operands over, and the results back. Operands that the op writes are written."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    devices: list[torch.device] = []
    is_overlapping = op.mutates and overlap.overlapping(op)(args, kwargs)
    copy_of = _copier_of_storages() if is_overlapping else Tensor.cpu

    # The CPU's `tril` and `triu` write past the end of an `out=` whose batches are permuted.
    for out in finder(a for a in op.written if a.is_out)(args, kwargs):
        if not (out.is_cpu or is_overlapping):
            copies[id(out)] = out, out.cpu().contiguous()

    def to_cpu(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type != "cpu":
            devices.insert(0, value)
            return torch.device("cpu")
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        devices.append(value.device)
        if id(value) not in copies:
            copies[id(value)] = value, copy_of(value)
        return copies[id(value)][1]

    cpu_kwargs = tree_map(to_cpu, kwargs)
    result = _dispatch(op, tree_map(to_cpu, args), cpu_kwargs)

    # An op that returns an operand, written or not, must return the caller's own.
    originals = {id(copy): operand for operand, copy in copies.values()}
    for operand in finder(op.written)(args, kwargs):
        copy = copies[id(operand)][1] if id(operand) in copies else operand
        if operand.shape != copy.shape:
            operand.resize_(copy.shape)
        originals[id(copy)] = operand if copy is operand else operand.copy_(copy)

    def to_device(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        return value.to(devices[0]) if isinstance(value, Tensor) and devices else value

    return tree_map(to_device, result)


def _dispatch(op: Op, args: Args, kwargs: Kwargs) -> Any:
    # A GPU counts integers into bins, as a mixture of experts needs, and the CPU does not.
    if op.key == "histc.default" and args[0].dtype in _INTEGERS:
        return op.dispatch(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return op.dispatch(*args, **kwargs)


def _copier_of_storages() -> Callable[[Tensor], Tensor]:
    """Copies views so that they still overlap, and the CPU's kernel can refuse them."""
    copies: dict[object, Tensor] = {}

    def copy_of(view: Tensor) -> Tensor:
        storage = view.untyped_storage()
        if (key := (storage, view.dtype, view.is_conj(), view.is_neg())) not in copies:
            copies[key] = view.as_strided([storage.nbytes() // view.element_size()], [1], 0).cpu()
        return copies[key].as_strided(view.shape, view.stride(), view.storage_offset())

    return copy_of
