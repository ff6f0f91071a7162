"""Checks that `fast-launch` gives the same bits as the stock path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from flagreg.dispatch.replay.cache import ReplayCache
from flagreg.dispatch.replay.compiled import CompiledRoute
from flagreg.testing.calls import Call
from flagreg.testing.comparison import equivalence
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Outcome, same_bits

_CALLS_TO_REPLAY = 3
"""A call is seen, traced, and then replayed."""
_REPEATS = 16


@dataclass(frozen=True)
class ReplayResult:
    identical: bool = False
    mismatch: Mismatch | None = None
    unlike_stock: list[Outcome] = field(default_factory=list)
    """From a kernel whose own bits vary, as with atomics. They are held to the reference."""


def _difference(call: Call, ours: Outcome, stock: Outcome) -> str | None:
    """The first value that differs. One that is undefined may hold whatever its memory held."""
    if (ours.aliases, ours.corrupted, ours.devices) != (
        stock.aliases,
        stock.corrupted,
        stock.devices,
    ):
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


def _replayed(route: CompiledRoute, attempt: Callable[[], Outcome]) -> list[Outcome]:
    """The outcome of a replay, if the call can have one."""
    for _ in range(_CALLS_TO_REPLAY):
        before, outcome = route.replays, attempt()
        if route.replays > before:
            return [outcome]
    return []


def check(
    cache: ReplayCache, call: Call, attempt: Callable[[], Outcome], stock: Outcome
) -> ReplayResult:
    """Blames the patch if its bits always differ, and the stock path's never do.

    Atomics may take another order only once in many calls, on either path.
    """

    def repeats() -> Iterator[str | None]:
        return (_difference(call, attempt(), stock) for _ in range(_REPEATS))

    differing, lasting = [], []
    cache.compiled.clear()  # or it would serve the ops that this trial leaves to the reference
    for outcome in (outcomes := _replayed(cache.compiled, attempt)):
        if name := _difference(call, outcome, stock):
            differing.append(outcome)
            lasting += [name] if all(repeats()) else []
    with cache.paused():
        if lasting and not any(repeats()):
            name = lasting[0]
            return ReplayResult(
                mismatch=Mismatch("values", name, f"{name} differs under fast-launch")
            )
    return ReplayResult(identical=bool(outcomes) and not differing, unlike_stock=differing)
