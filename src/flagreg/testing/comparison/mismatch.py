"""A difference between a kernel and the reference. Journals hold these, so it needs no torch."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "form",
    "strides",
    "alias",
    "corrupted",
    "overrun",
    "accepted",
    "values",
    "draws",
    "distribution",
    "repeats",
    "seed",
]


@dataclass(frozen=True)
class Mismatch:
    kind: Kind
    subject: str
    """The result or the operand that it is about, such as `result[0]` or `self`."""
    text: str
    error: float | None = None
    """For values, the norm of the difference over the reference's norm, if that is finite."""

    def __str__(self) -> str:
        return self.text
