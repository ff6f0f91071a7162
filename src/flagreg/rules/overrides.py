"""Finds the exclusions with no `instead` that keep calls from a repair of an earlier file."""

from collections.abc import Iterator
from dataclasses import dataclass

from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.manifest.repairs import Remedy
from flagreg.manifest.source import Source
from flagreg.rules.applicability import contradiction
from flagreg.rules.conditions import Condition
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import RuleTable, build_table
from flagreg.text import one_line

# `normalise` ends in the very kernel that is excluded, and a cast loses precision.
_SAFE = ("kernel", "decompose")


@dataclass(frozen=True)
class Override:
    rule: ExclusionRule
    keys: tuple[str, ...]
    inherited: tuple[str, ...]
    """The labels of the entries whose repairs it overrides."""
    remedies: tuple[Remedy, ...]
    is_on_cpu: bool
    """Whether the device is one that may have no kernel of its own."""

    @property
    def effect(self) -> str:
        place = (
            "through the CPU, unless the host has a kernel for them"
            if self.is_on_cpu
            else "to PyTorch's own kernel"
        )
        labels = one_line(", ".join(f"`{label}`" for label in self.inherited), 200)
        return f"it overrides the inherited repair of {labels}, so the calls go {place}"

    @property
    def advice(self) -> str:
        listed = ", ".join(remedy.toml for remedy in self.remedies)
        return f"add instead = [{listed}] to keep them repaired, or instead = [] if this is meant"


def in_file(table: RuleTable, source: Source) -> Iterator[Override]:
    """Those of one of the manifest's files. An explicit `instead = []` is taken to be meant."""
    manifest = table.manifest
    plain = [r for r in table.exclusions if r.entry.source is source and _is_plain(r.entry, table)]
    earlier = {each.path for each in manifest.sources[: manifest.sources.index(source)]}
    if not (plain and earlier):
        return
    inherited = [rule for rule in table.exclusions if rule.entry.source.path in earlier]
    routes = build_table(manifest, table.inventory, exclusions=inherited).all_routes
    for rule in plain:
        found = [
            (key, other.entry.label, repair.remedy)
            for key in rule.keys
            if key in routes and not rule.spares(routes[key].row)
            for other, repairs in routes[key].repairs.items()
            if isinstance(other.entry, Entry) and other.entry.source.path in earlier
            if _overlap(rule.condition, other.condition)
            for repair in repairs
            if repair.remedy.name in _SAFE
        ]
        if found:
            keys, labels, remedies = (tuple(dict.fromkeys(c)) for c in zip(*found, strict=True))
            ordered = tuple(sorted(remedies, key=lambda remedy: _SAFE.index(remedy.name)))
            is_on_cpu = manifest.device.dispatch_key == "PrivateUse1"
            yield Override(rule, keys, labels, ordered, is_on_cpu)


def _is_plain(entry: Entry[Exclusion], table: RuleTable) -> bool:
    return "instead" not in entry.spec.model_fields_set and entry not in table.lapsed


def _overlap(first: Condition, second: Condition) -> bool:
    """Whether a call may meet both. Two lists of dtypes with none in common are taken not to."""
    ours, theirs = (each.get("dtypes") or each.get("all-dtypes") for each in (first, second))
    if ours and theirs and ours.isdisjoint(theirs):
        return False
    flags = {clause.key: clause.value for clause in first if isinstance(clause.value, bool)}
    opposed = any(flags.get(clause.key) is (not clause.value) for clause in second)
    return not (opposed or contradiction(Condition(*first, *second)))
