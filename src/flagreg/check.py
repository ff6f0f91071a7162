"""Checks a manifest against the op inventory, and reports all of its problems at once."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flagreg.errors import ManifestError, Problem
from flagreg.manifest import loading
from flagreg.manifest.base import satisfiable
from flagreg.manifest.conditions import covers
from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.models import Entry, Manifest
from flagreg.manifest.patches import DeviceName, FlushBuffer, PatchEntry, UnpinDevice
from flagreg.ops import inventory as inventories
from flagreg.ops.applicability import obstacle
from flagreg.ops.inventory import Inventory
from flagreg.plan import covered_keys

_PLACEHOLDER = re.compile(
    r"(todo|tbd|fixme|xxx+|wip)\b.*|n a|na|none|null|unknown|placeholder|lorem ipsum.*"
    r"|(no |your |some )?reason( goes)?( here)?|because|x|foo|asdf|bug|broken|fix( me| later)?|"
)
# Both keep the work linear in the number of entries.
_MAX_SUGGESTIONS = 200
_MAX_COMPARISONS = 32


@dataclass(frozen=True)
class Checked:
    """A manifest that has no errors, the inventory that it was checked against, and any remarks."""

    manifest: Manifest
    inventory: Inventory
    problems: tuple[Problem, ...]


def check(reference: loading.Reference, inventory_path: Path | None = None) -> Checked:
    """Load and check a manifest. If it has errors, `ManifestError` lists every problem."""
    draft = loading.draft(reference)
    problems = list(draft.problems)
    provider = draft.provider
    if inventory_path is None and provider and provider.inventory:
        folder = draft.setter("provider", "inventory").path.resolve().parent
        inventory_path = folder / provider.inventory
    try:
        inventory = inventories.load(inventory_path)
    except ManifestError as error:
        raise ManifestError([*problems, *error.problems]) from None
    backend = provider.backend if provider else next(iter(inventory.tables))

    exclusions = draft.kept(Exclusion)
    for entry in draft.entries:
        problems += _rationale(entry)
    problems += _names(exclusions, inventory, backend)
    problems += _near_misses(exclusions, inventory, backend)
    problems += _shadows([e for e in exclusions if e not in draft.partial], inventory)
    problems += _stack(draft, inventory)

    order = {source.path: number for number, source in enumerate(draft.sources)}
    problems.sort(key=lambda problem: (order.get(problem.path, -1), problem.line or 0))
    if any(problem.severity == "error" for problem in problems):
        raise ManifestError(problems)
    return Checked(draft.manifest(), inventory, tuple(problems))


def _problem(entry: Entry[Any], at: tuple[str | int, ...], *details: Any) -> Problem:
    return entry.source.problem((*entry.location, *at), *details)


def _rationale(entry: Entry[Any]) -> Iterator[Problem]:
    reason = entry.spec.reason
    if _PLACEHOLDER.fullmatch(" ".join(re.findall(r"[^\W_]+", reason[:200].lower()))):
        message = "the reason is a placeholder" if reason.strip() else "the reason is empty"
        yield _problem(entry, ("reason",), message, "say what goes wrong, and for which calls")
    if isinstance(entry.spec, Justified):
        for package, wanted in entry.spec.versions.ranges().items():
            if not satisfiable(wanted):
                message = f"this range can never hold: no version of {package} is {wanted}"
                yield _problem(entry, ("versions", package), message, "a comma means `and`")


def _names(
    exclusions: tuple[Entry[Exclusion], ...], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    """Unknown ops, and conditions that can never hold."""
    table = inventory.table(backend)
    diagnoses: dict[str, tuple[str, str]] = {}
    for entry in exclusions:
        when = entry.spec.when
        if when and (contradiction := when.contradiction()):
            message = f"this condition can never hold: {contradiction}"
            yield _problem(
                entry, ("when",), message, "all parts must hold at once; split the entry"
            )
            when = None
        for index, name in enumerate(entry.spec.ops):
            keys = inventory.resolve(name)
            if not keys:
                if name not in diagnoses and len(diagnoses) < _MAX_SUGGESTIONS:
                    diagnoses[name] = inventory.diagnose(name, backend)
                details = diagnoses.get(name, (f"unknown op `{name}`", "use an aten name"))
                yield _problem(entry, ("ops", index), *details)
            elif when and not covered_keys(name, entry.spec, inventory):
                key = next((key for key in keys if key in table), keys[0])
                why = obstacle(when, inventory.signature(key))
                message = f"this condition can never hold for `{name}`: {key} {why}"
                suggestion = f"change the condition, or take `{name}` out of this entry"
                yield _problem(entry, ("when",), message, suggestion)


def _near_misses(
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
                yield _problem(entry, ("ops", index), message, suggestion, "warning")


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


def _shadows(exclusions: list[Entry[Exclusion]], inventory: Inventory) -> Iterator[Problem]:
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
        yield _problem(claim.entry, ("ops", claim.index), message, suggestion, "redundant")


def _stack(draft: loading.Draft, inventory: Inventory) -> Iterator[Problem]:
    """Patches and sections that do not fit together."""
    device, provider = draft.device, draft.provider
    if provider and provider.backend not in inventory.tables:
        yield draft.setter("provider", "vendor").problem(
            ("provider", "vendor"),
            f"the inventory has no table for `{provider.backend}`, so plans show generic kernels",
            "write one with `flagreg inventory`, and name it in provider.inventory",
            "warning",
        )
    if device is None:
        return
    if device.arch and device.dispatch_key != "CUDA":
        yield draft.setter("device", "arch").problem(
            ("device", "arch"),
            "`arch` can only be detected on a CUDA or ROCm device",
            "delete it; provider.arch selects FlagGems' kernels",
        )
    for entry in draft.kept(PatchEntry):
        spec = entry.spec
        targets = isinstance(spec, FlushBuffer | UnpinDevice) or (
            isinstance(spec, DeviceName) and (spec.driver or spec.constants)
        )
        if targets and not device.plugins:
            message = f"`{spec.name}` patches the Triton plugin, and [device] names none"
            yield _problem(entry, ("name",), message, "add `plugins` to [device]")
        if isinstance(spec, DeviceName) and device.vendor_name is None:
            message = "`device-name` has no name to replace"
            yield _problem(entry, ("name",), message, "add `vendor-name` to [device]")
