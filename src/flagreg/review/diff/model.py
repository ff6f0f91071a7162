"""The result of `flagreg diff`. Users keep its JSON, so it carries a version."""

import datetime
from typing import Literal

from pydantic import BaseModel

from flagreg.manifest.entries import Evidence, Exclusion, Justified, Symptom
from flagreg.manifest.models import Entry, Manifest
from flagreg.manifest.source import Location, Source
from flagreg.rules.conditions import Condition

FORMAT = 1

OpKind = Literal[
    "rejoins",
    "some-calls-rejoin",
    "conditions-changed",
    "leaves",
    "some-calls-leave",
    "newly-registered",
    "newly-excluded",
    "withdrawn",
    "kernel-changed",
    "leak",
    "no-effect",
    "rationale-changed",
]
Kind = Literal[
    OpKind,
    "versions",
    "device",
    "provider",
    "patch",
    "kernel",
    "envelope",
    "route",
    "workspace",
    "vendored",
    "repair",
    "lock",
    "unreviewed",
]
Callout = Literal[
    "exclusion dropped",
    "new exclusion with no evidence",
    "evidence removed",
    "patch dropped",
    "envelope widened",
    "route widened",
    "vendored file not recorded",
    "repair added",
    "repair overridden",
    "lossy cast added",
    "kernel let in",
    "lock removed",
]
State = Literal["unchanged", "changed", "added", "deleted", "invalid"]


class Fact(BaseModel):
    """One line of a change's `before` or `after`."""

    text: str
    origin: str | None = None
    inherited: bool = False

    @classmethod
    def at(cls, text: str, manifest: Manifest, location: Location) -> "Fact":
        """Makes a fact whose origin is the last file that sets `location`."""
        for source in reversed(manifest.sources):
            if source.get(location) is not None:
                origin = f"{source.path.name}:{source.line(location)}"
                return cls(text=text, origin=origin, inherited=_is_inherited(source, manifest))
        return cls(text=text)


class Rationale(BaseModel):
    """An exclusion's or a patch's reason, scope and evidence."""

    id: str | None
    origin: str
    inherited: bool
    when: str | None
    versions: dict[str, str]
    symptom: Symptom | None
    reason: str
    evidence: Evidence | None
    fate: str | None = None
    """Why an entry no longer applies."""
    owner: str | None = None
    review_by: datetime.date | None = None

    @classmethod
    def of(
        cls, entry: Entry[Justified], manifest: Manifest, fate: str | None = None
    ) -> "Rationale":
        spec = entry.spec
        exclusion = spec if isinstance(spec, Exclusion) else None
        return cls(
            id=spec.handle,
            origin=entry.origin,
            inherited=_is_inherited(entry.source, manifest),
            when=str(Condition.of(exclusion and exclusion.when)) or None,
            versions=spec.versions.ranges(),
            symptom=exclusion.symptom if exclusion else None,
            reason=spec.reason,
            evidence=spec.evidence,
            fate=fate,
            owner=spec.owner,
            review_by=spec.review_by,
        )


class Change(BaseModel):
    kind: Kind
    title: str
    callouts: list[Callout] = []
    ops: list[str] = []
    before: list[Fact] = []
    after: list[Fact] = []
    removed: list[Rationale] = []
    added: list[Rationale] = []


class Comparison(BaseModel):
    """All that changes for one manifest."""

    name: str
    state: State
    renamed_from: str | None = None
    note: str | None = None
    counts_before: dict[str, int] | None = None
    counts_after: dict[str, int] | None = None
    changes: list[Change] = []
    problems: list[str] = []


class Diff(BaseModel):
    format: int = FORMAT
    old: str
    new: str
    comparisons: list[Comparison]

    @property
    def callouts(self) -> list[Callout]:
        return [c for each in self.comparisons for change in each.changes for c in change.callouts]

    @property
    def is_valid(self) -> bool:
        return all(each.state != "invalid" for each in self.comparisons)


def _is_inherited(source: Source, manifest: Manifest) -> bool:
    return source is not manifest.sources[-1]
