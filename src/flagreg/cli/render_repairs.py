"""Prints a rule table's repairs, as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from flagreg.aten.names import family
from flagreg.cli import render_upkeep
from flagreg.manifest.models import Entry
from flagreg.rules.rule import ExclusionRule, Rule, SupplyRule
from flagreg.rules.table import Route, RuleTable
from flagreg.text import count


def _entry(rule: Rule) -> Entry[Any]:
    assert isinstance(rule.entry, Entry)
    return rule.entry


def data(route: Route) -> list[dict[str, Any]]:
    return [
        {
            "entry": _entry(rule).label,
            "when": str(rule.condition) or None,
            "on_error": rule not in route.diversions,
            "instead": [repair.remedy.data() for repair in repairs],
            "through": [repair.key for repair in repairs],
            **render_upkeep.fields(_entry(rule).spec),
        }
        for rule, repairs in route.repairs.items()
    ]


def label(rule: ExclusionRule) -> str:
    instead = ", ".join(map(str, rule.entry.spec.instead))
    return rule.entry.label + f" -> {instead}" * bool(instead)


def _is_repairing(plan: RuleTable) -> bool:
    return plan.manifest.provider.is_repairing(plan.manifest.device)


def _why_unused(plan: RuleTable) -> str:
    if plan.manifest.provider.repairs == "never":
        return 'provider.repairs is "never"'
    return 'the device has its own kernels, and provider.repairs is not "always"'


def summary(plan: RuleTable) -> Iterator[str]:
    routes = plan.all_routes.values()
    for entry in plan.manifest.supplies:
        keys = [
            r.key for r in routes if any(s.entry is entry for s in r.diversions if s in r.repairs)
        ]
        if keys:
            instead = ", ".join(map(str, entry.spec.instead))
            names = ", ".join(dict.fromkeys(map(family, keys)))
            yield f"supply {entry.label} ({instead}), for {count(len(keys), 'overload')}: {names}"
    asks = plan.manifest.supplies or any(rule.entry.spec.instead for rule in plan.exclusions)
    if asks and not _is_repairing(plan):
        labels = dict.fromkeys(_entry(rule).label for route in routes for rule in route.repairs)
        but = f", except under {', '.join(labels)}" * bool(labels)
        yield f"No call is repaired{but}: {_why_unused(plan)}."


def explanation(plan: RuleTable, route: Route) -> Iterator[str]:
    unused = (r for r in route.exclusions if r.entry.spec.instead and r not in route.repairs)
    if any(unused) and not _is_repairing(plan):
        but = ", except as follows" * bool(route.repairs)
        yield f"`instead` is not used{but}: {_why_unused(plan)}"
    for rule, repairs in route.repairs.items():
        steps = (f"{r.remedy}" + f" as {r.key}" * (r.key != route.key) for r in repairs)
        lead = f"under `{_entry(rule).label}`, it tries"
        if rule is route.envelope:
            lead = "outside the envelope, it tries"
        if isinstance(rule, SupplyRule) and rule not in route.diversions:
            if not (route.routed and plan.manifest.provider.on_error == "fall-back"):
                continue
            lead = f"if its kernel raises, `{_entry(rule).label}` tries"
        yield f"{lead} {', then '.join(steps)}"
        if rule not in route.exclusions:  # which are shown in full above
            yield from render_upkeep.details(plan, _entry(rule))
