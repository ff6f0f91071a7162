"""What ran where: the tallies of an installation, as data and as text."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from flagreg.ops.names import family
from flagreg.plan import Route
from flagreg.text import count, one_line, table

if TYPE_CHECKING:
    from flagreg.runtime.installation import Installation

Counts = Counter[tuple[str, str]]
"""Calls by key and by outcome: `kernel`, `diverted`, `fallback`, `vendored` or `host`."""


def read(installation: "Installation | None") -> Counts:
    counts: Counts = Counter()
    if installation is None:
        return counts
    for key, tally in list(installation.tallies.items()):
        counts[key, "fallback"] = tally.fallback
        if installation.record:
            counts[key, "kernel"], counts[key, "diverted"] = tally.kernel, tally.diverted
            counts[key, "vendored"] = tally.vendored
    if installation.record:
        counts.update({(key, "host"): n for key, n in installation.stack.host_calls().items()})
    return counts


def stats(counts: Counts) -> dict[str, dict[str, int]]:
    result: dict[str, dict[str, int]] = {}
    for (key, outcome), calls in sorted(counts.items()):
        if outcome != "host":
            result.setdefault(key, {"kernel": 0, "diverted": 0})[outcome] = calls
    return result


def report(installation: "Installation", counts: Counts) -> str:
    totals: Counter[str] = Counter()
    for (_, outcome), calls in counts.items():
        totals[outcome] += calls
    title = f"{one_line(installation.manifest.name)} on {installation.stack.describe()}"
    summary = f"{totals['fallback']} fell back"
    if installation.record:
        ran = count(totals["kernel"], "call")
        summary = f"{ran} ran on FlagGems, {totals['diverted']} diverted, {summary}"
        if totals["vendored"]:
            summary += f", {totals['vendored']} ran on vendored kernels"
    else:
        summary += "; other calls are counted only with record=True"
    rows = sorted(_rows(installation, counts))
    lines = [f"{title}: {summary}"]
    if rows:
        lines.append(table([("op", "calls", "ran on", "why"), *(row[1:] for row in rows)]))
    return "\n".join(lines)


def _rows(installation: "Installation", counts: Counts) -> Iterator[tuple[int, str, int, str, str]]:
    for (key, outcome), calls in counts.items():
        route = installation.plan.routes.get(key)
        if outcome == "host":
            if route is None or not route.routed:  # otherwise it has a row as diverted
                yield (
                    3,
                    key,
                    calls,
                    "host",
                    _why_unrouted(route or _excluded_sibling(installation, key)),
                )
        elif outcome == "vendored":
            kernels = " or ".join(kernel.label for kernel in installation.plan.vendored[key])
            yield 0, key, calls, "vendored", f"routed to {kernels}"
        elif route is None:
            continue
        elif outcome == "kernel":
            kind = "vendor" if route.row.vendor else "generic"
            yield 0, key, calls, "FlagGems", f"{kind} kernel {route.row.kernel}"
        elif outcome == "diverted":
            yield 1, key, calls, "diverted", "; ".join(sorted(installation.tallies[key].causes))
        else:
            yield 2, key, calls, "fallback", one_line(installation.tallies[key].error, 100)


def _excluded_sibling(installation: "Installation", key: str) -> Route | None:
    """A host often serves an excluded op through its `out=` form, which is what it then counts."""
    plan = installation.plan
    routes = (plan.routes.get(other) for other in plan.inventory.resolve(family(key)))
    return next((route for route in routes if route and route.status == "excluded"), None)


def _why_unrouted(route: Route | None) -> str:
    if route is None:
        return "FlagGems has no kernel"
    if route.status == "excluded":
        entry = route.exclusions[0]
        return f"excluded ({entry.label}): {one_line(entry.spec.reason, 70)}"
    return str(route.skipped)
