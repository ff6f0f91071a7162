"""Compares the rationale of exclusions and patches, and says why one no longer applies."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from flagreg.manifest.entries import Drop, Exclusion, Justified
from flagreg.manifest.models import Entry
from flagreg.manifest.versions import INVENTORIED, is_within
from flagreg.review.diff.model import Rationale
from flagreg.rules.conditions import Clause, Condition
from flagreg.rules.table import RuleTable


class _Installed(Clause):
    """A distribution's version is in a range."""

    def implies(self, other: Clause) -> bool:
        return self.key == other.key and is_within(self.value, other.value)


def rationale(spec: Justified) -> Hashable:
    """A key that is equal for entries with the same reason, evidence and owner."""
    symptom = spec.symptom if isinstance(spec, Exclusion) else None
    return tuple(spec.reason.split()), symptom, spec.evidence, spec.owner, spec.review_by


def versions(spec: Justified) -> Hashable:
    return frozenset(spec.versions.specifiers().items())


def machines(spec: Justified) -> Condition:
    """An entry's ranges for the distributions that no inventory records.

    A reviewer's machine says nothing of those, so a narrower range counts even where it holds.
    """
    ranges = spec.versions.specifiers().items()
    return Condition(*(_Installed(f"versions.{n}", r) for n, r in ranges if n not in INVENTORIED))


def added(entries: Iterable[Entry[Justified]], new: RuleTable) -> list[Rationale]:
    return [Rationale.of(entry, new.manifest, _lapse(new.lapsed.get(entry))) for entry in entries]


def _lapse(why: str | None) -> str | None:
    return why and f"does not apply: it {why}"


def _identity(entry: Entry[Justified]) -> Hashable:
    return entry.spec.handle or tuple(entry.spec.reason.split())


def _dropped(drop: Entry[Drop]) -> str:
    upkeep = ", ".join(f"{key}: {value}" for key, value in drop.spec.upkeep().items())
    return f"dropped at {drop.origin}: {drop.spec.reason}" + f" ({upkeep})" * bool(upkeep)


class Fates:
    """What became of one table's entries in another."""

    def __init__(self, old: RuleTable, new: RuleTable) -> None:
        self._old, self._new = old, new
        earlier = {_identity(e): (e.spec, drop.spec) for e, drop in old.manifest.dropped.items()}
        self._dropped = {
            _identity(entry): drop
            for entry, drop in new.manifest.dropped.items()
            if earlier.get(_identity(entry)) != (entry.spec, drop.spec)
        }
        self._lapsed = {_identity(entry): why for entry, why in reversed(new.lapsed.items())}
        self._kept = set(map(_identity, (*new.manifest.exclusions, *new.manifest.patches)))
        self._narrowed = {_identity(r.entry): r.dropped for r in new.exclusions if r.dropped}

    def removed(self, entries: Iterable[Entry[Any]], keys: Collection[str] = ()) -> list[Rationale]:
        """Describes entries that no longer apply, at least to these keys."""
        return [Rationale.of(e, self._old.manifest, self._fate(e, keys)) for e in entries]

    def _fate(self, entry: Entry[Justified], keys: Collection[str]) -> str | None:
        """Says what became of an entry, or returns None if it is still there, edited."""
        identity = _identity(entry)
        if drop := self._dropped.get(identity):
            return _dropped(drop)
        narrowed = self._narrowed.get(identity, {})
        if drops := dict.fromkeys(narrowed[key] for key in keys if key in narrowed):
            return "; ".join(map(_dropped, drops))
        if identity in self._lapsed or identity in self._kept:
            return _lapse(self._lapsed.get(identity))
        parents = {source.path.name for source in self._new.manifest.sources}
        is_own = entry.source is self._old.manifest.sources[-1]
        return "deleted" if is_own or entry.source.path.name in parents else "no longer inherited"
