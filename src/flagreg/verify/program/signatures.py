"""Tells which of a program's calls are the same, and which are alike."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from flagreg.runtime.dispatcher import Args, Kwargs
from flagreg.verify.calls import misalignment


def _exactly(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, misalignment(value)
    if isinstance(value, list | tuple):
        return tuple(map(_exactly, value))
    return None if isinstance(value, torch.Generator) else repr(value)


def _roughly(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return _roughly(value.shape), value.is_contiguous(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_roughly, value))
    if type(value) is int:
        return value < 0, value.bit_length()
    return float if isinstance(value, float) else _exactly(value)


def exact(key: str, args: Args, kwargs: Kwargs) -> int:
    """Equal for calls that differ only in their tensors' values."""
    return hash((key, _exactly(args), *kwargs, _exactly(tuple(kwargs.values()))))


def rough(key: str, args: Args, kwargs: Kwargs) -> int:
    """Sizes within a factor of two are alike, as are all floats, so a growing cache has few."""
    return hash((key, _roughly(args), *kwargs, _roughly(tuple(kwargs.values()))))
