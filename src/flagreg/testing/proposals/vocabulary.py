"""The clauses that a proposed condition is built from, and what each costs.

A *fact* about a call is a clause that holds for it. A clause's cost says how much evidence it takes
to be believed: a kind of variation is a likely cause, and a particular rank is not.
"""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from flagreg.manifest.conditions import Range
from flagreg.manifest.dtypes import FLOAT8
from flagreg.rules.conditions import Absent, Clause, Condition, Flag, InRange, dtypes, one_of

INCIDENTAL = 3.0


def in_range(key: str, least: int | None = None, most: int | None = None) -> InRange:
    return InRange(key, Range(min=least, max=most))


REFUSED = Flag("refused", True)
EDGE_CASES = (
    *(Flag(key, True) for key in ("empty", "expanded", "mixed-devices")),
    *(Flag(key, True) for key in ("complex-scalar", "bool-scalar", "wide-scalar", "scalar")),
    in_range("rank", 0, 0),
    Flag("contiguous", False),
    Flag("aligned", False),
    Flag("mixed-dtypes", True),
    *(Flag(key, True) for key in ("lazy-bits", "capturing", "overlapping", "unsafe-cast")),
    Flag("tensor-options", True),
    in_range("numel", 2**31),
    in_range("span", 2**31),
    REFUSED,
)
"""The kinds of call that can be diverted at little loss."""
_DTYPES = {
    ("integer", "bool"): 0.9,
    ("float64",): 1.0,
    ("float16", "bfloat16"): 1.0,
    ("integer",): 1.0,
    ("bool",): 1.0,
    ("floating",): 1.0,
    ("complex",): 0.8,
    FLOAT8: 0.9,
    ("int8", "int16", "uint8"): 1.1,
    ("int64",): 1.2,
    ("uint8",): 1.2,
    ("float16",): 1.5,
}

COSTS: dict[Clause, float] = {
    **dict.fromkeys((*EDGE_CASES, Flag("broadcasting", True), Flag("mixed-shapes", True)), 1.0),
    **{dtypes("dtypes", *names): cost for names, cost in _DTYPES.items()},
    **{one_of("dtype", *names): cost + 0.1 for names, cost in _DTYPES.items()},
    **{dtypes("all-dtypes", *names): cost + 0.2 for names, cost in _DTYPES.items()},
    **{in_range("rank", n): INCIDENTAL for n in (3, 4, 5)},
    **{in_range("rank", n, n): INCIDENTAL for n in (1, 2, 3, 4)},
    **{in_range("numel", 2**n + 1): INCIDENTAL for n in range(10, 20)},
    in_range("numel", most=1): INCIDENTAL,
    **{Flag(key, False): 1.5 for key in ("dense", "aligned-strides")},
    Flag("inexact-scalar", True): 1.1,
    REFUSED: 1.5,
}
"""The clauses that do not depend on an op's arguments. Of two that fit, the earlier is chosen."""


def cost(clause: Clause) -> float:
    return COSTS.get(clause, 1.0 if isinstance(clause, Absent) else INCIDENTAL)


def _condition(value: Any) -> Condition:
    return Condition.parse(value) if isinstance(value, str) else value


def _clause(value: Any) -> Clause:
    return next(iter(Condition.parse(value))) if isinstance(value, str) else value


# In journals and options, each is stored as its TOML.
Fact = Annotated[Clause, PlainValidator(_clause), PlainSerializer(lambda clause: clause.toml())]
_Stored = Annotated[Condition, PlainValidator(_condition), PlainSerializer(lambda c: c.toml)]
Candidates = dict[str, list[_Stored]]
"""By op, conditions that are on trial. They divert calls as exclusions would."""
