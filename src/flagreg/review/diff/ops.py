"""Compares where two rule tables send each aten op's calls, and the exclusions behind that."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import get_args

from flagreg.aten.names import family
from flagreg.review.diff import entries
from flagreg.review.diff.coverage import Coverage
from flagreg.review.diff.model import Callout, Change, Fact, OpKind
from flagreg.rules.conditions import Condition
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import Route, RuleTable
from flagreg.text import count

_Rules = tuple[ExclusionRule, ...]

# `{s}` ends a verb whose subject is the ops.
_TITLES: dict[OpKind, str] = {
    "rejoins": "{ops} rejoin{s} FlagGems",
    "some-calls-rejoin": "Some calls to {ops} rejoin FlagGems",
    "conditions-changed": "Some calls to {ops} rejoin FlagGems, and others leave",
    "leaves": "{ops} leave{s} FlagGems",
    "some-calls-leave": "Some calls to {ops} leave FlagGems",
    "newly-registered": "FlagGems newly registers {ops}",
    "newly-excluded": "FlagGems adds {ops} that the manifest excludes",
    "withdrawn": "FlagGems no longer registers {ops}",
    "kernel-changed": "{ops} get{s} another FlagGems kernel",
    "leak": "{ops} on FlagGems reach{es} an excluded kernel by a direct Python call",
    "no-effect": "The exclusion of {ops} changes, with no effect on this FlagGems",
    "rationale-changed": "The rationale for excluding {ops} changes",
}
_SIDE_EFFECTS: tuple[OpKind, ...] = ("kernel-changed", "leak")
_MAX_REMARKS = 20
"""How many of an op's other exclusions a change lists. Each of them may be a change too."""


@dataclass(frozen=True)
class _Cause:
    """A kind of change and its reason. The ops that share one are shown together."""

    kind: OpKind
    removed: _Rules = ()
    added: _Rules = ()
    callouts: tuple[Callout, ...] = ()


def changes(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    groups: dict[_Cause, list[str]] = {}
    moved = set()
    before, after = _declared(old), _declared(new)
    for key in sorted(old.routes.keys() | new.routes.keys()):
        if effects := list(_effects(key, old, new)):
            moved.add(key)
            if not any("exclusion dropped" in cause.callouts for cause in effects):
                effects += _narrowed_elsewhere(before.get(key, ()), after.get(key, ()))
        effects += [_Cause(kind) for kind in _SIDE_EFFECTS if any(_notes(kind, key, old, new))]
        for cause in effects:
            groups.setdefault(cause, []).append(key)

    families = set(map(family, moved))
    without_effect = cache(_without_effect)  # a family's overloads have the same rules
    both = old.inventory.aten.keys() & new.inventory.aten.keys()
    for key in sorted(((before.keys() | after.keys()) & both) - moved):
        # An excluded family's overloads that have no kernel go without saying.
        is_implied = family(key) in families and not _offered(key, new)
        if not is_implied and (edit := without_effect(before.get(key, ()), after.get(key, ()))):
            groups.setdefault(edit, []).append(key)

    fates = entries.Fates(old, new)
    for cause, keys in sorted(groups.items(), key=lambda g: get_args(OpKind).index(g[0].kind)):
        names = _shown(keys, old, new)
        one = len(names) == 1
        yield Change(
            kind=cause.kind,
            title=_TITLES[cause.kind].format(
                ops=count(len(names), "op"), s="s" * one, es="es" * one
            ),
            callouts=list(cause.callouts),
            ops=names,
            after=_remarks(cause, keys, old, new),
            removed=fates.removed([rule.entry for rule in cause.removed], keys),
            added=entries.added([rule.entry for rule in cause.added], new),
        )


def _offered(key: str, plan: RuleTable) -> Route | None:
    """The route of an op that FlagGems would register, were it not excluded."""
    route = plan.routes.get(key)
    return route if route and not route.row.unused and key in plan.inventory.aten else None


def _effects(key: str, old: RuleTable, new: RuleTable) -> Iterator[_Cause]:
    before, after = _offered(key, old), _offered(key, new)
    if before and after:
        yield from _rerouting(before.all_exclusions, after.all_exclusions, after)
    elif after and after.routed:
        yield _Cause("newly-registered")
    elif after:
        yield _Cause("newly-excluded", added=after.exclusions)
    elif before and before.routed:
        yield _Cause("withdrawn")


def _rerouting(was: _Rules, now: _Rules, route: Route) -> Iterator[_Cause]:
    lost, gained = _uncovered(was, now), _uncovered(now, was)
    if not (lost or gained):
        return
    kind: OpKind = "conditions-changed"
    if not gained:
        kind = "rejoins" if route.status == "registered" else "some-calls-rejoin"
    elif not lost:
        kind = "leaves" if route.status == "excluded" else "some-calls-leave"
    removed, added = _other_conditions(was, now), _other_conditions(now, was)
    # Unless some take the place of others, each entry is a cause of its own, and is shown once.
    parts = [(removed, added)]
    if not (removed and added):
        parts = [((rule,), ()) for rule in lost] + [((), (rule,)) for rule in gained]
    unproven = {rule for rule in gained if rule.entry.spec.evidence is None}
    for removed, added in parts:
        callouts: list[Callout] = ["exclusion dropped"] if lost else []
        if not unproven.isdisjoint(added):
            callouts.append("new exclusion with no evidence")
        yield _Cause(kind, removed, added, tuple(callouts))


def _remarks(cause: _Cause, keys: list[str], old: RuleTable, new: RuleTable) -> list[Fact]:
    remarks: dict[str, list[str]] = {}
    shown = set(cause.added)
    for key in keys:
        for note in _notes(cause.kind, key, old, new, shown):
            remarks.setdefault(note, []).append(key)
    return [Fact(text=f"{', '.join(listed)}: {note}") for note, listed in remarks.items()]


def _notes(
    kind: OpKind, key: str, old: RuleTable, new: RuleTable, shown: Collection[ExclusionRule] = ()
) -> Iterator[str]:
    """Remarks on one op that is now on FlagGems, for a change of this kind."""
    before, after = old.routes.get(key), new.routes.get(key)
    if after is None or not after.routed:
        return
    if kind == "leak":
        known = {leak.reaches for leak in before.leaks} if before else set()
        for leak in after.leaks:
            if leak.reaches not in known:
                yield f"reaches {leak.reaches}, despite {leak.exclusion.label}"
    elif kind == "kernel-changed":
        if before and before.routed and before.row.kernel != after.row.kernel:
            yield f"{after.row.kernel}, in place of {before.row.kernel}"
        elif (
            before
            and before.routed
            and before.row.digest
            and after.row.digest not in (None, before.row.digest)
        ):
            yield "its source has changed"
    elif kind in ("rejoins", "some-calls-rejoin", "newly-registered"):
        if before and after.row.vendor and not before.row.vendor:
            yield "the vendor now has its own kernel"
        others = (rule for rule in after.exclusions if rule not in shown)
        for rule in islice(others, _MAX_REMARKS):
            yield f"still diverted by {rule.entry.label} when {rule.condition}"
        if next(others, None):
            yield "still diverted by further entries, which `flagreg explain` lists"


def _other_conditions(these: _Rules, those: _Rules) -> _Rules:
    known = {rule.condition for rule in those}
    return tuple(rule for rule in these if rule.condition not in known)


def _uncovered(these: _Rules, those: _Rules, *, anywhere: bool = False) -> _Rules:
    """The rules that may divert a call which none of `those` does.

    With `anywhere`, that call may be on a machine with other distributions installed.
    """

    def reach(rule: ExclusionRule) -> Condition:
        further = anywhere and entries.machines(rule.entry.spec)
        return Condition(*rule.condition, *further) if further else rule.condition

    wide = Coverage(map(reach, those))
    return tuple(rule for rule in these if not wide.covers(reach(rule)))


def _declared(plan: RuleTable) -> dict[str, _Rules]:
    """Each key's exclusions, with those that are dormant, lapsed or spared."""
    found: dict[str, list[ExclusionRule]] = {}
    for rule in plan.exclusions:
        for key in rule.keys:
            found.setdefault(key, []).append(rule)
    return {key: tuple(listed) for key, listed in found.items()}


def _scope(rule: ExclusionRule) -> Hashable:
    return rule.condition, entries.versions(rule.entry.spec), rule.entry.generic_only


def _without_effect(was: _Rules, now: _Rules) -> _Cause | None:
    """Finds a change to an op's exclusions that moves none of its calls."""
    old, new = (
        {(_scope(r), entries.rationale(r.entry.spec), r.entry.is_about_chip): r for r in each}
        for each in (was, now)
    )
    removed = tuple(rule for content, rule in old.items() if content not in new)
    added = tuple(rule for content, rule in new.items() if content not in old)
    if not (removed or added):
        return None
    in_compiled_code = (tuple(r for r in each if r.entry.is_about_chip) for each in (was, now))
    is_dropped = _uncovered(was, now, anywhere=True) or _uncovered(*in_compiled_code)
    callouts: list[Callout] = ["exclusion dropped"] if is_dropped else []
    if any(rule.entry.spec.evidence is None for rule in _uncovered(now, was, anywhere=True)):
        callouts.append("new exclusion with no evidence")
    elif any(r.entry.spec.evidence for r in removed) and not all(
        r.entry.spec.evidence for r in added
    ):
        callouts.append("evidence removed")
    same = set(map(_scope, was)) == set(map(_scope, now))
    return _Cause("rationale-changed" if same else "no-effect", removed, added, tuple(callouts))


def _narrowed_elsewhere(was: _Rules, now: _Rules) -> Iterator[_Cause]:
    """Finds the exclusions that still apply here, and may no longer with other distributions."""
    if ranged := [rule for rule in now if entries.machines(rule.entry.spec)]:
        conditions = {rule.condition for rule in _uncovered(was, now, anywhere=True)}
        if removed := tuple(rule for rule in was if rule.condition in conditions):
            added = tuple(rule for rule in ranged if rule.condition in conditions)
            yield _Cause("no-effect", removed, added, ("exclusion dropped",))


def _shown(keys: list[str], old: RuleTable, new: RuleTable) -> list[str]:
    """The names to print: each key that FlagGems has, and a family's name where it has none."""
    rows = [key for key in keys if key in old.routes or key in new.routes]
    rest = set(map(family, keys)) - set(map(family, rows))
    whole = {name for name in rest if set(new.inventory.resolve(name)) <= set(keys)}
    return sorted({*rows, *whole, *(key for key in keys if family(key) in rest - whole)})
