"""Chooses the calls to check, so that their number grows with the logarithm of a run's length."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from flagreg.runtime.dispatcher import Args, Kwargs
from flagreg.verify.calls import misalignment

_REMEMBERED = 2**15
_SAME, _SIMILAR = 2, 32
"""How many calls of one signature, and of one class, are checked before the gaps double."""


def _exactly(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, misalignment(value)
    if isinstance(value, list | tuple):
        return tuple(map(_exactly, value))
    return None if isinstance(value, torch.Generator) else repr(value)


def _roughly(value: Any) -> Hashable:
    """Sizes within a factor of two are alike, as are all floats, so a growing cache is bounded."""
    if isinstance(value, Tensor):
        return _roughly(value.shape), value.is_contiguous(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_roughly, value))
    if type(value) is int:
        return value < 0, value.bit_length()
    return float if isinstance(value, float) else _exactly(value)


def signature(key: str, args: Args, kwargs: Kwargs) -> int:
    """Equal for calls that differ only in their tensors' values."""
    return hash((key, _exactly(args), *kwargs, _exactly(tuple(kwargs.values()))))


class _Backoff:
    def __init__(self, free: int) -> None:
        self._free = free
        self._counts: Counter[int] = Counter()

    def is_due(self, kind: int) -> bool:
        if len(self._counts) >= _REMEMBERED:
            self._counts.clear()
        self._counts[kind] = count = self._counts[kind] + 1
        return count <= self._free or count.bit_count() == 1


class Sampler:
    def __init__(self) -> None:
        self._same, self._similar = _Backoff(_SAME), _Backoff(_SIMILAR)

    def is_due(self, signature: int, key: str, args: Args, kwargs: Kwargs) -> bool:
        return self._same.is_due(signature) and self._similar.is_due(
            hash((key, _roughly(args), _roughly(tuple(kwargs.values()))))
        )
