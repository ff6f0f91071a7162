"""Says where an op's ordinary calls run: plain ones, in the first dtype that the op takes."""

from collections import Counter
from typing import Literal, get_args

from flagreg.rules import call_forms
from flagreg.rules.conditions import Clause, DTypes, Flag
from flagreg.rules.repairs import PLAIN_FLAGS
from flagreg.rules.rule import VENDORED_KERNEL, EnvelopeRule, Rule
from flagreg.rules.table import Route, RuleTable

Place = Literal["flaggems", "vendored", "repaired", "native", "cpu"]
NAMES: dict[Place, str] = {
    "flaggems": "FlagGems",
    "vendored": "portable core",
    "repaired": "other ops",
    "native": "device's own",
    "cpu": "CPU",
}


def place(plan: RuleTable, route: Route) -> Place:
    """With no device at hand, an out-of-tree backend is taken to have no kernel of its own."""
    passed = route.envelope.tested.passed if route.envelope else ("float32",)
    dtype = next((word for word in passed if word in call_forms.DTYPES), None)

    def takes(rule: Rule) -> bool:
        if rule is route.envelope:
            return dtype is None
        return rule.action != VENDORED_KERNEL and all(_holds(c, dtype) for c in rule.condition)

    rule: Rule | None = next(filter(takes, route.diversions), None)
    if rule is None:
        return "flaggems"
    for repair in route.repairs.get(rule, ()):
        if repair.remedy.name == "kernel":
            return "vendored"
        if repair.remedy.name == "decompose":
            return "repaired"
        if not isinstance(rule, EnvelopeRule):
            return "flaggems"
    if rule.action == "cpu-arithmetic":
        return "cpu"
    if plan.manifest.device.dispatch_key != "PrivateUse1":
        return "native"
    return "repaired" if route.key in plan.inventory.composite_calls else "cpu"


def _holds(clause: Clause, dtype: str | None) -> bool:
    if isinstance(clause, DTypes):
        return (dtype or "float32") in clause.value
    return isinstance(clause, Flag) and PLAIN_FLAGS.get(clause.key, False) == clause.value


def counts(plan: RuleTable) -> dict[Place, int]:
    """Of the ops that the provider has a kernel for, or that the manifest supplies."""
    routes = (r for r in plan.all_routes.values() if r.key in plan.inventory.aten)
    found = Counter(place(plan, route) for route in routes)
    return {each: found[each] for each in get_args(Place)}
