"""Compares two manifests' remedies, supplies and aten kernels."""

from collections.abc import Iterable, Iterator

from flagreg.manifest.entries import Exclusion, Supply
from flagreg.manifest.models import Entry, Manifest
from flagreg.review.diff.model import Callout, Change, Fact
from flagreg.review.diff.settings import verb
from flagreg.rules import overrides
from flagreg.rules.conditions import Condition
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import RuleTable

_Repairing = Entry[Exclusion | Supply]


def changes(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    yield from _newly_overridden(old, new)
    was, now = _entries(old), _entries(new)
    for name in dict.fromkeys([*now, *was]):
        before, after = was.get(name), now.get(name)
        earlier, later = _lines(before), _lines(after)
        if earlier == later:
            continue
        added = set(after.spec.instead if after else ()) - set(
            before.spec.instead if before else ()
        )
        callouts: list[Callout] = ["repair added"] if added else []
        if any(remedy.casts for remedy in added):
            callouts.append("lossy cast added")
        entry = after or before
        assert entry is not None
        yield Change(
            kind="repair",
            title=f"The `instead` of {entry.label} {verb(earlier or None, later or None)}",
            callouts=callouts,
            before=_facts(earlier, later, before),
            after=_facts(later, earlier, after),
        )
    declared, declares = _kernels(old.manifest), _kernels(new.manifest)
    for name in sorted(declared.keys() | declares.keys()):
        if (lost := declared.get(name)) != (gained := declares.get(name)):
            yield Change(
                kind="repair",
                title=f"The aten kernel {name} {verb(lost, gained)}",
                before=_facts(lost or [], gained or []),
                after=_facts(gained or [], lost or []),
            )


def _newly_overridden(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    """Finds the new exclusions with no `instead` that keep calls from an inherited repair."""

    def plain(plan: RuleTable) -> list[ExclusionRule]:
        return [r for r in plan.exclusions if not (r.entry.spec.instead or r.entry in plan.lapsed)]

    known = {(key, rule.condition) for rule in plain(old) for key in rule.keys}

    def added(rule: ExclusionRule, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if (key, rule.condition) not in known]

    edited = {rule.entry.source.path for rule in plain(new) if added(rule, rule.keys)}
    for source in (source for source in new.manifest.sources if source.path in edited):
        for found in overrides.in_file(new, source):
            if keys := added(found.rule, found.keys):
                entry = found.rule.entry
                yield Change(
                    kind="repair",
                    title=f"The exclusion {entry.label} has no `instead`",
                    callouts=["repair overridden"],
                    ops=sorted(keys),
                    after=[Fact(text=found.effect, origin=entry.origin), Fact(text=found.advice)],
                )


def _entries(plan: RuleTable) -> dict[str, _Repairing]:
    """An entry with no id is known by its reason, since its line may have moved."""
    entries: tuple[_Repairing, ...] = (*plan.manifest.exclusions, *plan.manifest.supplies)
    kept = (entry for entry in entries if entry.spec.instead and entry not in plan.lapsed)
    return {e.spec.id or " ".join([*e.spec.ops, *e.spec.reason.split()]): e for e in kept}


def _lines(entry: _Repairing | None) -> list[str]:
    if entry is None:
        return []
    # An exclusion's ops, versions and owner are compared with its conditions.
    lines = [f"instead: {', '.join(map(str, entry.spec.instead))}"]
    if isinstance(entry.spec, Exclusion) and entry.spec.repairs:
        lines.append("even where the device has a kernel of its own")
    if isinstance(spec := entry.spec, Supply):
        lines += [f"op {name}" for name in sorted(spec.ops)]
        lines += [f"versions: {name} {r}" for name, r in sorted(spec.versions.specifiers().items())]
        lines += [f"{key}: {value}" for key, value in spec.upkeep().items()]
        lines += sorted({f"dropped: {name}" for drop in entry.drops for name in drop.spec.ops})
    return lines


def _kernels(manifest: Manifest) -> dict[str, list[str]]:
    return {
        kernel.name: [
            f"entry: {kernel.spec.entry}" + ", structured" * kernel.spec.structured,
            f"envelope: {Condition.of(kernel.spec.envelope) or 'every call'}",
            *(f"op {name}" for name in sorted(kernel.spec.ops)),
        ]
        for kernel in manifest.aten_kernels
    }


def _facts(lines: list[str], others: list[str], entry: _Repairing | None = None) -> list[Fact]:
    """The lines that the other side lacks, with all ops on one."""
    own = [line for line in lines if line not in others]
    ops = [line.removeprefix("op ") for line in own if line.startswith("op ")]
    texts = [line for line in own if not line.startswith("op ")]
    texts += [f"ops: {', '.join(ops)}"] * bool(ops)
    return [Fact(text=text, origin=entry.origin if entry else None) for text in texts]
