"""Works out a call's results without computing them, and whether PyTorch would refuse it."""

import re
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.aten.schema import Argument
from flagreg.compat import torch_runtime
from flagreg.compat.ops import Kwargs, Op
from flagreg.dispatch import refusals
from flagreg.dispatch.operands import is_expanded

_MOST_REMEMBERED = 8192
_ABOUT_DTYPES = re.compile(r"not implemented for '(?!Half|BFloat16)|type|bool", re.IGNORECASE)
# A GPU has these for more dtypes than the CPU does, and models rely on that.
_WIDER_ON_DEVICES = frozenset({"histc"})
_SAVED = frozenset({"mean", "rstd", "save_mean", "save_invstd"})
# Between two of these, a dtype holds either every number or none.
_LIMITS = (
    *(127, 128, 255, 2**15 - 1, 2**15, 65504, 2**31 - 1, 2**31, 2**62),
    *(torch.finfo(dtype).max for dtype in (torch.bfloat16, torch.float32)),
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_KEEPS_CHANNELS_LAST = re.compile(
    "conv|pool|upsample|pad|batch_norm|group_norm|shuffle|floor_divide"
)


class Declined(Exception):
    """A remedy cannot serve a call, and has written nothing."""


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def orders_like(self, tensor: Tensor) -> bool:
        """Whether a tensor of this shape has these strides, wherever a stride matters."""
        pairs = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(size < 2 or wanted == found for size, wanted, found in pairs)


Layouts = tuple[Layout | None, ...] | None
"""One for each result. It is None where shapes depend on values, or a result is no tensor."""


def predict(op: Op, values: Kwargs) -> Layouts:
    """A call's results, as PyTorch lays them out.

    It declines a call that PyTorch refuses. The previous kernel then raises PyTorch's own error.
    """
    found = refusals.remembered(_ask, op, values)
    if isinstance(found, Declined):
        raise Declined(*found.args)
    return found


def _ask(op: Op, values: Kwargs) -> Layouts | Declined:
    values = values | {"generator": None} if "generator" in values else values
    if why := _refused_dtypes(op, values):
        return Declined(why)
    try:
        result = refusals.run_on_meta(op, *op.unbind(values))
    except Exception as error:
        return None if refusals.needs_values(error) else Declined(str(error))
    results = result if isinstance(result, tuple) else (result,)
    if not all(each is None or isinstance(each, Tensor) for each in results):
        return None
    # A meta kernel may copy the strides of an expanded operand, where a real one cannot.
    distinct = (x.contiguous() if x is not None and is_expanded(x) else x for x in results)
    layouts = [None if each is None else Layout.of(each) for each in distinct]
    return tuple(_corrected(op, values, layouts))


def _corrected(op: Op, values: Kwargs, layouts: list[Layout | None]) -> list[Layout | None]:
    """Follows PyTorch's real kernels where their meta kernels differ from them."""
    if op.key == "native_group_norm_backward.default" and layouts[0]:
        layouts[0] = layouts[0]._replace(dtype=values["input"].dtype)
    if op.key == "threshold_backward.default" and layouts[0]:
        promoted = torch.result_type(values["grad_output"], values["self"])
        layouts[0] = layouts[0]._replace(dtype=promoted)
    if op.key == "native_group_norm.default" and values["weight"] is not None:
        layouts[1:] = [x and x._replace(dtype=values["weight"].dtype) for x in layouts[1:]]
    if op.key == "_weight_norm_interface.default" and layouts[1]:
        layouts[1] = layouts[1]._replace(dtype=torch.promote_types(layouts[1].dtype, torch.float32))
    if op.key == "log_sigmoid_forward.default" and layouts[1] and values["self"].is_cuda:
        layouts[1] = Layout(torch.Size([0]), (1,), layouts[1].dtype)
    operands = (values.get(name) for name in ("self", "input", "weight"))
    ranks = {each.ndim for each in operands if _is_channels_last(each)}
    for number, layout in enumerate(layouts if _KEEPS_CHANNELS_LAST.search(op.key) else ()):
        if layout and (rank := len(layout.shape)) in ranks:
            blank = torch.empty(layout.shape, device="meta", memory_format=_CHANNELS_LAST[rank])
            layouts[number] = layout._replace(strides=blank.stride())
    return layouts


def _is_channels_last(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or value.ndim not in _CHANNELS_LAST:
        return False
    return (
        value.is_contiguous(memory_format=_CHANNELS_LAST[value.ndim]) and not value.is_contiguous()
    )


def _refused_dtypes(op: Op, values: Kwargs) -> str | None:
    """Asks the CPU's kernel, on a few elements, since meta kernels seldom check dtypes."""
    # The CPU promotes such a mask, the meta kernel does not, and CUDA's source refuses it.
    if family(op.key) == "native_dropout_backward" and values["mask"].dtype is not torch.bool:
        return "the mask is not bool"
    if (
        family(op.key) == "pow"
        and torch.result_type(values["self"], values["exponent"]) is torch.bool
    ):
        return "the meta kernel gives int64 for bools, and the real ones do not"
    # A kernel may trust its sizes to match its operands, which are about to shrink.
    sizes = (a for a in op.arguments if a.type == "SymInt" or (a.type == "int" and a.is_list))
    has_sizes = any(argument.name != "dim" for argument in sizes)
    if has_sizes or op.is_random or family(op.key) in _WIDER_ON_DEVICES:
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


def _shrunk(op: Op, argument: Argument, value: Any) -> Any:
    """Describes an argument of a small call, which is the same for most sizes and numbers."""
    if isinstance(value, list | tuple):
        return tuple(_shrunk(op, argument, item) for item in value)
    if isinstance(value, Tensor):
        return _Small(tuple(2 if size > 1 else int(size) for size in value.shape), value.dtype)
    if type(value) not in (bool, int, float, complex):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    kind = next(each for each in (bool, int, float, complex) if isinstance(value, each))
    if family(op.key) == "arange":
        value = 1
    elif (
        argument.type in ("Scalar", "Tensor") and kind in (int, float) and abs(value) not in (0, 1)
    ):
        like = 0.5 if abs(value) < 1 else next((n for n in _LIMITS if abs(value) <= n), None)
        if like is not None and isinstance(like, (int, kind)):
            value = like if value > 0 else -like
    return _Number(kind, kind(value))


@lru_cache(_MOST_REMEMBERED)
def _probe(op: Op, arguments: tuple[tuple[Argument, Any], ...], default: torch.dtype) -> str | None:
    def made(value: Any, *, is_index: bool) -> Any:
        if isinstance(value, _Small):
            return torch.full(value.shape, not is_index, dtype=value.dtype, device="cpu")
        if isinstance(value, _Number):
            return value.value
        if isinstance(value, tuple):
            return [made(item, is_index=is_index) for item in value]
        return value

    try:
        with torch_runtime.outside_modes():
            shrunk = {a.name: made(value, is_index=a.is_index) for a, value in arguments}
            shrunk |= _statistics_as_on_cpu(shrunk)
            shrunk |= {a.name: shrunk[a.name].new_empty(0) for a in op.arguments if a.is_out}
            args, kwargs = op.unbind(shrunk)
            op.dispatch(*args, **kwargs)
    except Exception as error:
        is_unknown = "Could not run" in str(error)
        is_elementwise = op.is_pointwise or any(a.name == "reduction" for a in op.arguments)
        if not is_unknown and (is_elementwise or _ABOUT_DTYPES.search(str(error))):
            return str(error)
    return None


def _statistics_as_on_cpu(values: Kwargs) -> Kwargs:
    """A repaired norm saves float32 statistics, as a GPU does. The CPU's are like its weight."""
    others = (values.get(name) for name in ("weight", "running_mean", "input"))
    like = next((each for each in others if each is not None), None)
    saved = {k: v for k, v in values.items() if k in _SAVED and isinstance(v, Tensor)}
    return {
        k: v.to(like) for k, v in saved.items() if like is not None and v.dtype is torch.float32
    }
