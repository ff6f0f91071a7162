"""A program's usage, as a report shows it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flagreg.review.results.usage import Calls, Usage, total
from flagreg.review.usage.causes import Cause, Causes
from flagreg.rules.table import RuleTable
from flagreg.text import duration, size

_MOST_ROWS = 2000
_MOST_BARS = 12
_PLACES = {"provider": "flaggems", "vendored": "vendored", "native": "native", "cpu": "cpu"}
"""The matrix's state for each `via`."""


@dataclass(frozen=True)
class Bar:
    name: str
    figure: str
    parts: dict[str, float]
    """Each place's length, where the whole width is 1."""


@dataclass(frozen=True)
class Line:
    calls: Calls
    place: str
    cause: Cause | None


class ProgramUsage:
    def __init__(self, name: str, usage: Usage, rules: RuleTable) -> None:
        self.name, self.manifest, self._calls = name, rules.manifest.name, usage.calls
        self.total, self.left = total(usage.calls), total(usage.on_host)
        self.places = list(_PLACES.values())
        on_device = sorted((c for c in usage.calls if c.where != "host"), key=lambda c: -c.seconds)
        causes, ranked = Causes(rules), [*usage.on_host, *on_device]
        self.lines = [
            Line(calls, _place(calls), causes.of(calls) if calls.where == "host" else None)
            for calls in ranked[:_MOST_ROWS]
        ]
        self.omitted = len(ranked) - len(self.lines)

    def shares(self) -> list[Bar]:
        """Where the calls, their time and their operands went."""
        seconds, moved = sum(c.seconds for c in self._calls), sum(c.bytes for c in self._calls)
        return [
            Bar("Calls", f"{self.total:,}", _parts(self._calls, lambda c: c.count, self.total)),
            Bar("Time", duration(seconds), _parts(self._calls, lambda c: c.seconds, seconds)),
            Bar("Operands", size(moved), _parts(self._calls, lambda c: c.bytes, moved)),
        ]

    def slowest(self) -> list[Bar]:
        by_op = defaultdict[str, list[Calls]](list)
        for calls in self._calls:
            by_op[calls.op].append(calls)
        times = {key: sum(calls.seconds for calls in own) for key, own in by_op.items()}
        keys = sorted(times, key=lambda key: -times[key])[:_MOST_BARS]
        return [
            Bar(key, duration(times[key]), _parts(by_op[key], lambda c: c.seconds, times[keys[0]]))
            for key in keys
        ]


def _place(calls: Calls) -> str:
    return "cpu" if calls.where == "host" else _PLACES.get(calls.via, "native")


def _parts(
    calls: Iterable[Calls], measure: Callable[[Calls], float], whole: float
) -> dict[str, float]:
    parts = dict.fromkeys(_PLACES.values(), 0.0)
    for each in calls:
        parts[_place(each)] += measure(each) / (whole or 1)
    return parts
