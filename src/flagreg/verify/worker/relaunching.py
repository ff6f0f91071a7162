"""Holds `fast-launch` to the bits of the stock path."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from flagreg.runtime.fast_launch import Cache
from flagreg.verify.judge.mismatch import Mismatch
from flagreg.verify.judge.outcome import Outcome, same_bits

_SIGHTINGS = 3
"""A call is seen, traced, and then served by its recipe."""
_STOCK_RUNS = 16


@dataclass(frozen=True)
class Relaunch:
    identical: bool = False
    mismatch: Mismatch | None = None
    unlike_stock: list[Outcome] = field(default_factory=list)
    """From a kernel whose own bits vary, as with atomics. They are held to the reference."""


def _difference(ours: Outcome, stock: Outcome) -> str | None:
    """The first value that differs."""
    if (ours.aliases, ours.spoilt, ours.devices) != (stock.aliases, stock.spoilt, stock.devices):
        return "result"
    for name, expected in stock.values.items():
        value = ours.values.get(name)
        if not (isinstance(value, Tensor) and isinstance(expected, Tensor)):
            if repr(value) != repr(expected):
                return name
        elif (value.shape, value.stride(), value.dtype) != (
            expected.shape,
            expected.stride(),
            expected.dtype,
        ) or not same_bits(value, expected):
            return name
    return None


def check(cache: Cache, attempt: Callable[[], Outcome], stock: Outcome) -> Relaunch:
    for _ in range(_SIGHTINGS):
        before, outcome = cache.followed, attempt()
        if cache.followed > before:
            break
    else:
        return Relaunch()
    if (name := _difference(outcome, stock)) is None:
        return Relaunch(identical=True)
    with cache.paused():
        if any(_difference(attempt(), stock) for _ in range(_STOCK_RUNS)):
            return Relaunch(unlike_stock=[outcome])
    return Relaunch(mismatch=Mismatch("values", name, f"{name} differs under fast-launch"))
