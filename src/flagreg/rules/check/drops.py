"""Finds what is wrong with the `ops` of a drop."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from flagreg.aten.names import family
from flagreg.errors import Problem
from flagreg.manifest.entries import Exclusion, Supply
from flagreg.manifest.loading import Draft
from flagreg.manifest.models import Entry
from flagreg.rules import composites, repairs
from flagreg.rules.inventory import Inventory
from flagreg.rules.rule import for_exclusion, for_supply
from flagreg.text import closest, one_line

_MAX_SUGGESTIONS = 50  # it keeps the work linear in the number of entries


def problems(draft: Draft, inventory: Inventory, backend: str) -> Iterator[Problem]:
    kernels = repairs.overloads(draft.aten_kernels, inventory)
    suggestions = _MAX_SUGGESTIONS
    for entry in (entry for entry in draft.entries if entry.drops):
        rule = (
            for_exclusion(entry, inventory)
            if isinstance(entry.spec, Exclusion)
            else for_supply(entry, inventory, kernels)
        )
        taken: set[str] = set()
        for drop in entry.drops:
            for index, name in enumerate(drop.spec.ops):
                keys = [key for key in inventory.resolve(name) if key in rule.dropped]
                if not keys:
                    details = f"`{entry.label}` has no op `{one_line(name, 80)}`", "take it out"
                    if (suggestions := suggestions - 1) >= 0:
                        own = [*rule.keys, *rule.dropped]
                        details = (
                            details[0],
                            _suggestion(name, entry, own, draft, inventory, backend),
                        )
                    yield drop.problem(("ops", index), *details)
                elif taken.issuperset(keys):
                    message = f"`{name}` is dropped already, at {rule.dropped[keys[0]].origin}"
                    yield drop.problem(("ops", index), message, "delete it", "redundant")
                taken.update(keys)


def _suggestion(
    name: str, entry: Entry[Any], own: list[str], draft: Draft, inventory: Inventory, backend: str
) -> str:
    names = list(entry.spec.ops or dict.fromkeys(map(family, own)))
    listed = f"it has {one_line(', '.join(names), 300)}"
    if not (keys := inventory.resolve(name)):
        if not inventory.implemented_by(name, backend) and (match := closest(name, names)):
            return f"did you mean `{match}`?"
        return f"{inventory.diagnose(name, backend)[1]}; {listed}"
    if parts := [key for key in composites.of_name(name, inventory, backend).keys if key in own]:
        meant = ", ".join(f"`{each}`" for each in dict.fromkeys(map(family, parts)))
        return f"PyTorch turns `{name}` into other ops; of those, write {meant}"
    if siblings := [each for each in names if family(each) == family(name)]:
        return f"of that family it has only {', '.join(siblings)}"
    others = (
        f"`{other.spec.id}`"
        for other in draft.entries
        if isinstance(other.spec, Exclusion | Supply) and other.spec.id
        if other not in draft.dropped and other.source is not draft.sources[-1]
        if any(key in keys for each in other.spec.ops for key in inventory.resolve(each))
    )
    if holders := ", ".join(islice(others, 5)):
        return f"`{name}` is in {holders}, and each entry takes a [[drop]] of its own; {listed}"
    return f"take it out; {listed}"
