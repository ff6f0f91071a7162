"""Prints who answers for entries, and which have lapsed or been dropped, as text and as JSON."""

import datetime
from collections.abc import Collection, Iterator
from typing import Any

from flagreg.manifest.entries import Drop, Justified, Owned
from flagreg.manifest.models import Entry
from flagreg.rules.table import RuleTable


def fields(spec: Owned) -> dict[str, Any]:
    return {"owner": spec.owner, "review_by": spec.review_by and spec.review_by.isoformat()}


def data(plan: RuleTable) -> dict[str, Any]:
    def dropped(drop: Entry[Drop]) -> dict[str, Any]:
        spec = drop.spec
        own = {"id": spec.id, "origin": drop.origin, "ops": spec.ops or None, "reason": spec.reason}
        return own | fields(spec)

    entries = plan.manifest.entries
    untested = {name for entry in entries for name in entry.spec.versions.doubts(plan.versions)}
    named = {name for entry in entries for name in entry.spec.versions.ranges()}
    return {
        "distributions": {name: plan.versions.get(name) for name in sorted(named)},
        "untested_versions": sorted(untested),
        "dropped": [dropped(drop) for _, drop in plan.manifest.drops],
    }


def summary(plan: RuleTable) -> Iterator[str]:
    for cause in dict.fromkeys(plan.lapsed.values()):
        labels = (entry.label for entry, why in plan.lapsed.items() if why == cause)
        yield f"lapsed {', '.join(labels)}: {cause}"
    for entry in plan.manifest.entries:
        if doubts := plan.doubts(entry):
            yield f"in force {entry.label}: {'; '.join(doubts)}"
    for entry, drop in plan.manifest.drops:
        ops = f"{', '.join(drop.spec.ops)} from " * bool(drop.spec.ops)
        yield f"dropped {ops}{entry.label}: {drop.spec.reason}"


def _owned(spec: Owned) -> Iterator[str]:
    is_overdue = spec.review_by is not None and spec.review_by < datetime.date.today()
    for key, value in spec.upkeep().items():
        yield f"  {key}: {value}" + " (overdue)" * (key == "review-by" and is_overdue)


def details(plan: RuleTable, entry: Entry[Justified]) -> Iterator[str]:
    """The indented lines that follow an entry in an explanation."""
    if ranges := entry.spec.versions.ranges():
        yield f"  versions: {', '.join(f'{name} {wanted}' for name, wanted in ranges.items())}"
    yield from (f"  {doubt}, so it stays in force" for doubt in plan.doubts(entry))
    yield from _owned(entry.spec)


def not_applied(plan: RuleTable, keys: Collection[str]) -> Iterator[str]:
    """Says which exclusions and supplies of these overloads have lapsed or been dropped."""
    for entry, rule in plan.written.items():
        drops = dict.fromkeys(rule.dropped[key] for key in keys if key in rule.dropped)
        if not set(rule.keys).isdisjoint(keys):
            if whole := plan.manifest.dropped.get(entry):
                drops[whole] = None
            elif why := plan.lapsed.get(entry):
                yield f"`{entry.label}` does not apply: it {why}"
                yield from _owned(entry.spec)
        for drop in drops:
            ops = f" for {', '.join(drop.spec.ops)}" * bool(drop.spec.ops)
            yield f"`{entry.label}` is dropped{ops} at {drop.origin}: {drop.spec.reason}"
            yield from _owned(drop.spec)
