"""Holds `fast-launch` to the bits of the stock path."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from flagreg.runtime.fast_launch import Cache
from flagreg.runtime.fast_launch.table import Table
from flagreg.verify.calls import Call
from flagreg.verify.judge import equivalence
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


def _difference(call: Call, ours: Outcome, stock: Outcome) -> str | None:
    """The first value that differs. One that is undefined may hold whatever its memory held."""
    if (ours.aliases, ours.spoilt, ours.devices) != (stock.aliases, stock.spoilt, stock.devices):
        return "result"
    values = equivalence.defined(call, ours.values)
    for name, expected in equivalence.defined(call, stock.values).items():
        value = values.get(name)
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


def _served(table: Table, attempt: Callable[[], Outcome]) -> list[Outcome]:
    """The outcome from one of the table's recipes, if the call can have one."""
    for _ in range(_SIGHTINGS):
        before, outcome = table.followed, attempt()
        if table.followed > before:
            return [outcome]
    return []


def check(cache: Cache, call: Call, attempt: Callable[[], Outcome], stock: Outcome) -> Relaunch:
    with cache.kernels.paused():
        outcomes = _served(cache.ops, attempt)
    with cache.ops.paused():
        outcomes += _served(cache.kernels, attempt)
    names = [name for outcome in outcomes if (name := _difference(call, outcome, stock))]
    if not names:
        return Relaunch(identical=bool(outcomes))
    with cache.paused():
        if any(_difference(call, attempt(), stock) for _ in range(_STOCK_RUNS)):
            return Relaunch(unlike_stock=outcomes)
    return Relaunch(mismatch=Mismatch("values", names[0], f"{names[0]} differs under fast-launch"))
