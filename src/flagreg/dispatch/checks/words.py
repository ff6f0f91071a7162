"""Numbers as the integers that the checking kernels compare.

A float that is not negative orders as its bits do. A negative one's bits are negative, and NaN's
are negative or above infinity's. So one comparison of integers serves every dtype.
"""

import struct

import torch

_FLOATS = {
    torch.float16: ("e", "h", 0),
    torch.bfloat16: ("f", "i", 16),
    torch.float32: ("f", "i", 0),
    torch.float64: ("d", "q", 0),
}
"""The formats of a float and of an integer of its size, and how many low bits the dtype lacks."""

CARRIERS = {
    **{dtype: dtype for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)},
    **dict.fromkeys((torch.float32, torch.float64, torch.int64), torch.int32),
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.int16),
    torch.bool: torch.uint8,
}
"""The dtypes that can be checked, and what a kernel sees each as."""


def encode(number: float, dtype: torch.dtype) -> int:
    if dtype not in _FLOATS:
        return torch.sym_int(max(-(2**63), min(number, 2**63 - 1)))  # type: ignore[no-any-return]
    real, whole, dropped = _FLOATS[dtype]
    return int(struct.unpack(whole, struct.pack(real, number))[0] >> dropped)


def decode(bits: int, dtype: torch.dtype) -> float:
    if dtype not in _FLOATS:
        return bits
    real, whole, dropped = _FLOATS[dtype]
    return float(struct.unpack(real, struct.pack(whole, bits << dropped))[0])


def split(bits: int) -> tuple[int, int]:
    """The low and the high word, both signed."""
    return (bits + 2**31) % 2**32 - 2**31, bits >> 32


def join(low: int, high: int) -> int:
    return high << 32 | low % 2**32
