"""The clauses that a proposed `when` is built from, as TOML.

A *fact* about a call is one of these that holds for it. A clause's cost says how much evidence it
takes to be believed: a kind of variation is a likely cause, and a particular rank is not.
"""

from typing import Any

import tomli

from flagreg.manifest.conditions import When

PAST_2_31 = "numel = { min = 2_147_483_648 }"
INCIDENTAL = 3.0

UNUSUAL = (
    "empty = true",
    "expanded = true",
    "mixed-devices = true",
    "scalar = true",
    "rank = 0",
    "contiguous = false",
    "aligned = false",
    "mixed-dtypes = true",
    PAST_2_31,
)
"""The kinds of call that can leave FlagGems at little loss."""
_DTYPES = {
    '["integer", "bool"]': 0.9,
    '["float64"]': 1.0,
    '["float16", "bfloat16"]': 1.0,
    '["integer"]': 1.0,
    '["bool"]': 1.0,
    '["floating"]': 1.0,
    '["int64"]': 1.2,
    '["float16"]': 1.5,
}
_DTYPE_KEYS = {"dtypes": 0.0, "args.dtype": 0.1, "all-dtypes": 0.2}

COSTS: dict[str, float] = {
    **dict.fromkeys((*UNUSUAL, "broadcasting = true", "mixed-shapes = true"), 1.0),
    **{f"{k} = {v}": a + b for k, a in _DTYPE_KEYS.items() for v, b in _DTYPES.items()},
    **dict.fromkeys((f"rank = {{ min = {n} }}" for n in (3, 4, 5)), INCIDENTAL),
    **dict.fromkeys((f"rank = {n}" for n in (1, 2, 3, 4)), INCIDENTAL),
    **dict.fromkeys((f"numel = {{ min = {2**n + 1} }}" for n in range(10, 20)), INCIDENTAL),
    "numel = { max = 1 }": INCIDENTAL,
}
"""The clauses that do not depend on an op's arguments. Of two that fit, the earlier is chosen."""


def cost(clause: str) -> float:
    return COSTS.get(clause, 1.0 if clause.startswith("absent") else INCIDENTAL)


def key_of(clause: str) -> str:
    return clause.partition(" ")[0]


def as_table(clauses: tuple[str, ...]) -> dict[str, Any]:
    return tomli.loads("\n".join(clauses))


def as_when(clauses: tuple[str, ...]) -> When | None:
    return When.model_validate(as_table(clauses)) if clauses else None
