"""Chooses the calls to check, so that their number grows with the logarithm of a run's length."""

from flagreg.cache import Cache
from flagreg.dispatch import signature

_REMEMBERED = 2**15
_SAME, _SIMILAR = 2, 32
"""How many calls of one signature, and of one class, are checked before the gaps double."""


class _Backoff:
    def __init__(self, free: int) -> None:
        self._free = free
        self._counts = Cache[int, int](_REMEMBERED)

    def is_due(self, kind: int) -> bool:
        self._counts[kind] = count = self._counts.get(kind, 0) + 1
        return count <= self._free or count.bit_count() == 1


class Sampler:
    def __init__(self) -> None:
        self._same, self._similar = _Backoff(_SAME), _Backoff(_SIMILAR)

    def is_due(self, key: signature.Key) -> bool:
        return self._same.is_due(hash(key)) and self._similar.is_due(hash(signature.coarse(key)))
