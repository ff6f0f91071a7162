"""Picks the calls that stand for a program's others, so that a long run has few."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch import signature

_MOST_SIMILAR = 4
"""After this many signatures of one class, the last stands for the rest."""


class Representative(NamedTuple):
    id: int
    is_new: bool
    """Whether it is this very call."""


class Representatives:
    def __init__(self) -> None:
        self._ids: dict[int, int] = {}
        self._similar: Counter[int] = Counter()

    def find(self, op: Op, args: Args, kwargs: Kwargs) -> Representative:
        """The call that stands for this one."""
        conjugates = (each.is_conj() for each in args if isinstance(each, Tensor))
        key = (op.key, *conjugates, *signature.of(args, kwargs))
        if (known := self._ids.get(exact := hash(key))) is not None:
            return Representative(known, False)
        similar = hash(signature.coarse(key))
        if is_new := self._similar[similar] < _MOST_SIMILAR:
            self._similar[similar] += 1
            self._ids[exact] = self._ids[similar] = exact
        return Representative(self._ids[similar], is_new)
