"""The clauses that hold for a call, as the router's own conditions judge them."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from flagreg.manifest.conditions import When
from flagreg.ops.applicability import obstacle
from flagreg.runtime import dispatcher, predicates
from flagreg.verify.calls import Call
from flagreg.verify.vocabulary import COSTS, as_when, key_of

_PLUMBING = ("device", "layout", "pin_memory", "memory_format", "generator")


@cache
def _matcher(key: str, clause: str) -> predicates.Matcher | None:
    op, when = dispatcher.op(key), as_when((clause,))
    if when is None or obstacle(when, op.signature):
        return None
    return predicates.matcher([(clause, when)], op, None)


def any_of(conditions: Sequence[When | None], key: str, host: Any) -> predicates.Matcher:
    """Matches the calls that these exclusions would take. None stands for every call."""
    if None in conditions:
        return lambda args, kwargs: "excluded"
    named = [("excluded", when) for when in conditions if when]
    return predicates.matcher(named, dispatcher.op(key), host)


def _about_arguments(call: Call) -> Iterator[str]:
    for argument in call.op.signature:
        name, value = argument.name, call.value(argument.name)
        if name in _PLUMBING:
            continue
        if value is None:
            yield f'absent = ["{name}"]'
        elif isinstance(value, bool | str):
            yield f"args.{name} = {json.dumps(value)}"
        elif isinstance(value, int | float) and not argument.is_tensor:
            if value in (-1, 0, 1, 2) or math.isinf(value):
                yield f"args.{name} = {value if math.isinf(value) else int(value)}"
            yield from (
                f"args.{name} = {{ {bound} }}" for bound in ("max = -1", "min = 1", "min = 2")
            )
        elif isinstance(value, list | tuple) and not value:
            yield f"args.{name} = [[]]"


def facts(call: Call) -> frozenset[str]:
    args, kwargs = call.outline().split()
    clauses = [*COSTS, *_about_arguments(call)]
    # `all-dtypes` is for telling data from indices and masks.
    if call.data.keys() == call.inputs.keys() and not {"mask", "condition"} & call.inputs.keys():
        clauses = [clause for clause in clauses if key_of(clause) != "all-dtypes"]
    matchers = (_matcher(call.key, clause) for clause in clauses)
    return frozenset(filter(None, (match(args, kwargs) for match in matchers if match)))
