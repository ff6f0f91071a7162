"""Counts where calls ran, and reports that as data and as text."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from flagreg.aten.names import family
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.observer import Observer, Target
from flagreg.rules.rule import PROVIDER_KERNEL, VENDORED_KERNEL, Rule
from flagreg.rules.table import RuleTable
from flagreg.text import count, one_line, table

_OUTCOMES = {PROVIDER_KERNEL: "kernel", VENDORED_KERNEL: "vendored"}
_ORDER = {"kernel": 0, "vendored": 0, "diverted": 1, "fallback": 2, "host": 3}


class Place(NamedTuple):
    key: str
    outcome: str
    """`kernel`, `vendored`, `diverted`, `fallback` or `host`."""
    why: str = ""


Counts = Counter[Place]


class Usage(Observer):
    """Counts each op's calls by where they ran. Without `record`, it counts only fallbacks."""

    def __init__(self, accelerator: Accelerator, *, record: bool) -> None:
        self.record, self._accelerator = record, accelerator
        self._calls: dict[Place, int] = {}
        self._errors: dict[str, str] = {}
        """The error behind each op's first fallback."""
        self._lock = threading.Lock()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        outcome = _OUTCOMES.get(rule.action, "diverted")
        if outcome == "diverted" and not target.route.routed:
            return step  # it is registered for a vendored kernel alone
        calls, place = self._calls, Place(target.op.key, outcome, rule.why)
        calls.setdefault(place, 0)

        def counted(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            result = step(keyset, args, kwargs)
            calls[place] += 1
            return result

        return counted

    def fell_back(self, key: str, error: str) -> bool:
        """Counts a fallback, and returns whether it is the op's first."""
        with self._lock:
            place = Place(key, "fallback", one_line(self._errors.setdefault(key, error), 100))
            self._calls[place] = self._calls.get(place, 0) + 1
            return self._calls[place] == 1

    def read(self) -> Counts:
        counts = Counter(self._calls.copy())
        if self.record:
            # A call that fell back was counted on its way to the kernel too.
            fallbacks = [place for place in counts if place.outcome == "fallback"]
            counts.subtract({Place(place.key, "kernel"): counts[place] for place in fallbacks})
            counts.update({Place(k, "host"): n for k, n in self._accelerator.host_calls().items()})
        return counts

    def stats(self, counts: Counts) -> dict[str, dict[str, int]]:
        result: dict[str, dict[str, int]] = {}
        for (key, outcome, _), calls in sorted(counts.items()):
            if outcome != "host":
                own = result.setdefault(key, {"kernel": 0, "diverted": 0})
                own[outcome] = own.get(outcome, 0) + calls
        return result

    def report(self, rules: RuleTable, counts: Counts) -> str:
        totals: Counter[str] = Counter()
        for place, calls in counts.items():
            totals[place.outcome] += calls
        summary, provider = f"{totals['fallback']} fell back", rules.manifest.provider.title
        if self.record:
            ran = count(totals["kernel"], "call")
            summary = f"{ran} ran on {provider}, {totals['diverted']} diverted, {summary}"
            if totals["vendored"]:
                summary += f", {totals['vendored']} ran on vendored kernels"
        else:
            summary += "; other calls are counted only with record=True"
        lines = [f"{one_line(rules.manifest.name)} on {self._accelerator.describe()}: {summary}"]
        if rows := list(_rows(rules, counts)):
            lines.append(table([("op", "calls", "ran on", "why"), *rows]))
        return "\n".join(lines)


def _rows(rules: RuleTable, counts: Counts) -> Iterator[tuple[str, int, str, str]]:
    groups: dict[tuple[str, str], list[Place]] = {}
    for place in sorted(counts, key=lambda place: (_ORDER[place.outcome], place)):
        groups.setdefault(place[:2], []).append(place)
    for (key, outcome), places in groups.items():
        route, calls = rules.routes.get(key), sum(counts[place] for place in places)
        if route and outcome == "kernel":
            kind = "vendor" if route.row.vendor else "generic"
            yield key, calls, rules.manifest.provider.title, f"{kind} kernel {route.row.kernel}"
        elif outcome != "host":
            yield key, calls, outcome, "; ".join(place.why for place in places)
        elif not (route and route.routed):  # otherwise it has a row as diverted
            yield key, calls, outcome, _why_unrouted(rules, key)


def _why_unrouted(rules: RuleTable, key: str) -> str:
    if (route := rules.routes.get(key)) and route.skipped:
        return route.skipped
    # A host often serves an excluded op through its `out=` form, which is what it then counts.
    for other in (key, *rules.inventory.resolve(family(key))):
        if (route := rules.routes.get(other)) and route.status == "excluded":
            rule = route.exclusions[0]
            return f"{rule.why}: {one_line(rule.entry.spec.reason, 70)}"
    return f"{rules.manifest.provider.title} has no kernel"
