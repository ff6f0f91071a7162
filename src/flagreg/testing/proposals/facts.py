"""Finds the clauses that hold for a call, with the router's own evaluator."""

import math
from collections.abc import Iterator
from functools import cache

from flagreg.compat import ops
from flagreg.dispatch import evaluator
from flagreg.manifest.conditions import Range
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import Absent, Clause, Condition, one_of
from flagreg.testing.calls import Call
from flagreg.testing.proposals.vocabulary import COSTS

_IGNORED = ("device", "layout", "pin_memory", "memory_format", "generator")
_RANGES = (Range(max=-1), Range(min=1), Range(min=2))


@cache
def _test(key: str, clause: Clause) -> evaluator.Test | None:
    op, condition = ops.op(key), Condition(clause)
    return None if obstacle(condition, op.arguments) else evaluator.any_of([condition], op, None)


def _about_arguments(call: Call) -> Iterator[Clause]:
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


def facts(call: Call) -> frozenset[Clause]:
    args, kwargs = call.outline().split()
    clauses = [*COSTS, *_about_arguments(call)]
    # `all-dtypes` is for telling data from indices and masks.
    if call.data.keys() == call.inputs.keys() and not {"mask", "condition"} & call.inputs.keys():
        clauses = [clause for clause in clauses if clause.key != "all-dtypes"]
    return frozenset(c for c in clauses if (test := _test(call.key, c)) and test(args, kwargs))
