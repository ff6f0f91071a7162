"""An envelope as a list of limits. Dispatch tests these, and `explain` and the docs print them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from flagreg.manifest.conditions import Conditions, Range, When, covers
from flagreg.manifest.kernels import Bounds, Envelope, Kernel, Limits
from flagreg.manifest.models import Table
from flagreg.ops.interfaces import INTERFACES, Interface

Relation = Literal["min", "max", "equal", "multiple_of"]
_RELATIONS = {"min": "at least ", "max": "at most ", "equal": "", "multiple_of": "a multiple of "}


@dataclass(frozen=True)
class Holds:
    """One of the conditions that exclusions have."""

    when: When

    def __str__(self) -> str:
        return str(self.when)


@dataclass(frozen=True)
class Rank:
    allowed: Range

    def __str__(self) -> str:
        return f"every operand's rank is {self.allowed}"


@dataclass(frozen=True)
class Bound:
    of: Literal["dims", "strides"]
    dim: str
    relation: Relation
    term: int | str

    def __str__(self) -> str:
        subject = self.dim if self.of == "dims" else f"the stride along {self.dim}"
        term = f"{self.term:,}" if isinstance(self.term, int) else self.term
        return f"{subject} is {_RELATIONS[self.relation]}{term}"


@dataclass(frozen=True)
class Layouts:
    orders: tuple[str, ...]

    def __str__(self) -> str:
        return f"every operand is stored as {' or '.join(self.orders)}"


@dataclass(frozen=True)
class Alignment:
    nbytes: int

    def __str__(self) -> str:
        return f"every address and outer stride is a multiple of {self.nbytes} bytes"


@dataclass(frozen=True)
class ForwardOnly:
    def __str__(self) -> str:
        return "no operand needs a gradient"


Rule = Holds | Rank | Bound | Layouts | Alignment | ForwardOnly


@dataclass(frozen=True)
class Limit:
    rule: Rule
    at: tuple[str, ...]
    """Its keys in the manifest, below the envelope."""
    when: When | None = None

    def __str__(self) -> str:
        return f"if {self.when}, {self.rule}" if self.when else str(self.rule)


def limits(declared: Limits) -> list[Limit]:
    found = list(_limits(declared))
    if isinstance(declared, Envelope):
        for name, case in declared.cases.items():
            found += [replace(x, at=("cases", name, *x.at), when=case.when) for x in _limits(case)]
        if not declared.backward:
            found.append(Limit(ForwardOnly(), ("backward",)))
    return found


def of_kernel(interface: Interface, envelope: Envelope) -> list[Limit]:
    """A kernel's limits, with those of the operation that it implements."""
    return list({str(x): x for x in (*limits(interface.limits), *limits(envelope))}.values())


def of_table(kernel: Table[Kernel]) -> list[Limit]:
    return of_kernel(INTERFACES[kernel.path[1]], kernel.spec.envelope)


def unenforced(wanted: Sequence[Limit], enforced: Sequence[Limit]) -> list[Limit]:
    """The `wanted` limits that a call may break while it meets the `enforced` ones.

    A limit counts as enforced only if a single other implies it, so this errs towards listing it.
    """

    def implies(strict: Limit, loose: Limit) -> bool:
        scopes = (limit.when.clauses() if limit.when else {} for limit in (strict, loose))
        return covers(*scopes) and _implies(strict.rule, loose.rule)

    return [limit for limit in wanted if not any(implies(other, limit) for other in enforced)]


def _implies(strict: Rule, loose: Rule) -> bool:
    match strict, loose:
        case Holds(narrow), Holds(wide):
            return covers(wide.clauses(), narrow.clauses())
        case Rank(inner), Rank(outer):
            return covers({"rank": outer}, {"rank": inner})
        case Layouts(few), Layouts(many):
            return set(few) <= set(many)
        case Alignment(coarse), Alignment(fine):
            return coarse % fine == 0
        case Bound(of, dim, relation, term), Bound() as bound if (of, dim) == (bound.of, bound.dim):
            if relation not in (bound.relation, "equal"):
                return False
            if isinstance(term, str) or isinstance(bound.term, str) or term == bound.term:
                return term == bound.term
            if bound.relation == "multiple_of":
                return bound.term > 0 and term % bound.term == 0
            return bound.relation == ("max" if term < bound.term else "min")
    return strict == loose


def _limits(declared: Limits) -> Iterator[Limit]:
    for name, field in Conditions.model_fields.items():
        key, value = str(field.alias), getattr(declared, name)
        if value in (None, (), {}):
            continue
        # An exclusion asks whether some operand has a dtype or a rank. Here every one must.
        if name == "rank":
            yield Limit(Rank(value), (key,))
        elif name == "args":
            for argument, choices in value.items():
                yield Limit(Holds(When.model_construct(args={argument: choices})), (key, argument))
        else:
            clause = {"all_dtypes" if name == "dtypes" else name: value}
            yield Limit(Holds(When.model_construct(**clause)), (key,))
    yield from _bounds("dims", declared.dims)
    yield from _bounds("strides", declared.strides)
    if declared.layouts:
        yield Limit(Layouts(declared.layouts), ("layouts",))
    if declared.alignment:
        yield Limit(Alignment(declared.alignment), ("alignment",))


def _bounds(of: Literal["dims", "strides"], table: dict[str, Bounds]) -> Iterator[Limit]:
    for dim, bounds in table.items():
        relations: tuple[Relation, ...] = ("min", "max", "multiple_of")
        if bounds.min is not None and bounds.min == bounds.max:
            yield Limit(Bound(of, dim, "equal", bounds.min), (of, dim))
            relations = ("multiple_of",)
        for relation in relations:
            if (term := getattr(bounds, relation)) is not None:
                yield Limit(Bound(of, dim, relation, term), (of, dim, relation.replace("_", "-")))
