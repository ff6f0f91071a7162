"""Gives a remedy's results the form that PyTorch would, and writes them where the caller asked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Kwargs, Op
from flagreg.dispatch import overlap
from flagreg.dispatch.operands import is_dense, is_expanded
from flagreg.dispatch.repairs.prediction import Declined, Layouts, predict
from flagreg.dispatch.traits import Trait, traits


def operands(values: Kwargs) -> list[Tensor]:
    leaves = (v if isinstance(v, list | tuple) else (v,) for v in values.values())
    return [leaf for group in leaves for leaf in group if isinstance(leaf, Tensor)]


def device_of(op: Op, values: Kwargs) -> torch.device:
    """The one device of a call. A 0-dim operand or an index may be on the CPU beside it."""
    devices = {values["device"]} if values.get("device") else set()
    found = devices.union(tensor.device for tensor in operands(values))
    if len(found) == 1 and (device := torch.device(found.pop())).type != "cpu":
        return device
    for argument in (each for each in op.arguments if each.is_tensor and each.name in values):
        for tensor in operands({"": values[argument.name]}):
            may_stay = argument.is_index if argument.is_list else not tensor.ndim
            if argument.is_written or not (tensor.is_cpu and may_stay):
                devices.add(tensor.device)
    if len(devices) != 1:
        raise Declined("its operands are on several devices")
    return torch.device(devices.pop())


def without_lazy_bits(value: Any) -> Any:
    if type(value) is list:
        return list(map(without_lazy_bits, value))
    if not (isinstance(value, Tensor) and (value.is_conj() or value.is_neg())):
        return value
    # A copy would do, but `copy_` is among the ops that need this.
    stored = value.conj() if value.is_conj() else value
    found = torch_runtime.negative_view(stored).neg() if value.is_neg() else stored
    return found.conj_physical() if value.is_conj() else found


def moved(value: Any, device: torch.device) -> Any:
    """Puts a 0-dim tensor on the device by a fill, which unlike a copy can be captured."""
    if not (isinstance(value, Tensor) and value.is_cpu and not value.ndim):
        return value
    return torch.full((), value.item(), dtype=value.dtype, device=device)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def as_returned(op: Op, results: Sequence[Any]) -> Any:
    return tuple(results) if len(op.returns) > 1 else results[0] if op.returns else None


def conform(op: Op, values: Kwargs, result: Any, layouts: Layouts) -> Any:
    """Gives each result its shape, dtype and strides, in memory that no operand shares."""
    if layouts is None:
        return result
    taken, device = operands(values), device_of(op, values)
    results: list[Tensor | None] = []
    for found, layout in zip(as_tuple(result), layouts, strict=True):
        if found is None or layout is None:
            results.append(None)
            continue
        tensor = reshaped(op, found, layout.shape)
        is_shared = any(torch_runtime.shares_storage(tensor, other) for other in taken)
        is_plain = not (is_shared or tensor.is_conj() or tensor.is_neg() or tensor.is_cpu)
        if not (is_plain and tensor.dtype == layout.dtype and layout.orders_like(tensor)):
            tensor = layout.allocate(device).copy_(tensor)
        results.append(tensor)
        taken.append(tensor)
    return as_returned(op, results)


def reshaped(op: Op, tensor: Tensor, shape: torch.Size) -> Tensor:
    """Adds or removes dimensions of size 1. Any other difference is a kernel's fault."""
    if tensor.shape == shape:
        return tensor
    if Trait.FLAT_STATISTICS in traits(op) and tensor.shape == (shape.numel(),):
        return tensor.view(shape)
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise RuntimeError(
            f"the repair of {op.key} gave shape {tuple(tensor.shape)}, not {tuple(shape)}"
        )
    return tensor.view(shape)


def targets(op: Op, values: Kwargs, functional: Op | None) -> list[Tensor]:
    """The tensors that an in-place or `out=` call writes its results to, checked and resized."""
    found = [values[argument.name] for argument in op.arguments if argument.is_written]
    refuse_overlap(op, values)
    layouts = predict(op, values)
    if functional:
        layouts = predict(functional, for_sibling(op, values))
    pairs = list(zip(found, layouts or (), strict=False))
    is_in_place = op.arguments[0].is_written
    for target, layout in pairs:
        if layout is None:
            raise Declined("a result is not defined")
        # A reduction computes in the dtype of `out=`, and so does not follow from its sibling.
        may_cast = op.is_pointwise and torch.can_cast(layout.dtype, target.dtype)
        if layout.dtype != target.dtype and not may_cast:
            raise Declined(f"{layout.dtype} cannot be cast to {target.dtype}")
        if layout.shape != target.shape and (is_in_place or _is_read(op, values, target)):
            raise Declined("an input would have to be resized")
    for target, layout in pairs:
        if layout and layout.shape != target.shape:
            target.resize_(layout.shape)
            if target.stride() != layout.strides and Trait.CONTIGUOUS_OUT not in traits(op):
                target.as_strided_(layout.shape, layout.strides)
    return found


def inputs(op: Op, values: Kwargs) -> Kwargs:
    return {a.name: values[a.name] for a in op.arguments if a.name in values and not a.is_out}


def for_sibling(op: Op, values: Kwargs) -> Kwargs:
    """A call's inputs, with their defaults. A sibling may have none, as `bernoulli.p` has not."""
    return inputs(op, op.with_defaults(values))


def _is_read(op: Op, values: Kwargs, target: Tensor) -> bool:
    return any(torch_runtime.shares_storage(target, t) for t in operands(inputs(op, values)))


def refuse_overlap(op: Op, values: Kwargs) -> None:
    """Raises as TensorIterator does. A copy on the CPU would no longer overlap, and so pass."""
    if not overlap.overlapping(op)(*op.unbind(values)):
        return
    written = operands({argument.name: values[argument.name] for argument in op.written})
    is_elementwise = op.is_pointwise or Trait.ELEMENTWISE in traits(op)
    if not is_elementwise or Trait.UNIFORM in traits(op):
        if any(map(is_expanded, written)) or any(map(is_dense, written)):
            raise Declined("a written operand overlaps")
    elif any(map(is_expanded, written)):
        raise RuntimeError(
            f"unsupported operation: {op.key} writes to a tensor in which more than one element "
            "refers to a single memory location. Clone it first"
        )
    elif any(
        overlap.partly_overlap(target, other)
        for target in written
        for other in operands(inputs(op, values))
    ):
        raise RuntimeError(
            f"unsupported operation: some elements of an input of {op.key} and of the written-to "
            "tensor refer to a single memory location. Clone one first"
        )


def write(op: Op, written: Sequence[Tensor], result: Any, *, was_predicted: bool = True) -> None:
    """Copies results into the caller's tensors. An `out=` is resized, if it could not be yet."""
    # An `out=` form may lack the tag that its functional one has.
    tags = (other.overload.tags for other in ops.relatives(op.key) if op.arguments[-1].is_out)
    is_sized_by_values = any(torch.Tag.dynamic_output_shape in each for each in tags)
    for target, value in zip(written, as_tuple(result), strict=True):
        if value is target:
            continue
        if is_sized_by_values or (op.arguments[-1].is_out and not was_predicted):
            target.resize_(value.shape)
        target.copy_(reshaped(op, value, target.shape))
