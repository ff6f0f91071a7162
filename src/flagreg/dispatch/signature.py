"""A call's signature: everything about it except its tensors' values.

Replay, envelopes, fallback, diagnose and tune all remember what they know of a call by this.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.symbolic.program import Number, bits

Key = tuple[Any, ...]
"""Each tensor in it is a tuple, and each float is bytes. No other part is either."""

OPAQUE = object()
"""Marks an argument that its description may not fully identify, such as a tensor subclass."""

_PLAIN = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_WITH_NUMBERS = ("Tensor", "Scalar", "SymInt", "int", "float")

SMALL_STORAGE = 2**31 if torch.version.hip else None
"""AMD's backend uses 32-bit offsets for a pointer into a storage that is smaller than this."""


def extend(
    key: list[Any], values: Iterable[Any], tensors: list[Tensor], seen: dict[int, int]
) -> None:
    """Describes arguments in `key`. Their tensors go to `tensors`, and the addresses to `seen`."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            address = value.data_ptr()
            tensors.append(value)
            key.append(
                (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.get_device(),
                    address % 16 if address else None,
                    value.is_neg() + 2 * value.is_conj(),
                    value.storage_offset(),
                    seen.setdefault(address, len(seen)),
                )
            )
            if SMALL_STORAGE:
                key.append(value.untyped_storage().nbytes() < SMALL_STORAGE)
        elif kind is int or kind is bool:
            key += (kind, value)
        elif kind is float:
            key.append(bits(value))
        elif kind in _PLAIN:
            key.append(value)
        elif kind is list or kind is tuple or kind is torch.Size:
            key += (list, len(value))
            extend(key, value, tensors, seen)
        elif isinstance(value, Tensor):
            key.append(OPAQUE)
            extend(key, [value.as_subclass(Tensor)], tensors, seen)
        else:
            key += (OPAQUE, kind if isinstance(value, torch.Generator) else repr(value))


def of(args: Args, kwargs: Kwargs) -> Key:
    """The signature, without where in its storage each tensor lies or which ones are the same."""
    key: list[Any] = list(kwargs)
    extend(key, (*args, *kwargs.values()), [], {})
    return tuple([part[:-2] if type(part) is tuple else part for part in key])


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


def family(parts: Sequence[Any]) -> Iterator[Any]:
    """What `extend` gave, without its `numbers`, but for which integers are 0 or 1."""
    for before, part in pairwise((None, *parts)):
        if type(part) is tuple:
            shape, strides, dtype, device, alignment, lazy, offset, first = part
            small = tuple([n if n < 2 else 2 for n in (*shape, *strides)])
            of_storage = (
                alignment if alignment is None else (alignment - offset * dtype.itemsize) % 16
            )
            yield small, dtype, device, of_storage, lazy, first
        elif before is int:
            yield part if part in (0, 1) else 2
        else:
            yield float if type(part) is bytes else part


def shared_storages(tensors: list[Tensor]) -> list[int]:
    """For each tensor, the first with the same storage. A kernel that writes may look at that."""
    first: dict[torch.UntypedStorage, int] = {}
    return [first.setdefault(tensor.untyped_storage(), at) for at, tensor in enumerate(tensors)]
