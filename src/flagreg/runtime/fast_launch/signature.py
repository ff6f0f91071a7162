"""All of a call, short of its tensors' values, that a kernel's Python or Triton can depend on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

_PLAIN = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
# AMD's backend uses 32-bit offsets for a pointer into a storage that is smaller than this.
_SMALL_STORAGE = 2**31 if torch.version.hip else None


class Unusual(Exception):
    """A call that is left to the stock path."""


def extend(key: list[Any], values: Iterable[Any], tensors: list[Tensor], seen: list[int]) -> None:
    """Describe arguments in `key`. Their tensors go to `tensors`, and the addresses to `seen`."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            address = value.data_ptr()
            tensors.append(value)
            seen.append(address)
            key += (
                value.shape,
                value.stride(),
                value.dtype,
                value.get_device(),
                value.storage_offset(),
                address % 16 if address else None,
                seen.index(address),
                value.is_neg(),
            )
            if _SMALL_STORAGE:
                key.append(value.untyped_storage().nbytes() < _SMALL_STORAGE)
        elif kind is int or kind is bool:
            key += (kind, value)
        elif kind is float:
            key += (kind, value.hex())  # 0.0 equals -0.0, and NaN equals nothing
        elif kind in _PLAIN:
            key.append(value)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            extend(key, value, tensors, seen)
        else:
            raise Unusual


def blur(value: Any) -> Any:
    """In place of a number, all that Triton can specialise on. Anything else stands as it is."""
    kind = type(value)
    if kind is float:
        return "float"
    if kind is int and value != 1 and -(2**63) <= value < 2**63:
        if -(2**31) <= value < 2**31:
            return "int32" if value % 16 else "int32, a multiple of 16"
        return "int64" if value % 16 else "int64, a multiple of 16"
    return value


def sharing(tensors: list[Tensor]) -> list[int]:
    """For each tensor, the first with the same storage. A kernel that writes may look at that."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [storages.index(storage) for storage in storages]
