"""Asks the CPU's kernel whether it takes a call's dtypes, since meta kernels seldom check them."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.aten.schema import Argument
from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Kwargs, Op
from flagreg.dispatch.traits import Trait, traits

Described = tuple[tuple[Argument, Any], ...]
Retype = Callable[[Argument, torch.dtype], torch.dtype]

_MOST_REMEMBERED = 8192
_HALVES = (torch.float16, torch.bfloat16)
_SAVED = frozenset({"mean", "rstd", "save_mean", "save_invstd"})
# Between two of these, a dtype holds either every number or none.
_LIMITS = (
    *(127, 128, 255, 2**15 - 1, 2**15, 65504, 2**31 - 1, 2**31, 2**62),
    *(torch.finfo(dtype).max for dtype in (torch.bfloat16, torch.float32)),
)


def _source_misfits(values: Kwargs) -> bool:
    own, source = (list(values[name].shape) or [1] for name in ("self", "source"))
    dim = values["dim"] % len(own)
    return own[:dim] + own[dim + 1 :] != source[:dim] + source[dim + 1 :] or len(own) != len(source)


def _value_overflows(values: Kwargs) -> bool:
    filled = {"self": values["self"], "value": values.get("value", 0)}
    return refused_dtypes(ops.op("fill.Scalar"), filled) is not None


def _fill_overflows(values: Kwargs) -> bool:
    like = values.get("self", values.get("out"))
    dtype = values.get("dtype") or getattr(like, "dtype", None)
    with torch_runtime.outside_modes():
        filled = {"self": torch.empty(2, dtype=dtype, device="meta"), "value": values["fill_value"]}
    return dtype is not None and _value_overflows(filled)


def _cannot_draw(values: Kwargs) -> bool:
    categories = values["self"].size(-1) if values["self"].ndim else 0
    most = math.inf if values.get("replacement") and categories else categories
    return not 0 < values["num_samples"] <= most


_REFUSED: dict[str, Callable[[Kwargs], bool]] = {
    # The CPU promotes such a mask, the meta kernel does not, and CUDA's source refuses it.
    "native_dropout_backward": lambda v: v["mask"].dtype is not torch.bool,
    # The meta kernel gives int64 for bools, and the real ones do not.
    "pow": lambda v: torch.result_type(v["self"], v["exponent"]) is torch.bool,
    "index_add": _source_misfits,
    "linalg_cross": lambda v: v["self"].dtype is not v["other"].dtype,
    "constant_pad_nd": _value_overflows,
    "full": _fill_overflows,
    "new_full": _fill_overflows,
    "multinomial": _cannot_draw,
}
"""By family, the calls that a device refuses, and neither the meta kernel nor a small call does."""


def refused_dtypes(op: Op, values: Kwargs) -> str | None:
    """The error that a call's dtypes or numbers cause, when it is made on a few elements."""
    if (is_refused := _REFUSED.get(family(op.key))) and is_refused(values):
        return "PyTorch's kernels refuse it"
    # A kernel may trust its sizes to match its operands, which are about to shrink.
    sizes = (a for a in op.arguments if a.type == "SymInt" or (a.type == "int" and a.is_list))
    has_sizes = any(argument.name != "dim" for argument in sizes)
    if has_sizes or op.is_random or Trait.WIDER_ON_DEVICES in traits(op):
        return None

    given = (argument for argument in op.arguments if argument.name in values)
    shrunk = tuple((a, _shrunk(op, a, values[a.name])) for a in given)
    return _probe(op, shrunk, torch.get_default_dtype())


class _Small(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Number(NamedTuple):
    """As keys, 1, 1.0 and True would be the same."""

    kind: type
    value: Any


class _Error(NamedTuple):
    text: str
    is_unimplemented: bool


def _shrunk(op: Op, argument: Argument, value: Any) -> Any:
    """Describes an argument of a small call, which is the same for most sizes and numbers."""
    if isinstance(value, list | tuple):
        return tuple(_shrunk(op, argument, item) for item in value)
    if isinstance(value, Tensor):
        return _Small(tuple(2 if size > 1 else int(size) for size in value.shape), value.dtype)
    if type(value) not in (bool, int, float, complex):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    kind = next(each for each in (bool, int, float, complex) if isinstance(value, each))
    if Trait.SIZED_BY_NUMBERS in traits(op):
        value = 1
    elif (  # 2 stays, since a margin loss takes no other power
        argument.type in ("Scalar", "Tensor")
        and kind in (int, float)
        and abs(value) not in (0, 1, 2)
    ):
        like = 0.5 if abs(value) < 1 else next((n for n in _LIMITS if abs(value) <= n), None)
        if like is not None and isinstance(like, (int, kind)):
            value = like if value > 0 else -like
    return _Number(kind, kind(value))


@lru_cache(_MOST_REMEMBERED)
def _probe(op: Op, arguments: Described, default: torch.dtype) -> str | None:
    """Blames the dtypes if the call passes with others. If not, shrinking it may be at fault."""
    if op.owner("CPU") == "no kernel" or not (error := _error(op, arguments, _unchanged)):
        return None
    half = next((dtype for dtype in _dtypes(arguments) if dtype in _HALVES), None)
    is_elementwise = op.is_pointwise or any(a.name == "reduction" for a in op.arguments)
    if is_elementwise or (error.is_unimplemented and not half):
        return error.text
    plain = tuple((a, _Number(int, 1) if _is_number(a, value) else value) for a, value in arguments)

    def widened(_: Argument, own: torch.dtype) -> torch.dtype:
        """Dtypes that differ stay different."""
        return torch.float32 if own is half else torch.float64 if own.is_floating_point else own

    if half and _error(op, plain, _unchanged) and not _error(op, arguments, widened):
        return None  # the CPU lacks many kernels for half precision which devices have
    usual = (torch.float32, torch.int64, torch.bool)
    return None if all(_error(op, plain, _all_in(dtype)) for dtype in usual) else error.text


def _is_number(argument: Argument, value: Any) -> bool:
    return isinstance(value, _Number) and argument.type in ("Scalar", "Tensor")


def _unchanged(_: Argument, own: torch.dtype) -> torch.dtype:
    return own


def _dtypes(value: Any) -> Iterator[torch.dtype]:
    if isinstance(value, torch.dtype):
        yield value
    for item in value if isinstance(value, tuple) else ():
        yield from _dtypes(item)


def _all_in(dtype: torch.dtype) -> Retype:
    def retype(argument: Argument, own: torch.dtype) -> torch.dtype:
        if argument.is_index:  # a mask among a list of indices selects other elements
            return own if argument.is_list and own.itemsize == 1 else torch.int64
        return torch.bool if argument.is_mask else dtype

    return retype


def _error(op: Op, arguments: Described, retype: Retype) -> _Error | None:
    def made(argument: Argument, value: Any) -> Any:
        if isinstance(value, _Small):
            dtype = retype(argument, value.dtype)
            return torch.full(value.shape, not argument.is_index, dtype=dtype, device="cpu")
        if isinstance(value, _Number):
            return value.value
        if isinstance(value, tuple):
            return [made(argument, item) for item in value]
        return retype(argument, value) if isinstance(value, torch.dtype) else value

    try:
        with torch_runtime.outside_modes():
            shrunk = {argument.name: made(argument, value) for argument, value in arguments}
            shrunk |= _statistics_as_on_cpu(shrunk)
            shrunk |= {a.name: shrunk[a.name].new_empty(0) for a in op.arguments if a.is_out}
            args, kwargs = op.unbind(shrunk)
            op.dispatch(*args, **kwargs)
    except Exception as error:
        return _Error(str(error), isinstance(error, NotImplementedError))
    return None


def _statistics_as_on_cpu(values: Kwargs) -> Kwargs:
    """A repaired norm saves float32 statistics, as a GPU does. The CPU's are like its weight."""
    others = (values.get(name) for name in ("weight", "running_mean", "input"))
    like = next((each for each in others if each is not None), None)
    saved = {k: v for k, v in values.items() if k in _SAVED and isinstance(v, Tensor)}
    return {
        k: v.to(like) for k, v in saved.items() if like is not None and v.dtype is torch.float32
    }
