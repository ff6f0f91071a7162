"""Recognises the calls that PyTorch refuses, for kernels that do not check their arguments."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flagreg.cache import Cache
from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.symbolic.tensors import on_meta
from flagreg.dispatch import signature
from flagreg.dispatch.operands import finder
from flagreg.dispatch.overlap import overlapping
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.traits import Trait, traits

T = TypeVar("T")
Test = Callable[[Args, Kwargs], bool]

_answers = Cache[Hashable, tuple[Any]](2**14)
_DTYPES = [dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)]
# PyTorch casts a result only upwards in this order.
_CATEGORIES: dict[Any, int] = {bool: 0, int: 1, float: 2, complex: 3} | {
    dtype: 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)
    for dtype in _DTYPES
}


def unsafe_cast(op: Op) -> Test:
    """Tests whether a tensor or a number is of a higher category than a written operand."""
    written = finder(op.written)
    data = (a for a in op.arguments if (a.is_tensor or a.type == "Scalar") and not a.is_index)
    getters = [op.getter(argument) for argument in data if argument not in op.written]

    def test(args: Args, kwargs: Kwargs) -> bool:
        for target in written(args, kwargs):
            room = _CATEGORIES[target.dtype]
            for get in getters:
                value = get(args, kwargs)
                kind = value.dtype if isinstance(value, Tensor) else type(value)
                if _CATEGORIES.get(kind, 0) > room:
                    return True
        return False

    return test


def run_on_meta(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs a call with no data, which checks its arguments and works out its results' shapes."""

    def without_data(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else value

    with on_meta(op) if tracing.is_dry() else torch_runtime.outside_modes():
        args, kwargs = torch_runtime.tree_map(without_data, (args, kwargs))
        return op.dispatch(*args, **kwargs)


def needs_values(op: Op, error: Exception) -> bool:
    """Whether `run_on_meta` raised only for want of data, or of a meta kernel."""
    # The meta kernel of a generated `out=` form may be the functional one's, which has no `out`.
    is_lacking = isinstance(error, TypeError) and torch.Tag.generated in op.overload.tags
    return (
        is_lacking or isinstance(error, NotImplementedError) or Trait.SIZED_BY_VALUES in traits(op)
    )


def remembered(ask: Callable[[Op, Kwargs], T], op: Op, values: Kwargs) -> T:
    """Asks a question that runs a meta kernel. That is slow, so it is asked once a signature."""
    if tracing.is_dry():  # its guards have to see every decision
        return ask(op, values)
    key = ask, op.key, torch.get_default_dtype(), signature.of((), values)
    if (found := _answers.get(key)) is None:
        found = _answers[key] = (ask(op, values),)
    answer: T = found[0]
    return answer


def _is_refused(op: Op, values: Kwargs) -> bool:
    try:
        run_on_meta(op, *op.unbind(values))
    except Exception as error:
        return not needs_values(op, error)
    return False


def refused(op: Op) -> Test:
    """Tests whether the op's meta kernel raises."""
    return lambda args, kwargs: remembered(_is_refused, op, op.bind(args, kwargs))


def _resizes_out(op: Op, values: Kwargs) -> bool:
    outs = [argument.name for argument in op.arguments if argument.is_out]
    blanks = {name: torch_runtime.tree_map(_emptied, values[name]) for name in outs}
    try:
        results = run_on_meta(op, *op.unbind(values | blanks))
    except Exception:
        return True  # no shape can be told to be right
    given, wanted = (torch_runtime.tree_leaves(x) for x in ([values[k] for k in outs], results))
    return [each.shape for each in given] != [each.shape for each in wanted if each is not None]


def _emptied(tensor: Tensor) -> Tensor:
    """Resizing a tensor that has elements would warn."""
    return torch.empty(0, dtype=tensor.dtype, device="meta")


def resized_out(op: Op) -> Test:
    """Tests whether an `out=` tensor may lack the shape of its result."""
    if not any(argument.is_out for argument in op.arguments):
        return lambda args, kwargs: False
    return lambda args, kwargs: remembered(_resizes_out, op, op.bind(args, kwargs))


TESTS = {
    "unsafe-cast": unsafe_cast,
    "overlapping": overlapping,
    "refused": refused,
    "resized-out": resized_out,
}
"""By the key that a `when` table has for each."""
