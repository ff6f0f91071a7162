"""The steps that make one call from another. A step is `kind` or `kind:target`, as in verify.

The kinds here each undo one peculiarity, and keep the rest. Any other kind is verify's.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat.numbers import NUMBERS
from flagreg.testing.calls import Call, dtype_name
from flagreg.testing.reproducer_values import is_structure
from flagreg.testing.samples import forms, shapes
from flagreg.testing.samples.forms import Inapplicable
from flagreg.testing.samples.generator import SampleGenerator, SampleSpec, Scale
from flagreg.testing.samples.values import STATISTICS
from flagreg.testing.samples.variations import KINDS, Stage
from flagreg.tools.diagnose.causes import layouts
from flagreg.tools.diagnose.causes.facts import DTYPES

_HALVES = ("float16", "bfloat16")
_SHAPES = ("size", "input_size", "input_sizes", "self_size")
"""The arguments that may hold a whole operand's shape."""


def _is_dim(argument: Argument) -> bool:
    return argument.name.rstrip("s012") in ("dim", "axi")


def _inputs_only(call: Call) -> Call:
    arguments = {k: v for k, v in call.arguments.items() if not call.argument(k).is_out}
    return replace(call, arguments=arguments)


def _laid_out_as(old: Call, new: Call) -> Call:
    """Gives changed operands the old ones' layouts, and makes `out=` tensors that fit."""
    if len(old.inputs) < len(old.operands):
        new = forms.with_outputs(_inputs_only(new))
    changed = {at: t for at, t in new.operands.items() if old.operands.get(at, t) is not t}
    return new.having({at: layouts.like(t, old.operands[at]) for at, t in changed.items()})


def _plain_values(call: Call, target: str) -> Call:
    """Draws ordinary data, and indices from 0 up. The second draw's bools are all false."""

    def plain(place: str, tensor: Tensor) -> Tensor:
        if place not in call.data and tensor.dtype is not torch.bool:
            tensor = torch.where(tensor < 0, -1 - tensor, tensor)
            if target == "2" or is_structure(call, place):
                return tensor
            return torch.arange(tensor.numel()).view(tensor.shape) % (int(tensor.max()) + 1)
        if place not in call.data or is_structure(call, place):
            return tensor
        if tensor.dtype is torch.bool:
            return torch.rand(tensor.shape) < (0.5 if target == "1" else 0)
        if tensor.is_complex():
            return torch.randn(tensor.shape, dtype=torch.complex64)
        size = torch.rand(tensor.shape) * 0.75 + 0.25
        size = size if tensor.is_floating_point() else (size * 12).floor() - 2
        if (tensor.float() < 0).any():
            size *= torch.randint(2, tensor.shape) * 2 - 1
        return size.sort().values if place in ("boundaries", "sorted_sequence") else size

    # A label that is to be ignored is no negative index.
    if (ignored := call.value("ignore_index")) is not None and "target" in call.inputs:
        labels = call.inputs["target"]
        call = call.having({"target": labels.masked_fill(labels == ignored, 0)})
    given = {at: tensor for at, tensor in call.inputs.items() if tensor.numel()}
    return call.having({at: plain(at, t).to(t.dtype) for at, t in given.items()})


def _resized(call: Call, target: str) -> Call:
    return KINDS["smaller"].apply(_inputs_only(call), target)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_complex() and not dtype.is_complex:
        tensor = tensor.real
    if tensor.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex):
        tensor = tensor.abs().ceil() * tensor.sign()  # no new zeros to divide by
    return tensor.to(dtype)


def _main_dtype(call: Call) -> torch.dtype:
    found = [t.dtype for at, t in call.data.items() if at not in ("mask", "condition")]
    return found[0] if found else call.value("dtype") or torch.get_default_dtype()


def _in_dtype(call: Call, target: str) -> Call:
    """Converts the data. Saved statistics become half precision only with `+statistics`."""
    name, _, everything = target.partition("+")
    old, new = _main_dtype(call), getattr(torch, name)
    changes: dict[str, Any] = {k: new for k, v in call.arguments.items() if v is old}
    if not call.data and any(argument.name == "dtype" for argument in call.op.arguments):
        changes["dtype"] = new
    for place, tensor in call.data.items():
        if STATISTICS.fullmatch(place) and name in _HALVES and not everything:
            continue
        if (tensor.dtype is old or STATISTICS.fullmatch(place)) and not is_structure(call, place):
            changes[place] = _converted(tensor, new)
    return call.having(changes)


def _one_dtype(call: Call, target: str) -> Call:
    """Converts the data to the dtype of the first operand, or with `last` of the last."""
    data = {at: t for at, t in call.data.items() if at not in ("mask", "condition")}
    dtype = list(data.values())[-(target == "last")].dtype
    return call.having({at: _converted(t, dtype) for at, t in data.items()})


def _unbroadcast(call: Call, target: str) -> Call:
    if not (forms.is_pointwise(call.key) or call.key.startswith("copy")):
        raise Inapplicable  # the shapes are the op's own, and some ops take them on trust
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.inputs.values()))
    small = {at: t for at, t in call.inputs.items() if t.shape != shape and at not in call.on_cpu}
    return call.having({at: tensor.expand(shape).clone() for at, tensor in small.items()})


def _tensors_for_numbers(call: Call, target: str) -> Call:
    first = next(iter(call.data.values()))
    names = [a.name for a in call.op.arguments if a.is_tensor]
    numbers = {k: v for k, v in call.arguments.items() if k in names and type(v) in NUMBERS}
    return call.having({k: torch.full(first.shape, v).to(first.dtype) for k, v in numbers.items()})


def _filled(call: Call, target: str) -> Call:
    """Gives an empty dimension a size. An empty vector in a list, as `cat` allows, goes."""

    def filled(place: str, tensor: Tensor) -> Tensor:
        others = [t for at, t in call.inputs.items() if "[" in at and t.numel()]
        if "[" in place and others and tensor.ndim != others[0].ndim:
            return others[0].to(tensor.dtype, copy=True)
        values = torch.rand([size or 3 for size in tensor.shape]) + 1
        return (values if place in call.data else values * 0).to(tensor.dtype)

    return call.having({at: filled(at, t) for at, t in call.inputs.items() if not t.numel()})


def _one_dimension(call: Call, target: str) -> Call:
    scalars = {at: t for at, t in call.inputs.items() if not t.ndim and at not in call.on_cpu}
    return call.having({place: tensor[None] for place, tensor in scalars.items()})


def _reranked(call: Call, change: Callable[[Tensor], Tensor], by: int) -> Call:
    """Changes the leading dimensions of the inputs that have the most, and what refers to them."""
    rank = max(tensor.ndim for tensor in call.inputs.values())
    if not rank or not rank + by:
        raise Inapplicable

    def moved(dim: int) -> int:
        if by < 0 and dim % rank < 1:
            raise Inapplicable
        return dim + by if dim >= 0 else dim

    changes: dict[str, Any] = {at: change(t) for at, t in call.inputs.items() if t.ndim == rank}
    for argument in call.op.arguments:
        name, value = argument.name, call.value(argument.name)
        if _is_dim(argument) and value is not None:
            changes[name] = [*map(moved, value)] if argument.is_list else moved(value)
        elif name in _SHAPES and isinstance(value, list) and len(value) == rank:
            changes[name] = list(change(torch.empty(value, device="meta")).shape)
    return call.having(changes)


def _argument(call: Call, target: str) -> Call:
    name, _, text = target.partition("=")
    value = int(text)
    if call.argument(name).is_list:
        return call.having({name: [value]})
    return call.having({name: float(value) if type(call.value(name)) is float else value})


def _aligned(call: Call, target: str) -> Call:
    moved = {at: t for at, t in call.operands.items() if t.storage_offset()}
    return call.having({at: layouts.placed(t, t.stride(), 0) for at, t in moved.items()})


_Change = Callable[[Call, str], Call]
_OF_LAYOUT: dict[str, _Change] = {
    "dense": lambda call, _: call.mapped(lambda t: t if t.is_contiguous() else layouts.dense(t)),
    "aligned": _aligned,
    "on-device": lambda call, _: replace(call, on_cpu=frozenset()),
}
_KEEPING_LAYOUT: dict[str, _Change] = {
    "plain-values": _plain_values,
    "resized": _resized,
    "in-dtype": _in_dtype,
    "one-dtype": _one_dtype,
    "unbroadcast": _unbroadcast,
    "tensors-for-numbers": _tensors_for_numbers,
    "not-empty": _filled,
    "not-0-dim": _one_dimension,
    "merged-dims": lambda call, _: _reranked(call, lambda t: t.flatten(0, 1), -1),
    "dropped-dim": lambda call, _: _reranked(call, lambda t: t[0], -1),
    "added-dim": lambda call, _: _reranked(call, lambda t: torch.stack([t, t]), 1),
    "argument": _argument,
}


def _generator(call: Call, scale: Scale) -> SampleGenerator:
    # As a float64 sample of that group, the call is cast to nothing else.
    return SampleGenerator(call.key, {torch.float64: [_inputs_only(call)]}, 0, scale)


def apply(call: Call, step: str, scale: Scale) -> Call:
    """Makes a step. Raises if it does not apply."""
    kind, _, target = step.partition(":")
    torch.default_generator.manual_seed(zlib.crc32(step.encode()))
    if kind in _OF_LAYOUT:
        return _OF_LAYOUT[kind](call, target)
    if kind in _KEEPING_LAYOUT:
        return _laid_out_as(call, _KEEPING_LAYOUT[kind](call, target))
    varied = _generator(call, scale).build(SampleSpec("float64").then(step))
    return varied if KINDS[kind].stage is Stage.LAYOUT else _laid_out_as(call, varied)


def _arguments(call: Call) -> Iterator[str]:
    rank = max((tensor.ndim for tensor in call.inputs.values()), default=0)
    for argument in call.op.arguments:
        name, value = argument.name, call.value(argument.name)
        if _is_dim(argument):
            # With the same dimension, counted from the other end.
            same = [value - rank if value >= 0 else value + rank] if type(value) is int else []
            choices = [*same, -1, *range(min(rank, 3))]
        elif type(value) in (int, float) and not argument.is_tensor and name not in _SHAPES:
            choices = [0, 1, 2] if argument.type in ("Scalar", "float", "int") else []
        else:
            continue
        yield from (f"argument:{name}={n}" for n in dict.fromkeys(choices) if n != value)


def offers(call: Call, scale: Scale) -> tuple[list[int], list[str]]:
    """A call's sizes, and the steps that depend on its arguments, verify's among them."""
    steps = [f"in-dtype:{name}" for name in DTYPES if name != dtype_name(_main_dtype(call))]
    if any(map(STATISTICS.fullmatch, call.data)):
        steps += [f"in-dtype:{name}+statistics" for name in _HALVES]
    steps += _arguments(call)
    specs = _generator(call, scale).specs(1)
    steps += [spec.steps[0] for spec in specs if len(spec.steps) == 1]
    return shapes.sizes(call), list(dict.fromkeys(steps))
