"""What is wrong with a manifest's exclusions, given the op inventory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flagreg.errors import Problem
from flagreg.manifest.conditions import covers
from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.ops.applicability import obstacle
from flagreg.ops.inventory import Inventory
from flagreg.plan import covered_keys

# Both keep the work linear in the number of entries.
_MAX_SUGGESTIONS = 200
_MAX_COMPARISONS = 32


def names(
    exclusions: tuple[Entry[Exclusion], ...], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    """Unknown ops, and conditions that can never hold."""
    table = inventory.table(backend)
    diagnoses: dict[str, tuple[str, str]] = {}
    for entry in exclusions:
        when = entry.spec.when
        if when and (contradiction := when.contradiction()):
            message = f"this condition can never hold: {contradiction}"
            yield entry.problem(("when",), message, "all parts must hold at once; split the entry")
            when = None
        for index, name in enumerate(entry.spec.ops):
            keys = inventory.resolve(name)
            if not keys:
                if name not in diagnoses and len(diagnoses) < _MAX_SUGGESTIONS:
                    diagnoses[name] = inventory.diagnose(name, backend)
                details = diagnoses.get(name, (f"unknown op `{name}`", "use an aten name"))
                yield entry.problem(("ops", index), *details)
            elif when and not covered_keys(name, entry.spec, inventory):
                key = next((key for key in keys if key in table), keys[0])
                why = obstacle(when, inventory.signature(key))
                message = f"this condition can never hold for `{name}`: {key} {why}"
                suggestion = f"change the condition, or take `{name}` out of this entry"
                yield entry.problem(("when",), message, suggestion)


def near_misses(
    exclusions: tuple[Entry[Exclusion], ...], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    """Dormant names that are also FlagGems' names for other ops, as `softmax` is for `_softmax`."""
    table = inventory.table(backend)
    functions = {row.function for row in table.values()}
    listed = {name for entry in exclusions for name in entry.spec.ops}
    excluded = {key for name in listed for key in inventory.resolve(name)}
    for entry in exclusions:
        for index, name in enumerate(entry.spec.ops):
            keys = inventory.resolve(name)
            if name not in functions or not keys or any(key in table for key in keys):
                continue
            if meant := [k for k in inventory.implemented_by(name, backend) if k not in excluded]:
                message = f"`{name}` excludes nothing: FlagGems' `{name}` serves another aten op"
                suggestion = f"write {' and '.join(f'`{key}`' for key in meant)}"
                yield entry.problem(("ops", index), message, suggestion, "warning")


@dataclass(frozen=True, eq=False)
class _Claim:
    """One name in one exclusion."""

    entry: Entry[Exclusion]
    index: int
    keys: list[str]
    clauses: dict[str, Any]
    depth: int
    """How far along the chain of `extends` its file is."""

    @property
    def scope(self) -> frozenset[tuple[str, Any]]:
        return frozenset(self.clauses.items())


def shadows(exclusions: list[Entry[Exclusion]], inventory: Inventory) -> Iterator[Problem]:
    """Names whose every call is excluded already, by the same file or by one that it extends."""
    claims = []
    depths: dict[Path, int] = {}
    for entry in exclusions:
        spec = entry.spec
        clauses = (spec.when.clauses() if spec.when else {}) | spec.versions.ranges()
        if entry.generic_only:  # a vendor's own entry for the same op has its own reason to stand
            clauses["kernels"] = "generic"
        depth = depths.setdefault(entry.source.path, len(depths))
        for index, name in enumerate(spec.ops):
            if keys := covered_keys(name, spec, inventory):
                claims.append(_Claim(entry, index, keys, clauses, depth))

    # Broad claims go first, so that of two that overlap, the narrower or the later is blamed.
    claims.sort(key=lambda claim: (claim.depth, len(claim.clauses), -len(claim.keys)))
    standing: dict[str, dict[frozenset[tuple[str, Any]], _Claim]] = {}
    broadest: dict[str, list[_Claim]] = {}
    for claim in claims:
        for key in claim.keys:
            standing.setdefault(key, {}).setdefault(claim.scope, claim)
            if standing[key][claim.scope] is claim:
                rivals = broadest.setdefault(key, [])
                if len(rivals) < _MAX_COMPARISONS:
                    rivals.append(claim)

    def cover(claim: _Claim, key: str) -> _Claim | None:
        if (twin := standing[key][claim.scope]) is not claim:
            return twin
        for other in broadest[key]:
            wider = other is not claim and covers(other.clauses, claim.clauses)
            if wider and other.depth <= claim.depth and not covers(claim.clauses, other.clauses):
                return other
        return None

    for claim in claims:
        first = cover(claim, claim.keys[0])
        if first is None or not all(cover(claim, key) for key in claim.keys[1:]):
            continue
        name = claim.entry.spec.ops[claim.index]
        same = first.keys == claim.keys and first.clauses == claim.clauses
        verb = "is a duplicate of" if same else "is shadowed by"
        message = f"`{name}` {verb} `{first.entry.spec.ops[first.index]}` at {first.entry.origin}"
        suggestion = "delete it, since those calls are excluded already"
        if first.depth < claim.depth and first.entry.spec.id:
            suggestion += f', or replace that entry: [[drop]] id = "{first.entry.spec.id}"'
        yield claim.entry.problem(("ops", claim.index), message, suggestion, "redundant")
