"""What exclusions and patches share in a comparison: their argument, and what became of them."""

from collections.abc import Hashable, Iterable

from packaging.specifiers import SpecifierSet

from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.models import Entry
from flagreg.plan import Plan
from flagreg.review.diff.model import Rationale


def argument(spec: Justified) -> Hashable:
    """Equal for entries that make the same case, however its lines are broken."""
    symptom = spec.symptom if isinstance(spec, Exclusion) else None
    return tuple(spec.reason.split()), symptom, spec.evidence


def versions(spec: Justified) -> Hashable:
    return frozenset((name, SpecifierSet(text)) for name, text in spec.versions.ranges().items())


def added(entries: Iterable[Entry[Justified]], new: Plan) -> list[Rationale]:
    lapsed = {entry: f"does not apply: it {why}" for entry, why in new.lapsed}
    return [Rationale.of(entry, new.manifest, lapsed.get(entry)) for entry in entries]


def removed(entries: Iterable[Entry[Justified]], old: Plan, new: Plan) -> list[Rationale]:
    return [Rationale.of(entry, old.manifest, _fate(entry, old, new)) for entry in entries]


def _fate(entry: Entry[Justified], old: Plan, new: Plan) -> str | None:
    """None for an entry that is still there, edited."""

    def is_same(other: Entry[Justified]) -> bool:
        if entry.spec.handle or other.spec.handle:
            return entry.spec.handle == other.spec.handle
        return entry.spec.reason.split() == other.spec.reason.split()

    for other, drop in new.manifest.dropped:
        if is_same(other) and (other.spec, drop.spec) not in _drops(old):
            return f"dropped at {drop.origin}: {drop.spec.reason}"
    for other, why in new.lapsed:
        if is_same(other):
            return f"does not apply: it {why}"
    kept: tuple[Entry[Justified], ...] = (*new.manifest.exclusions, *new.manifest.patches)
    if any(map(is_same, kept)):
        return None
    parents = {source.path.name for source in new.manifest.sources}
    is_own = entry.source is old.manifest.sources[-1]
    return "deleted" if is_own or entry.source.path.name in parents else "no longer inherited"


def _drops(plan: Plan) -> list[tuple[Justified, object]]:
    return [(entry.spec, drop.spec) for entry, drop in plan.manifest.dropped]
