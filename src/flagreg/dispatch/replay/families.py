"""Decides when to look for a trace that serves many sizes, and which numbers to leave open in it.

A *family* is all the signatures that differ only in their `signature.numbers`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import ne, or_

from flagreg.cache import Cache
from flagreg.compat.symbolic.program import Number

MOST_TRACES = 32
"""For one family. `route/route.cpp` has the same limit."""

_FIRST_WAIT = 4
_HITS_PER_ATTEMPT = 256
"""So many earn another dry run, once a family has had as many as it keeps traces."""


@dataclass(slots=True)
class Family:
    first: Sequence[Number]
    varying: list[bool]
    """For each number, whether some call has had another value than the first."""
    attempts: int = 0
    misses: int = 0
    wait: int = _FIRST_WAIT
    """How many misses are worth a dry run. It doubles after each that does not pay."""
    hits_before: int | None = None
    """Its hits when the last dry run gave a trace."""
    hits: int = 0

    def is_due(self, numbers: Sequence[Number]) -> bool:
        """Counts a signature that is new, and says whether it is worth a dry run."""
        self.varying = list(map(or_, self.varying, map(ne, self.first, numbers)))
        self.misses += 1
        return (self._has_paid() or self.misses >= self.wait) and any(self.varying)

    def attempted(self) -> None:
        self.wait *= 1 if self._has_paid() else 2
        self.misses, self.hits_before, self.attempts = 0, None, self.attempts + 1

    def succeeded(self) -> None:
        self.hits_before = self.hits

    def _has_paid(self) -> bool:
        """Whether the last dry run's trace has been used, so that the next need not wait."""
        is_used = self.hits_before is not None and self.hits > self.hits_before
        return is_used and self.attempts < MOST_TRACES + self.hits // _HITS_PER_ATTEMPT


class Families:
    """The families that have been seen. A race between threads can only delay a dry run."""

    def __init__(self, capacity: int) -> None:
        self.known = Cache[Hashable, Family](capacity)

    def of(self, key: Hashable, numbers: Sequence[Number]) -> Family:
        if (family := self.known.get(key)) is None or len(family.first) != len(numbers):
            family = self.known[key] = Family(numbers, [False] * len(numbers))
        return family
