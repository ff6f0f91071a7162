"""Finds what is wrong with a manifest's exclusions, given the op inventory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from flagreg.aten.names import family
from flagreg.errors import Problem
from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.rules import composites
from flagreg.rules.applicability import contradiction, obstacle
from flagreg.rules.conditions import Clause, Condition
from flagreg.rules.inventory import Inventory
from flagreg.rules.rule import ExclusionRule

# Both keep the work linear in the number of entries.
_MAX_SUGGESTIONS = 200
_MAX_COMPARISONS = 32


def names(rules: Sequence[ExclusionRule], inventory: Inventory, backend: str) -> Iterator[Problem]:
    """Finds unknown ops, and conditions that can never hold."""
    table = inventory.table(backend)
    diagnoses: dict[str, tuple[str, str]] = {}
    for rule in rules:
        entry = rule.entry
        if impossible := contradiction(rule.condition):
            message = f"this condition can never hold: {impossible}"
            yield entry.problem(("when",), message, "all parts must hold at once; split the entry")
        for index, (name, keys) in enumerate(zip(entry.spec.ops, rule.named, strict=True)):
            if not keys:
                if name not in diagnoses and len(diagnoses) < _MAX_SUGGESTIONS:
                    diagnoses[name] = inventory.diagnose(name, backend)
                details = diagnoses.get(name, (f"unknown op `{name}`", "use an aten name"))
                yield entry.problem(("ops", index), *details)
            elif not (impossible or rule.matched[index]):
                key = next((key for key in keys if key in table), keys[0])
                why = obstacle(rule.condition, inventory.arguments_of(key))
                message = f"this condition can never hold for `{name}`: {key} {why}"
                suggestion = f"change the condition, or take `{name}` out of this entry"
                yield entry.problem(("when",), message, suggestion)


def near_misses(
    rules: Sequence[ExclusionRule], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    """Finds dormant names that FlagGems uses for other ops, which PyTorch never turns them into."""
    table = inventory.table(backend)
    functions = {row.function for row in table.values()}
    excluded = {key for rule in rules for keys in rule.named for key in keys}
    for rule in rules:
        for index, (name, keys) in enumerate(zip(rule.entry.spec.ops, rule.named, strict=True)):
            if name not in functions or not keys or any(key in table for key in keys):
                continue
            parts = composites.of_name(name, inventory, backend).keys
            others = inventory.implemented_by(name, backend)
            if meant := [key for key in others if key not in excluded and key not in parts]:
                message = f"`{name}` excludes nothing: FlagGems' `{name}` serves another aten op"
                suggestion = f"write {' and '.join(f'`{key}`' for key in meant)}"
                yield rule.entry.problem(("ops", index), message, suggestion, "warning")


def out_forms(
    rules: Sequence[ExclusionRule], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    """Finds overloads whose family has a kernel only for `out=`, which they may run through."""
    table = inventory.table(backend)
    excluded = {key for rule in rules for keys in rule.named for key in keys}
    for rule in rules:
        for index, (name, keys) in enumerate(zip(rule.entry.spec.ops, rule.named, strict=True)):
            if keys != [name] or composites.of_name(name, inventory, backend).keys:
                continue
            rows = [key for key in inventory.resolve(family(name)) if key in table]
            if rows and excluded.isdisjoint(rows) and all(map(inventory.is_out_form, rows)):
                message = (
                    f"`{name}` excludes nothing: FlagGems has a kernel only for {', '.join(rows)}, "
                    "through which a device with no kernel of its own runs it"
                )
                yield rule.entry.problem(
                    ("ops", index), message, f"write `{family(name)}`", "warning"
                )


@dataclass(frozen=True, eq=False)
class _Name:
    """One name in one exclusion."""

    entry: Entry[Exclusion]
    index: int
    keys: list[str]
    scope: Condition
    """The entry's condition, with its versions and `kernels` as further clauses."""
    depth: int
    """How far along the chain of `extends` its file is."""

    def __str__(self) -> str:
        return self.entry.spec.ops[self.index]


def _each_name(rules: Sequence[ExclusionRule]) -> Iterator[_Name]:
    depths: dict[Path, int] = {}
    for rule in rules:
        entry = rule.entry
        further = [Clause(f"versions.{n}", r) for n, r in entry.spec.versions.specifiers().items()]
        if entry.generic_only:  # a vendor's own entry for the same op has its own reason to stand
            further.append(Clause("kernels", "generic"))
        scope = Condition(*rule.condition, *further)
        depth = depths.setdefault(entry.source.path, len(depths))
        yield from (
            _Name(entry, n, keys, scope, depth) for n, keys in enumerate(rule.matched) if keys
        )


def shadows(rules: Sequence[ExclusionRule], *, are_repaired: bool) -> Iterator[Problem]:
    """Finds names whose every call is excluded already, by the same file or one that it extends."""
    # Broad names go first, so that of two that overlap, the narrower or the later is blamed.
    listed = sorted(_each_name(rules), key=lambda n: (n.depth, len(n.scope), -len(n.keys)))
    first_with: dict[tuple[str, Condition], _Name] = {}
    broadest: dict[str, list[_Name]] = {}
    for name in listed:
        for key in name.keys:
            rivals = broadest.setdefault(key, [])
            is_first = first_with.setdefault((key, name.scope), name) is name
            if is_first and len(rivals) < _MAX_COMPARISONS:
                rivals.append(name)

    def cover(name: _Name, key: str) -> _Name | None:
        if (twin := first_with[key, name.scope]) is not name:
            return twin
        for other in broadest[key]:
            wider = other.scope.covers(name.scope) and not name.scope.covers(other.scope)
            if wider and other.depth <= name.depth:
                return other
        return None

    for name in listed:
        first = cover(name, name.keys[0])
        if first is None or not all(cover(name, key) for key in name.keys[1:]):
            continue
        instead = name.entry.spec.instead
        if instead != first.entry.spec.instead and (instead or are_repaired):
            continue  # it changes what becomes of those calls
        if name.entry.spec.repairs and not first.entry.spec.repairs:
            continue
        if _is_for_compiled_code(name.entry) and not first.entry.is_about_chip:
            continue
        same = (first.keys, first.scope) == (name.keys, name.scope)
        verb = "is a duplicate of" if same else "is shadowed by"
        message = f"`{name}` {verb} `{first}` at {first.entry.origin}"
        suggestion = "delete it, since those calls are excluded already"
        if first.depth < name.depth and first.entry.spec.id:
            suggestion += f', or replace that entry: [[drop]] id = "{first.entry.spec.id}"'
        yield name.entry.problem(("ops", name.index), message, suggestion, "redundant")


def _is_for_compiled_code(entry: Entry[Exclusion]) -> bool:
    """Whether it says that it is about the chip, and is not so merely by default."""
    return (entry.spec.about or entry.source.data.get("about")) == "chip"
