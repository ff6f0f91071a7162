"""Compares the rationale of exclusions and patches, and says why one no longer applies."""

from collections.abc import Hashable, Iterable

from packaging.specifiers import SpecifierSet

from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.models import Entry
from flagreg.review.diff.model import Rationale
from flagreg.rules.table import RuleTable


def rationale(spec: Justified) -> Hashable:
    """A key that is equal for entries with the same reason and evidence, line breaks aside."""
    symptom = spec.symptom if isinstance(spec, Exclusion) else None
    return tuple(spec.reason.split()), symptom, spec.evidence


def versions(spec: Justified) -> Hashable:
    return frozenset((name, SpecifierSet(text)) for name, text in spec.versions.ranges().items())


def added(entries: Iterable[Entry[Justified]], new: RuleTable) -> list[Rationale]:
    lapsed = {entry: f"does not apply: it {why}" for entry, why in new.lapsed.items()}
    return [Rationale.of(entry, new.manifest, lapsed.get(entry)) for entry in entries]


def removed(entries: Iterable[Entry[Justified]], old: RuleTable, new: RuleTable) -> list[Rationale]:
    return [Rationale.of(entry, old.manifest, _outcome(entry, old, new)) for entry in entries]


def _outcome(entry: Entry[Justified], old: RuleTable, new: RuleTable) -> str | None:
    """Says what became of an entry, or returns None if it is still there, edited."""

    def is_same(other: Entry[Justified]) -> bool:
        if entry.spec.handle or other.spec.handle:
            return entry.spec.handle == other.spec.handle
        return entry.spec.reason.split() == other.spec.reason.split()

    for other, drop in new.manifest.dropped.items():
        if is_same(other) and (other.spec, drop.spec) not in _drops(old):
            return f"dropped at {drop.origin}: {drop.spec.reason}"
    for other, why in new.lapsed.items():
        if is_same(other):
            return f"does not apply: it {why}"
    kept: tuple[Entry[Justified], ...] = (*new.manifest.exclusions, *new.manifest.patches)
    if any(map(is_same, kept)):
        return None
    parents = {source.path.name for source in new.manifest.sources}
    is_own = entry.source is old.manifest.sources[-1]
    return "deleted" if is_own or entry.source.path.name in parents else "no longer inherited"


def _drops(plan: RuleTable) -> list[tuple[Justified, object]]:
    return [(entry.spec, drop.spec) for entry, drop in plan.manifest.dropped.items()]
