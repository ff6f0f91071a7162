"""Turns a live call into a line of a call file."""

import cmath
import re
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.aten.schema import Argument
from flagreg.testing.calls import Call
from flagreg.testing.samples import call_values
from flagreg.testing.samples.call_file import DEVICE, Constant, Item, Line, Special, Value

# These never read `self`, which is often memory that nothing has written.
_IGNORES_SELF = re.compile(
    r"copy|fill|zero|\w+_like|new_\w+|uniform|normal|exponential|random|bernoulli"
)
_MARKERS = ("ignore_index", "padding_idx")
_LEFT_OUT = ("generator", "layout", "pin_memory")


class Unrecordable(Exception):
    """The format cannot hold a call. The message says why."""


def line_of(call: Call) -> Line:
    """Reads a call's operands, so it must come before the call itself."""
    args: dict[str, Value] = {}
    for name, value in call.arguments.items():
        argument = call.argument(name)
        if name == "layout" and value not in (None, torch.strided):
            raise Unrecordable(f"its layout is {value}")
        if name in _LEFT_OUT and not call.op.is_required(argument):
            continue
        if isinstance(value, list | tuple):
            args[name] = [_item(call, f"{name}[{n}]", each) for n, each in enumerate(value)]
        else:
            args[name] = _item(call, name, value)
    return Line(op=call.key, args=args)


def _item(call: Call, place: str, value: Any) -> Item:
    if isinstance(value, Tensor):
        return _operand(call, place, value)
    if isinstance(value, torch.device):
        return Constant(torch=DEVICE)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Constant(torch=str(value).removeprefix("torch."))
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, float | complex) and not cmath.isfinite(value):
        return Special.model_validate({"number": str(value)})
    if isinstance(value, complex):
        return Special(number=(value.real, value.imag))
    if value is None or isinstance(value, int | float | str):
        return value
    raise Unrecordable(f"`{place}` is a {type(value).__name__}")


def _operand(call: Call, place: str, tensor: Tensor) -> Item:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unrecordable("an operand is sparse, nested or quantized")
    argument, cpu = call.argument(place), place in call.on_cpu
    if not _is_read(call, argument):
        return call_values.outline(tensor, cpu=cpu)
    if not argument.is_index:
        return call_values.summarise(tensor, cpu=cpu)
    markers = [value for value in map(call.value, _MARKERS) if value is not None]
    axis = dim if type(dim := call.value("dim")) is int else -1
    return call_values.summarise(tensor, cpu=cpu, markers=markers, axis=axis)


def _is_read(call: Call, argument: Argument) -> bool:
    if argument.name != "self":
        return not argument.is_out
    is_probability = call.key in ("bernoulli.default", "bernoulli.out")
    return is_probability or not _IGNORES_SELF.fullmatch(family(call.key))
