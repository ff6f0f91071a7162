"""The counts behind `Activation.report`, which add up over processes."""

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from flagreg.text import count, one_line, table

_ORDER = ("kernel", "vendored", "diverted", "fallback", "repaired", "compiled", "native", "host")


class Summary(BaseModel):
    title: str
    """The manifest and the device."""
    provider: str
    """It is empty if the manifest has none."""
    is_recorded: bool
    """Without it, only fallbacks were counted."""
    rows: list[tuple[str, str, str, int]]
    """An op, one of the outcomes in `_ORDER`, why, and the number of calls."""

    def totals(self) -> Counter[str]:
        totals = Counter[str]()
        for _, outcome, _, calls in self.rows:
            totals[outcome] += calls
        return totals

    def _headline(self) -> str:
        totals = self.totals()
        fell_back = f"{totals['fallback']} fell back"
        if not self.is_recorded:
            return f"{fell_back}; other calls are counted only with record=True"
        ran = f"{count(totals['kernel'], 'call')} ran on {self.provider}"
        of_provider = [ran, f"{totals['diverted']} diverted", fell_back]
        parts = [
            *of_provider * bool(self.provider),
            *[f"{totals['vendored']} ran on vendored kernels"] * bool(totals["vendored"]),
            *[f"{totals['repaired']} ran in repairs"] * bool(totals["repaired"]),
            *[f"{totals['compiled']} in generated kernels"] * bool(totals["compiled"]),
            *[f"{totals['native']} on the device's own kernels"] * bool(totals["native"]),
            f"{totals['host']} left the device",
        ]
        return ", ".join(parts)

    def __str__(self) -> str:
        groups: dict[tuple[str, str], Counter[str]] = {}
        in_order = sorted(self.rows, key=lambda row: (_ORDER.index(row[1]), row))
        for key, outcome, why, calls in in_order:
            groups.setdefault((key, outcome), Counter())[why] += calls
        rows = [
            (key, whys.total(), self.provider if outcome == "kernel" else outcome, "; ".join(whys))
            for (key, outcome), whys in groups.items()
        ]
        head = f"{one_line(self.title)}: {self._headline()}"
        return f"{head}\n{table([('op', 'calls', 'ran on', 'why'), *rows])}" if rows else head


def merge(parts: Sequence[Summary]) -> Summary:
    titles = dict.fromkeys(part.title for part in parts)
    rows = [row for part in parts for row in part.rows]
    return parts[0].model_copy(update={"title": "; ".join(titles), "rows": rows})
