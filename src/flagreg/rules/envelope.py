"""An envelope as a list of limits. Dispatch tests these, and `explain` and the docs print them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from flagreg.manifest.conditions import Conditions
from flagreg.manifest.kernels import Bounds, Envelope, Kernel, Limits
from flagreg.manifest.models import Declaration
from flagreg.rules import conditions
from flagreg.rules.conditions import ALWAYS, Clause, Condition

Relation = Literal["min", "max", "equal", "multiple_of"]
_RELATIONS = {"min": "at least ", "max": "at most ", "equal": "", "multiple_of": "a multiple of "}
# An exclusion asks whether some operand has a dtype or a rank. In an envelope, every one must.
_OF_EVERY_OPERAND = {"dtypes": "all_dtypes", "rank": "all_ranks"}


@dataclass(frozen=True)
class Bound(Clause):
    """Bounds the size or the stride of a dimension, by a number or by another dimension."""

    relation: Relation = "equal"

    @property
    def is_stride(self) -> bool:
        return self.key.startswith("strides")

    def __str__(self) -> str:
        subject = f"the stride along {self.name}" if self.is_stride else self.name
        term = f"{self.value:,}" if isinstance(self.value, int) else self.value
        return f"{subject} is {_RELATIONS[self.relation]}{term}"

    def implies(self, other: Clause) -> bool:
        if not (isinstance(other, Bound) and self.key == other.key):
            return False
        if self.relation not in (other.relation, "equal"):
            return False
        term, bound = self.value, other.value
        if isinstance(term, str) or isinstance(bound, str) or term == bound:
            return bool(term == bound)
        if other.relation == "multiple_of":
            return bool(bound > 0 and term % bound == 0)
        return other.relation == ("max" if term < bound else "min")


class Layouts(Clause):
    def __str__(self) -> str:
        return f"every operand is stored as {' or '.join(self.written)}"


class Alignment(Clause):
    def __str__(self) -> str:
        return f"every address and outer stride is a multiple of {self.value} bytes"

    def implies(self, other: Clause) -> bool:
        return self.key == other.key and self.value % other.value == 0


class ForwardOnly(Clause):
    def __str__(self) -> str:
        return "no operand needs a gradient"


class Differentiated(Clause):
    def __str__(self) -> str:
        return "a gradient is needed"


class AnyOrder(Clause):
    def __str__(self) -> str:
        return "deterministic algorithms are not required"


TRAINING = Condition(Differentiated("training", True))


class Within(Clause):
    """An aten call converts to one that meets a vendored kernel's route. `value` is the kernel."""

    def __str__(self) -> str:
        return f"the call is inside the envelope of {self.value.label}"

    @property
    def asks_stream(self) -> bool:
        return True  # as a kernel's workspaces do

    @property
    def reads_numbers(self) -> bool:
        return True


@dataclass(frozen=True)
class Limit:
    """A clause that a call must meet, if it meets `when`."""

    clause: Clause
    at: tuple[str, ...]
    """Its keys in the manifest, below the envelope."""
    when: Condition = ALWAYS

    def implies(self, other: "Limit") -> bool:
        if isinstance(self.clause, ForwardOnly) and other.when == TRAINING:
            return True
        return self.when.covers(other.when) and self.clause.implies(other.clause)

    def __str__(self) -> str:
        return f"if {self.when}, {self.clause}" if self.when else str(self.clause)


def limits(declared: Limits) -> list[Limit]:
    found = list(_limits(declared))
    if isinstance(declared, Envelope):
        for name, case in declared.cases.items():
            when = Condition.of(case.when)
            found += [replace(x, at=("cases", name, *x.at), when=when) for x in _limits(case)]
        if not declared.backward:
            found.append(Limit(ForwardOnly("backward", False), ("backward",)))
        else:
            own = list(_limits(declared.training))
            if not declared.training.deterministic:
                own.append(Limit(AnyOrder("deterministic", False), ("deterministic",)))
            found += [replace(x, at=("training", *x.at), when=TRAINING) for x in own]
    return found


def of_kernel(kernel: Declaration[Kernel]) -> list[Limit]:
    """A kernel's limits, with those of the operation that it implements."""
    both = limits(Limits.model_validate(kernel.interface.contract)) + limits(kernel.spec.envelope)
    return list({str(limit): limit for limit in both}.values())


def of_route(kernel: Declaration[Kernel]) -> list[Limit]:
    """The limits on an aten call. Where autograd is above the route, it differentiates the op."""
    assert kernel.spec.route is not None
    own = of_kernel(kernel)
    if not kernel.interface.routes_gradients:
        own = [x for x in own if not (isinstance(x.clause, ForwardOnly) or x.when == TRAINING)]
    return own + limits(kernel.spec.route.within)


def unenforced(wanted: Sequence[Limit], enforced: Sequence[Limit]) -> list[Limit]:
    """The `wanted` limits that a call may break while it meets the `enforced` ones.

    A limit counts as enforced only if a single other implies it, so this errs towards listing it.
    """
    return [limit for limit in wanted if not any(other.implies(limit) for other in enforced)]


def _limits(declared: Limits) -> Iterator[Limit]:
    for name, field in Conditions.model_fields.items():
        keys = [(_OF_EVERY_OPERAND.get(name, name), getattr(declared, name))]
        for clause in conditions.clauses(keys):
            yield Limit(clause, ("args", clause.name) if name == "args" else (str(field.alias),))
    yield from _bounds("dims", declared.dims)
    yield from _bounds("strides", declared.strides)
    if orders := declared.layouts:
        yield Limit(Layouts("layouts", frozenset(orders), orders), ("layouts",))
    if declared.alignment:
        yield Limit(Alignment("alignment", declared.alignment), ("alignment",))


def _bounds(of: str, table: dict[str, Bounds]) -> Iterator[Limit]:
    for dim, bounds in table.items():
        relations: tuple[Relation, ...] = ("min", "max", "multiple_of")
        if bounds.min is not None and bounds.min == bounds.max:
            yield Limit(Bound(f"{of}.{dim}", bounds.min), (of, dim))
            relations = ("multiple_of",)
        for relation in relations:
            if (term := getattr(bounds, relation)) is not None:
                at = (of, dim, relation.replace("_", "-"))
                yield Limit(Bound(f"{of}.{dim}", term, relation=relation), at)
