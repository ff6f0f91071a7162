"""Finds names that exclude nothing, because PyTorch turns their calls into other ops first."""

import json
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache, partial
from itertools import islice
from typing import Any

from flagreg.aten.names import family
from flagreg.errors import Problem
from flagreg.manifest.lock import Lock
from flagreg.manifest.models import Entry
from flagreg.manifest.source import Location
from flagreg.rules import composites
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import Condition
from flagreg.rules.inventory import Inventory
from flagreg.rules.precautions import is_reviewed
from flagreg.rules.rule import AtenKernels, ExclusionRule

_MAX_COMPARISONS = 32  # it keeps the work linear in the number of entries


def problems(
    rules: Sequence[ExclusionRule],
    inventory: Inventory,
    backend: str,
    lock: Lock | None,
    taken: Set[str],
    kernels: AtenKernels,
) -> Iterator[Problem]:
    """One problem for each entry with such names, unless their parts are excluded too.

    `lock` is one that keeps unreviewed kernels off. `taken` has the composite ops that a vendored
    kernel takes whole.
    """
    is_routed = _routing_test(rules, inventory, backend)
    rows, version = inventory.table(backend), inventory.versions.get("flag_gems")
    parts_of = cache(partial(composites.of_name, inventory=inventory, backend=backend))
    for rule in rules:
        left: dict[str, list[str]] = {}
        served = {key for each in rule.entry.spec.instead for key in kernels.get(each.kernel, ())}
        for name, matched in zip(rule.entry.spec.ops, rule.matched, strict=True):
            # Vendors share a file of generic defects, and some leave a kernel in it unused.
            is_shared = rule.entry.generic_only and not rows.keys().isdisjoint(matched)
            is_split = matched and taken.isdisjoint(matched) and served.isdisjoint(matched)
            parts = parts_of(name) if is_split and not is_shared else composites.Parts()
            routed = [key for key in parts.keys if is_routed(key, rule)]
            routed = [k for k in routed if not lock or is_reviewed(lock, k, rows[k], version)]
            if routed or parts.is_unknown:
                left[name] = routed
        if left:
            at: Location = ("ops", rule.entry.spec.ops.index(next(iter(left))))
            message = "; ".join(_message(name, keys) for name, keys in left.items())
            suggestion = _suggestion(rule, left, inventory)
            blamed: Entry[Any] = rule.entry
            if drops := [
                rule.dropped[k] for keys in left.values() for k in keys if k in rule.dropped
            ]:
                blamed, at = drops[0], ("ops",)
                suggestion = f"drop {', '.join(f'`{name}`' for name in left)} from the entry too"
            yield blamed.problem(at, message, suggestion, "ineffective")


def _routing_test(
    rules: Sequence[ExclusionRule], inventory: Inventory, backend: str
) -> Callable[[str, ExclusionRule], bool]:
    """Returns whether a kernel is one that an entry is about, and still gets the entry's calls."""
    rows = inventory.table(backend)
    conditions: dict[str, dict[Condition, None]] = {}
    for rule in sorted(rules, key=lambda rule: len(rule.condition)):
        for key in rule.keys:
            if key in rows and not rule.spares(rows[key]):
                conditions.setdefault(key, {})[rule.condition] = None

    def is_routed(key: str, rule: ExclusionRule) -> bool:
        found = conditions.get(key, {})
        if rule.spares(rows[key]) or rule.condition in found:
            return False
        return not any(c.covers(rule.condition) for c in islice(found, _MAX_COMPARISONS))

    return is_routed


def _message(name: str, keys: Sequence[str]) -> str:
    if not keys:
        return f"`{name}` may exclude nothing: PyTorch turns it into ops that are not known"
    stay = "stays" if len(keys) == 1 else "stay"
    return (
        f"`{name}` does not take its calls off FlagGems: PyTorch turns them into "
        f"{', '.join(keys)}, which {stay} there"
    )


def _suggestion(rule: ExclusionRule, left: dict[str, list[str]], inventory: Inventory) -> str:
    keys = sorted({key for keys in left.values() for key in keys})
    unfit = [key for key in keys if obstacle(rule.condition, inventory.arguments_of(key))]
    # A family would make the entry's own overloads of it redundant.
    taken = set(map(family, rule.keys))
    names = [key if family(key) in taken else family(key) for key in keys if key not in unfit]
    subject = ", ".join(f"`{name}`" for name in left)
    advice = [f"name the ops that `flagreg run --report` lists for a call to {subject}"]
    if names:
        quoted = ", ".join(map(json.dumps, dict.fromkeys(names)))
        advice = [f"replace {subject} with {quoted}, or with those of them that are at fault"]
        advice += ["`when` then tests their operands and arguments"] * bool(rule.condition)
    elif unfit:
        advice = [f"take {subject} out of this entry"]
    if unfit:
        advice.append(f"this `when` can never hold for {', '.join(unfit)}, so write another entry")
    if later := composites.later_releases(inventory):
        versions = f'versions = {{ flag_gems = "{later}" }}'
        advice.append(f"if only a later FlagGems' kernel is meant, use an entry with {versions}")
    return "; ".join(advice)
