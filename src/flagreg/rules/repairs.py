"""Decides which of an entry's remedies can serve an op, and which entry comes first."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from flagreg.manifest.dtypes import DTYPE_GROUPS
from flagreg.manifest.entries import Exclusion, Supply
from flagreg.manifest.models import Declaration, Entry
from flagreg.manifest.repairs import AtenKernel, Remedy
from flagreg.manifest.source import Source
from flagreg.rules.conditions import Clause, Condition
from flagreg.rules.inventory import Inventory, Rows
from flagreg.rules.rule import AtenKernels, ExclusionRule, Rule

# The value that each of these has for a plain call.
PLAIN_FLAGS = {"contiguous": True, "dense": True, "aligned": True} | dict.fromkeys(
    (
        *("expanded", "lazy-bits", "empty", "scalar", "broadcasting"),
        *("mixed-dtypes", "mixed-devices", "mixed-shapes", "overlapping", "unsafe-cast", "refused"),
        *("broadcast", "mixed-data", "resized-out"),
    ),
    False,
)
_PROMOTED = {"float16", "bfloat16", "bool", *DTYPE_GROUPS["integer"]}
DIMENSIONS = ("args.dim", "args.dims", "absent.dim")
"""The clauses that spelling out a call's dimensions can end."""


@dataclass(frozen=True)
class Repair:
    """A remedy, as it applies to one op."""

    remedy: Remedy
    key: str
    """The overload that it works on: the op itself, or a sibling from which the op follows."""


def can_normalise(clause: Clause) -> bool:
    """Whether a call that meets a clause may stop doing so once it is normalised."""
    if clause.key in ("dtypes", "all-dtypes"):
        return not _PROMOTED.isdisjoint(clause.value)
    if clause.key == "rank":
        return bool(clause.value.bounds[1] == 0)
    if clause.key in ("span", "outside"):
        return True
    return clause.key in DIMENSIONS or PLAIN_FLAGS.get(clause.key, clause.value) != clause.value


def instead(rule: Rule) -> tuple[Remedy, ...]:
    spec = rule.entry and rule.entry.spec
    return spec.instead if isinstance(spec, Exclusion | Supply) else ()


def overloads(kernels: Iterable[Declaration[AtenKernel]], inventory: Inventory) -> AtenKernels:
    return {k.name: {key for op in k.spec.ops for key in inventory.resolve(op)} for k in kernels}


@dataclass(frozen=True)
class Remedies:
    """What the remedies of one manifest can serve."""

    inventory: Inventory
    rows: Rows
    kernels: AtenKernels
    barred: Collection[str] = ()
    """The keys whose kernel must get no call, however plain."""

    @cached_property
    def _siblings(self) -> Callable[[str], list[str]]:
        return cache(self.inventory.siblings)

    def repairs(self, rule: Rule, key: str) -> tuple[Repair, ...]:
        found = (self.repair(remedy, rule.condition, key) for remedy in instead(rule))
        return tuple(filter(None, found))

    def repair(self, remedy: Remedy, condition: Condition, key: str) -> Repair | None:
        """How a remedy serves an op's calls that meet a condition, or None if it cannot."""
        arguments, forms = self.inventory.arguments_of(key), [key, *self._siblings(key)]
        writes = any(argument.is_written for argument in arguments)
        if remedy.name == "normalise":
            can_end = not condition or any(map(can_normalise, condition))
            forms = [form for form in forms if self.has_kernel(form) and can_end]
        elif remedy.name == "decompose":
            # The in-place forms in torch's table only call the functional one.
            is_form = key not in self.inventory.composite_calls and writes
            forms = list(filter(self.inventory.can_decompose, forms[is_form:] or forms))
        elif remedy.name == "cast":
            forms = [key for a in arguments if a.is_tensor or a.type == "ScalarType"]
        elif listed := self.kernels.get(remedy.kernel):
            forms = [form for form in forms if form in listed]
        elif writes:
            forms = forms[1:] or forms
        return Repair(remedy, forms[0]) if forms else None

    def has_kernel(self, key: str) -> bool:
        return key in self.rows and not self.rows[key].unused and key not in self.barred


def in_precedence(rules: Iterable[Rule], sources: Sequence[Source]) -> list[Rule]:
    """Orders the rules of an op that has repairs.

    A later file comes first. Within a file, what keeps a call from every kernel comes before a
    repair, and an exclusion before a supply.
    """
    depths = {source.path: depth for depth, source in enumerate(sources)}

    def rank(rule: Rule) -> tuple[int, bool, bool]:
        assert isinstance(rule.entry, Entry)
        return -depths[rule.entry.source.path], bool(instead(rule)), type(rule) is not ExclusionRule

    return sorted(rules, key=rank)
