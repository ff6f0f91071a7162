"""Finds the clauses that hold for a call, with the router's own evaluator."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product

from flagreg.compat import ops
from flagreg.dispatch import evaluator
from flagreg.manifest.conditions import Range
from flagreg.rules import call_forms
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import Absent, Clause, Condition, one_of
from flagreg.testing.calls import Call
from flagreg.testing.proposals.vocabulary import COSTS, REFUSED, in_range

_IGNORED = ("device", "layout", "pin_memory", "memory_format", "generator")
_RANGES = (Range(max=-1), Range(min=1), Range(min=2))
_GRID_LIMITS = (2**8, 2**16)


@cache
def _test(key: str, clause: Clause) -> evaluator.Test | None:
    op, condition = ops.op(key), Condition(clause)
    return None if obstacle(condition, op.arguments) else evaluator.any_of([condition], op, None)


def _holding(call: Call, clauses: Iterable[Clause]) -> Iterator[Clause]:
    args, kwargs = call.outline().bound_for("meta").split()
    for clause in clauses:
        if clause.key == "capturing":
            yield from [clause] * (clause.value == call.captured)
        elif (test := _test(call.key, clause)) and test(args, kwargs):
            yield clause


def meets(call: Call, conditions: Iterable[Condition]) -> bool:
    """Whether a sample meets any of the conditions."""
    conditions = list(conditions)
    holding = set(_holding(call, {clause for condition in conditions for clause in condition}))
    return any(condition.clauses <= holding for condition in conditions)


def _about_arguments(call: Call) -> Iterator[Clause]:
    if call.arguments.get("generator") is not None:
        yield Absent("given.generator", False)
    for argument in call.op.arguments:
        name, value = argument.name, call.value(argument.name)
        if name in _IGNORED:
            continue
        if value is None:
            yield Absent(f"absent.{name}", True)
        elif isinstance(value, bool | str):
            yield one_of(name, value)
        elif isinstance(value, int | float) and not argument.is_tensor:
            if value in (-1, 0, 1, 2) or math.isinf(value):
                yield one_of(name, value if math.isinf(value) else int(value))
            yield from (one_of(name, each) for each in _RANGES)
        elif isinstance(value, list | tuple) and not value:
            yield one_of(name, ())
        elif name in call.inputs:
            for (dim, size), least in product(enumerate(value.shape), _GRID_LIMITS):
                yield from [in_range(f"shape.{name}.{dim}", least)] * (size >= least)


def forms(call: Call) -> frozenset[str]:
    """The dtypes and forms of a call that PyTorch accepts, as an envelope names them."""
    clauses = (clause for clause in call_forms.CLAUSES.values() if clause != REFUSED)
    return call_forms.of(set(_holding(call, clauses)))


def facts(call: Call, *, refused: bool = False) -> frozenset[Clause]:
    """The clauses that hold. The meta kernel is slow, and is asked only about a `refused` call."""
    clauses = [c for c in (*COSTS, *_about_arguments(call)) if refused or c != REFUSED]
    # `all-dtypes` is for telling data from indices and masks.
    if call.data.keys() == call.inputs.keys() and not {"mask", "condition"} & call.inputs.keys():
        clauses = [clause for clause in clauses if clause.key != "all-dtypes"]
    return frozenset(_holding(call, clauses))
