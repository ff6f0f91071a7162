"""A tuning as text for a terminal."""

import statistics
from collections.abc import Iterator

from flagreg.review.results.tune import OpCost, Speedup, Tuning
from flagreg.text import count, inert, paragraph, table

_HEADINGS = ("op", "calls", "ms", "FlagGems", "portable", "previous", "advice")


def _row(cost: OpCost) -> tuple[object, ...]:
    def total(kernel: str) -> str:
        """The milliseconds of the calls on a kernel, if it can take them all."""
        costs = [(each.calls, getattr(each, kernel)) for each in cost.signatures]
        is_whole = all(own for _, own in costs)
        return f"{sum(n * own.total for n, own in costs) / 1e3:.2f}" if is_whole else "-"

    advice = "; ".join(d.to + f" when {d.when}" * bool(d.when) for d in cost.diversions) or "keep"
    times = map(total, ("now", "kernel", "portable", "previous"))
    return cost.op, cost.calls, *times, advice + f" ({cost.untimed} not timed)" * bool(cost.untimed)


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
    for cost in tuning.ops:
        if wrong := next((each for each in cost.signatures if each.wrong), None):
            mode, how = next(iter(wrong.wrong.items()))
            kernel = "as it is routed now" if mode == "now" else "on the portable kernel"
            yield paragraph(f"WRONG {wrong.call}, {kernel}: {how}")
    now, saving = (sum(getattr(c, name) for c in tuning.ops) / 1e3 for name in ("now", "saving"))
    tiled = sum(each.before - each.after for each in tuning.tiles) / 1e3
    yield paragraph(
        f"Times are for all of an op's timed calls, with {count(len(tuning.tiles), 'new tile')} "
        f"that save {tiled:.1f} ms. The advice saves about {saving:.1f} ms more, of {now:.1f}."
    )
    if tuning.trial:
        yield paragraph(_trial(tuning.trial))
    yield paragraph(f"{tuning.manifest} on {tuning.platform}")


def text(tuning: Tuning) -> str:
    return inert("\n".join([table([_HEADINGS, *map(_row, tuning.ops)]), "", *_totals(tuning)]))
