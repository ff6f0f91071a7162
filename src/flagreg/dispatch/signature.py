"""A call's signature: everything about it except its tensors' values.

Envelopes, fallback, diagnose and tune all remember what they know of a call by this. The compiled
route's own, in `route/signature.h`, adds offsets, aliasing and global flags.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.symbolic.program import Number, bits

Key = tuple[Any, ...]
"""Each tensor in it is a tuple, and each float is bytes. No other part is either."""

_PLAIN = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_WITH_NUMBERS = ("Tensor", "Scalar", "SymInt", "int", "float")

SMALL_STORAGE = 2**31 if torch.version.hip else None
"""AMD's backend uses 32-bit offsets for a pointer into a storage that is smaller than this."""


def _parts(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            address = value.data_ptr()
            alignment, lazy = address % 16 if address else None, (value.is_neg(), value.is_conj())
            yield value.shape, value.stride(), value.dtype, value.get_device(), alignment, lazy
            if SMALL_STORAGE:
                yield value.untyped_storage().nbytes() < SMALL_STORAGE
        elif kind is int or kind is bool:
            yield from (kind, value)
        elif kind is float:
            yield bits(value)
        elif kind in _PLAIN:
            yield value
        elif kind is list or kind is tuple or kind is torch.Size:
            yield from (list, len(value), *_parts(value))
        elif isinstance(value, Tensor):
            yield from (Tensor, *_parts([value.as_subclass(Tensor)]))
        else:
            yield kind if isinstance(value, torch.Generator) else repr(value)


def of(args: Args, kwargs: Kwargs) -> Key:
    return *kwargs, *_parts((*args, *kwargs.values()))


def for_compiler(args: Args, kwargs: Kwargs) -> Key:
    """The signature without floats' values, on which Triton does not specialise."""
    return tuple([float if type(part) is bytes else part for part in of(args, kwargs)])


def coarse(key: Key) -> Key:
    """Merges sizes within a factor of two, and all floats, so that a growing cache has few."""

    def merged(part: Any) -> Any:
        if type(part) is tuple:
            shape, strides, dtype, device, *_ = part
            return *map(merged, (*shape, *strides)), dtype, device
        if type(part) is int:
            return part < 0, part.bit_length()
        return float if type(part) is bytes else part

    return tuple(map(merged, key))


@cache
def with_numbers(op: Op) -> tuple[str, ...]:
    """The arguments that may hold `numbers`. To C++, a dtype is an integer too."""
    return tuple(argument.name for argument in op.arguments if argument.type in _WITH_NUMBERS)


def numbers(op: Op, args: Args, kwargs: Kwargs) -> list[Number]:
    """A call's sizes, strides, offsets and integers, and then its floats, in the schema's order."""
    ints: list[Any] = []
    floats: list[Number] = []

    def collect(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                ints.extend((*value.shape, *value.stride(), value.storage_offset()))
            elif isinstance(value, list | tuple):
                collect(value)
            elif type(value) in (int, float):
                (ints if type(value) is int else floats).append(value)

    values = op.with_defaults(op.bind(args, kwargs))
    collect(values[name] for name in with_numbers(op))
    return ints + floats
