"""A call's signature: everything about it except its tensors' values.

Replay, envelopes, fallback, diagnose and tune all remember what they know of a call by this.
"""

import struct
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from flagreg.compat.ops import Args, Kwargs

Key = tuple[Any, ...]
"""Each tensor in it is a tuple, and each float is bytes. No other part is either."""

OPAQUE = object()
"""Marks an argument that its description may not fully identify, such as a tensor subclass."""

_PLAIN = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
# AMD's backend uses 32-bit offsets for a pointer into a storage that is smaller than this.
_SMALL_STORAGE = 2**31 if torch.version.hip else None
_float_bits = struct.Struct("d").pack  # as a number, 0.0 equals -0.0, and NaN equals nothing


def extend(key: list[Any], values: Iterable[Any], tensors: list[Tensor], seen: list[int]) -> None:
    """Describes arguments in `key`. Their tensors go to `tensors`, and the addresses to `seen`."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            address = value.data_ptr()
            tensors.append(value)
            seen.append(address)
            key.append(
                (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.get_device(),
                    address % 16 if address else None,
                    value.is_neg() + 2 * value.is_conj(),
                    value.storage_offset(),
                    seen.index(address),
                )
            )
            if _SMALL_STORAGE:
                key.append(value.untyped_storage().nbytes() < _SMALL_STORAGE)
        elif kind is int or kind is bool:
            key += (kind, value)
        elif kind is float:
            key.append(_float_bits(value))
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
    extend(key, (*args, *kwargs.values()), [], [])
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


def specialisation(value: Any) -> Any:
    """For a number, all that Triton can specialise on. Anything else is returned as it is."""
    kind = type(value)
    if kind is float:
        return "float"
    if kind is int and value != 1 and -(2**63) <= value < 2**63:
        if -(2**31) <= value < 2**31:
            return "int32" if value % 16 else "int32, a multiple of 16"
        return "int64" if value % 16 else "int64, a multiple of 16"
    return value


def shared_storages(tensors: list[Tensor]) -> list[int]:
    """For each tensor, the first with the same storage. A kernel that writes may look at that."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [storages.index(storage) for storage in storages]
