"""Which aten calls make the host wait for the device, and so cannot be captured in a graph."""

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import finder

_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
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
    return name in _COUNTING or not _BY_VALUE.isdisjoint(op.overload.tags)


def _is_masked_fill(indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    is_number = value.is_cpu and value.numel() == 1
    return is_number and not accumulate and sum(index is not None for index in indices) == 1
