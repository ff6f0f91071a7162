"""Which aten calls make the host wait for the device, and so cannot be captured in a graph."""

from typing import Any

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import finder

BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Untagged, although their results' sizes depend on values.
_COUNTING = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "masked_select", "nonzero"}


def reads_values(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call's result is a Python number, or has a size that depends on a device's data."""
    name = op.key.partition(".")[0]
    if all(tensor.is_cpu for tensor in finder(op.arguments)(args, kwargs)):
        return False
    if name in _INDEXING:
        masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
        return bool(masks) and (name == "index" or not _is_masked_fill(*args[1:4]))
    if kwargs.get("output_size") is not None:
        return False
    return name in _COUNTING or not BY_VALUE.isdisjoint(op.overload.tags)


def synchronises(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call reads values, or copies between the host's memory and a device's."""
    if op.key == "copy_.default":
        return isinstance(args[1], Tensor) and args[0].is_cpu != args[1].is_cpu
    if op.key == "_to_copy.default":
        target = kwargs.get("device") or args[0].device
        return bool(args[0].is_cpu != (target.type == "cpu"))
    if op.key.partition(".")[0] in _INDEXING and not args[0].is_cpu:
        on_host = (index is not None and index.is_cpu and index.dim() for index in args[1])
        return any(on_host) or reads_values(op, args, kwargs)
    return reads_values(op, args, kwargs)


def uploads_python_data(function: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call to one of torch's Python functions copies numbers or lists to a device."""
    if function in (torch.tensor, torch.as_tensor, torch.asarray):
        data, device = args[0] if args else None, torch.get_default_device()
        device = data.device if isinstance(data, Tensor) else device
        was_on_device = isinstance(data, Tensor) and not data.is_cpu
        return was_on_device == (torch.device(kwargs.get("device") or device).type == "cpu")
    if function is Tensor.new_tensor:
        return not args[0].is_cpu
    if function in (Tensor.__getitem__, Tensor.__setitem__) and not args[0].is_cpu:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(index, list) for index in indices)
    return False


def _is_masked_fill(indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    is_number = value.is_cpu and value.numel() == 1
    return is_number and not accumulate and sum(index is not None for index in indices) == 1
