"""`tl.reduce` and `tl.associative_scan`, in a logarithmic number of whole-block steps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import triton.language as tl

from flagreg.sim.interpreter.builder import handle_of, values

Run = Callable[..., Any]

_UFUNCS: dict[Any, np.ufunc] = {
    tl.standard._sum_combine: np.add,
    tl.standard._elementwise_max: np.fmax,
    tl.standard._elementwise_min: np.fmin,
}


class BranchOnBlock(ValueError):
    """A kernel's `if` met more than one value."""


def _tensor(array: Any, dtype: Any) -> Any:
    kind = tl.block_type(dtype, list(array.shape)) if array.ndim else dtype
    return tl.tensor(handle_of(np.atleast_1d(array), dtype), kind)


def _operands(given: Any) -> tuple[list[Any], list[Any]]:
    tensors = [given] if isinstance(given, tl.tensor) else list(given)
    return [values(t.handle) for t in tensors], [t.dtype for t in tensors]


def _results(given: Any, arrays: list[Any], dtypes: list[Any]) -> Any:
    tensors = tuple(map(_tensor, arrays, dtypes))
    return tensors[0] if isinstance(given, tl.tensor) else tensors


def _combine(run: Run, function: Any, left: Any, right: Any, dtypes: list[Any]) -> list[Any]:
    def apply(left: Any, right: Any) -> list[Any]:
        result = run(function, *map(_tensor, left, dtypes), *map(_tensor, right, dtypes))
        return [values(t.handle) for t in ([result] if isinstance(result, tl.tensor) else result)]

    with suppress(BranchOnBlock):
        return [np.broadcast_to(array, left[0].shape) for array in apply(left, right)]
    # A function that branches must see one pair of elements at a time.
    results = [np.empty_like(array) for array in left]
    for lane in np.ndindex(left[0].shape):
        pair = ([np.asarray(array[lane]) for array in side] for side in (left, right))
        for result, value in zip(results, apply(*pair), strict=True):
            result[lane] = value.item()
    return results


def reduce(run: Run, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    arrays, dtypes = _operands(input)
    rank, axis = arrays[0].ndim, getattr(axis, "value", axis)
    arrays = [a.reshape(-1) if axis is None else np.moveaxis(a, axis, 0) for a in arrays]
    if ufunc := _UFUNCS.get(combine_fn):
        arrays = [ufunc.reduce(np.ascontiguousarray(np.moveaxis(arrays[0], 0, -1)), -1)[None]]
    while len(arrays[0]) > 1:  # a block's sizes are powers of two
        evens, odds = ([a[start::2] for a in arrays] for start in (0, 1))
        arrays = _combine(run, combine_fn, evens, odds, dtypes)
    arrays = [np.asarray(a[0]) for a in arrays]
    if keep_dims:
        arrays = [np.expand_dims(a, tuple(range(rank)) if axis is None else axis) for a in arrays]
    return _results(input, arrays, dtypes)


def reduce_with_indices(
    run: Run, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False
) -> Any:
    indices = _tensor(np.indices(input.handle.data.shape)[axis], tl.int32)
    return reduce(run, (input, indices), axis, combine_fn, keep_dims)


def scan(run: Run, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    arrays, dtypes = _operands(input)
    axis, direction = getattr(axis, "value", axis), -1 if reverse else 1
    arrays = [np.moveaxis(a, axis, 0)[::direction] for a in arrays]
    length, step = len(arrays[0]), 1
    if combine_fn is tl.standard._sum_combine:
        arrays, step = [np.cumsum(arrays[0], 0)], length
    while step < length:
        # Pad to the full length, which is the only one that makes a valid block.
        earlier = [np.roll(a, step, 0) for a in arrays]
        combined = _combine(run, combine_fn, earlier, arrays, dtypes)
        arrays = [
            np.concatenate([a[:step], c[step:]]) for a, c in zip(arrays, combined, strict=True)
        ]
        step *= 2
    return _results(input, [np.moveaxis(a[::direction], 0, axis) for a in arrays], dtypes)
