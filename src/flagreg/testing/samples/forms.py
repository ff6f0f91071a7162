"""Turns a call to one overload into a call to another: in-place, `out=`, Scalar or Tensor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat import ops
from flagreg.compat.numbers import NUMBERS
from flagreg.compat.ops import Op
from flagreg.testing.calls import Call

_OPTIONS = ("dtype", "layout", "device", "pin_memory")
"""What a factory takes from `out=`, where it has that."""


class Inapplicable(Exception):
    """A call cannot be given this form, or this variation."""


def adapt(call: Call, op: Op) -> Call:
    """Matches arguments by name, or else by position. `out=` is left for `with_outputs` to add."""
    sources = {argument.name: argument for argument in call.op.arguments}
    by_position = {a.position: a for a in call.op.arguments if a.position is not None}
    arguments = {}
    for argument in op.arguments:
        source = sources.get(argument.name)
        if source is None and op.is_required(argument) and argument.position is not None:
            source = by_position.get(argument.position)
        if argument.is_out:
            continue
        if source and (source.name in call.arguments or op.is_required(argument)):
            arguments[argument.name] = _convert(call.value(source.name), argument, call)
        elif op.is_required(argument):
            raise Inapplicable
    if ".no_stats" in op.key and not arguments["training"]:
        raise Inapplicable  # batch norm would read the missing statistics, and crash
    return Call(op.key, arguments)


def _convert(value: Any, argument: Argument, call: Call) -> Any:
    if argument.is_tensor and type(value) in NUMBERS and call.data:
        return torch.tensor(value).to(next(iter(call.data.values())).dtype)
    if isinstance(value, Tensor) and not argument.is_tensor:
        if argument.type not in ("Scalar", "float") or not value.numel():
            raise Inapplicable
        return value.flatten()[0].item()
    return value


def _is_factory(op: Op) -> bool:
    return not any(argument.is_tensor and not argument.is_out for argument in op.arguments)


@cache
def _functional(key: str) -> Op:
    def inputs(op: Op) -> list[tuple[str, str, bool]]:
        given = (a for a in op.arguments if not (a.is_out or (is_factory and a.name in _OPTIONS)))
        return [(a.name, a.type, a.is_list) for a in given]

    is_factory = _is_factory(ops.op(key))
    for relative in ops.relatives(key):
        if inputs(relative) == inputs(ops.op(key)) and not relative.mutates:
            return relative
    raise Inapplicable


def without_outputs(call: Call) -> Call:
    """The call to the functional form, for one whose `out=` tensors have not been added yet."""
    has_out = any(argument.is_out for argument in call.op.arguments)
    return Call(_functional(call.key).key, call.arguments) if has_out else call


def with_outputs(call: Call, dtype: torch.dtype | None = None) -> Call:
    """Adds any `out=` tensors as the functional form returns them, or for a factory in `dtype`."""
    names = [argument.name for argument in call.op.arguments if argument.is_out]
    if not names:
        return call
    results = without_outputs(call).run_on_copies()
    results = [results] if isinstance(results, Tensor) else results
    dtype = dtype if _is_factory(call.op) else None
    blanks = [torch.full(result.shape, 3).to(dtype or result.dtype) for result in results]
    return call.having(dict(zip(names, blanks, strict=True)))


def is_pointwise(key: str) -> bool:
    return ops.op(key).is_pointwise


def is_random(call: Call) -> bool:
    return call.op.is_random and call.value("dropout_p") != 0
