"""Recognises the calls in which a Python number does not fit the dtype that it meets.

PyTorch widens, rounds, wraps or refuses such a number, depending on the op. Triton types it as
int32, int64 or float32, and then promotes by rules of its own.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import finder


@cache
def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return 0, 1
    limits = torch.finfo(dtype) if is_inexact(dtype) else torch.iinfo(dtype)
    return limits.min, limits.max


@cache
def _format(dtype: torch.dtype) -> tuple[int, int]:
    """A floating-point dtype's binary digits, and the exponent of its least normal number."""
    limits = torch.finfo(dtype)
    return 1 - int(math.log2(limits.eps)), math.frexp(limits.tiny)[1]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_in_range(number: float, dtype: torch.dtype) -> bool:
    low, high = _bounds(dtype)
    return low <= number <= high or (is_inexact(dtype) and not math.isfinite(number))


def _changes(number: float, dtype: torch.dtype) -> bool:
    """Whether a dtype would wrap or round a number, or turn a float into an integer."""
    if not _is_in_range(number, dtype):
        return True
    if not is_inexact(dtype):
        return isinstance(number, float)
    digits, least = _format(dtype)
    if (isinstance(number, int) and abs(number) <= 2**digits) or not math.isfinite(number):
        return False
    in_last_places = math.ldexp(number, digits - max(math.frexp(number)[1], least))
    return not in_last_places.is_integer() or float(number) != number


def _is_wide(number: float, dtype: torch.dtype) -> bool:
    return _changes(number, dtype) if isinstance(number, int) else not _is_in_range(number, dtype)


def _is_narrowed(number: float, dtype: torch.dtype) -> bool:
    return dtype not in (torch.float32, torch.float64) and _changes(number, dtype)


def _test(misfits: Callable[[float, torch.dtype], bool], op: Op) -> Callable[[Args, Kwargs], bool]:
    """Tests each number against the dtype of each operand that holds data, and any `dtype=`."""
    data = [a for a in op.arguments if a.is_tensor and not (a.is_index or a.is_mask)]
    slots = [*data, *(a for a in op.arguments if a.type in ("Scalar", "float"))]
    numbers = [op.getter(a) for a in slots if not (a.is_list or a.is_written)]
    requested = [op.getter(a) for a in op.arguments if a.type == "ScalarType"]
    operands = finder(data)

    def test(args: Args, kwargs: Kwargs) -> bool:
        for get in numbers:
            number = get(args, kwargs)
            # Every dtype holds 1, which is the default of `alpha` in each `x + y`.
            if type(number) in (int, float) and (isinstance(number, float) or number != 1):
                dtypes = [each.dtype for each in operands(args, kwargs)]
                dtypes += filter(None, [dtype(args, kwargs) for dtype in requested])
                if not dtypes and isinstance(number, float):
                    dtypes = [torch.get_default_dtype()]
                for dtype in dtypes:
                    if misfits(number, dtype):
                        return True
        return False

    return test


TESTS = {
    "wide-scalar": partial(_test, _is_wide),
    "inexact-scalar": partial(_test, _changes),
    "narrowed-scalar": partial(_test, _is_narrowed),
}
"""By the key that a `when` table has for each."""
