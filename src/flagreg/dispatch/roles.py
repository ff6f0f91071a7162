"""Tests that depend on what an argument is for: data, an index, a mask or an option."""

from collections.abc import Callable

import torch

from flagreg.aten.schema import Argument, Arguments
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import finder

Test = Callable[[Args, Kwargs], bool]


def _is_elementwise_loss(arguments: Arguments) -> bool:
    """Its `target` is data, where another loss's holds classes."""
    names = {argument.name for argument in arguments}
    return {"reduction", "target"} <= names and names.isdisjoint({"ignore_index", "margin"})


def _indices(arguments: Arguments) -> list[Argument]:
    return [] if _is_elementwise_loss(arguments) else [a for a in arguments if a.is_index]


def _data(arguments: Arguments) -> list[Argument]:
    return [a for a in arguments if a.is_tensor and not (a.is_mask or a in _indices(arguments))]


def data_dtypes(arguments: Arguments) -> Callable[[Args, Kwargs], set[torch.dtype]]:
    """Returns what collects the dtypes of a call's data, and the one that it asks for."""
    inputs = [a for a in arguments if a.is_tensor and not a.is_out]
    find = finder([a for a in _data(arguments) if a in inputs] or inputs or arguments)
    requested = [(a.position, a.name) for a in arguments if a.type == "ScalarType"]

    def collect(args: Args, kwargs: Kwargs) -> set[torch.dtype]:
        found = {tensor.dtype for tensor in find(args, kwargs)}
        for position, name in requested:
            is_positional = position is not None and position < len(args)
            if dtype := args[position or 0] if is_positional else kwargs.get(name):
                found.add(dtype)
        return found

    return collect


def mixed_data(op: Op) -> Test:
    find = finder(_data(op.arguments))
    return lambda args, kwargs: len({tensor.dtype for tensor in find(args, kwargs)}) > 1


def odd_index(op: Op) -> Test:
    indices, masks = finder(_indices(op.arguments)), finder(a for a in op.arguments if a.is_mask)

    def test(args: Args, kwargs: Kwargs) -> bool:
        is_odd = any(mask.dtype is not torch.bool for mask in masks(args, kwargs))
        return is_odd or any(index.dtype is not torch.int64 for index in indices(args, kwargs))

    return test


def broadcast(op: Op) -> Test:
    inputs = [a for a in op.arguments if a.is_tensor and not a.is_out]
    if not op.is_pointwise:  # the gradient of a reduced loss is one number
        is_loss = _is_elementwise_loss(op.arguments)
        inputs = [a for a in inputs if is_loss and a.name != "grad_output"]
    find = finder(inputs)

    def test(args: Args, kwargs: Kwargs) -> bool:
        tensors = find(args, kwargs)
        return any(tensor.shape != tensors[0].shape for tensor in tensors[1:])

    return test


def tensor_options(op: Op) -> Test:
    find, given = finder(op.arguments), {a.name: op.getter(a) for a in op.arguments}

    def test(args: Args, kwargs: Kwargs) -> bool:
        own = {"memory_format": torch.preserve_format, "layout": torch.strided, "pin_memory": False}
        if operands := find(args, kwargs):
            own["device"] = operands[0].device
        return any(given[k](args, kwargs) not in (None, own[k]) for k in own.keys() & given.keys())

    return test


TESTS = {
    "mixed-data": mixed_data,
    "odd-index": odd_index,
    "broadcast": broadcast,
    "tensor-options": tensor_options,
}
"""By the key that a `when` table has for each."""
