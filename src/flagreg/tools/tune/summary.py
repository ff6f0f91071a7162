"""A tuning as text for a terminal."""

import statistics
from collections.abc import Iterator

from flagreg.review.results.tune import OpCost, Speedup, Tuning
from flagreg.text import count, inert, paragraph, table

_HEADINGS = ("op", "calls", "host us", "device us", "ms", "ms if excluded", "advice")


def _row(cost: OpCost) -> tuple[object, ...]:
    def mean(field: str) -> str:
        """The mean time on FlagGems and on the previous kernel, as text."""
        weights = [each.calls for each in cost.signatures]
        if not sum(weights):
            return "-"
        kernel, previous = (
            sum(s.calls * getattr(getattr(s, side), field) for s in cost.signatures) / sum(weights)
            for side in ("kernel", "previous")
        )
        return f"{kernel:.1f} / {previous:.1f}"

    advice = f"divert when {cost.when}" if cost.when else cost.advice
    if cost.untimed:
        advice += f" ({cost.untimed} not timed)"
    times = (f"{microseconds / 1e3:.2f}" for microseconds in (cost.now, cost.excluded))
    return cost.op, cost.calls, mean("host"), mean("device"), *times, advice


def _trial(trial: Speedup) -> str:
    before, after = (
        f"{statistics.median(side):.2f} s ({min(side):.2f} to {max(side):.2f})"
        for side in (trial.before, trial.after)
    )
    verdict = "faster" if trial.faster else "not faster beyond noise"
    return f"The program took {before}, and with the proposal {after}: that is {verdict}."


def _totals(tuning: Tuning) -> Iterator[str]:
    for reason, keys in tuning.untimed.items():
        yield paragraph(f"UNTIMED some calls of {', '.join(keys)}: {reason}")
    for label in tuning.idle_routes:
        yield paragraph(f"No call took the route to {label}, so the advice is to turn it off.")
    calls, kept = (sum(getattr(cost, name) for cost in tuning.ops) for name in ("calls", "kept"))
    saving = sum(cost.saving for cost in tuning.ops) / 1e3
    yield paragraph(
        f"Host and device times are per call, on FlagGems / on the previous kernel. A diverted "
        f"call pays {tuning.toll:.1f} us for its route. The advice saves about {saving:.1f} ms, "
        f"and leaves {kept} of {count(calls, 'routed call')} ({kept / calls:.0%}) on FlagGems."
    )
    if tuning.trial:
        yield paragraph(_trial(tuning.trial))
    yield paragraph(f"{tuning.manifest} on {tuning.platform}")


def text(tuning: Tuning) -> str:
    return inert("\n".join([table([_HEADINGS, *map(_row, tuning.ops)]), "", *_totals(tuning)]))
