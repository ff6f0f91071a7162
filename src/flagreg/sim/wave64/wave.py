"""A wave's registers, and the memory that it can reach."""

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flagreg.sim.faults import DeviceFault
from flagreg.sim.wave64.assembly import EXEC, Operand

Array = NDArray[Any]

LANES = np.arange(64)
WORD = 2**32 - 1
POISON = 0x7FFF7FFF
"""What registers and LDS start with: NaN as float32, float16 and bfloat16."""


def lanes_of(mask: int) -> Array:
    return np.unpackbits(np.array([mask], np.uint64).view(np.uint8), bitorder="little").view(bool)


def mask_of(lanes: Array) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def signed(value: int, bits: int = 32) -> int:
    return (value & (1 << bits) - 1) - ((value >> bits - 1 & 1) << bits)


class Memory:
    """Global memory: the given ranges of host addresses, and no others."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        self._regions = [
            (start, np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start)))
            for start, end in spans
            if end > start
        ]

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """Finds the region of some addresses, and the index in it of `size` bytes from each."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        for start, region in self._regions:
            if start <= lowest and highest + size <= start + len(region):
                return region, (addresses - start)[:, None] + np.arange(size)
        raise DeviceFault(f"an access at {lowest:#x} to {highest:#x} is outside the operands")


class Wave:
    def __init__(self, memory: Memory, lds: Array, *, late_copies: bool) -> None:
        self.memory, self.lds, self.late_copies = memory, lds, late_copies
        self.vectors = np.full((512, 64), POISON, np.uint32)
        self.scalars = [POISON] * 128
        self.scc = False
        self.next = 0
        """The index of the next instruction."""
        self.state = "running"
        self.in_flight: deque[tuple[Array, Array] | None] = deque()
        """What vmcnt counts, oldest first. A copy to LDS has its places and its bytes."""
        self.active = lanes_of(0)
        self.set_scalar(EXEC, -1)

    def scalar(self, operand: Operand) -> int:
        """Reads an unsigned value of any width. A constant is extended to 64 bits."""
        if operand.kind == "constant":
            return operand.value & 2**64 - 1
        words = self.scalars[operand.value : operand.value + operand.words]
        return words[0] if len(words) == 1 else sum(w << 32 * n for n, w in enumerate(words))

    def set_scalar(self, operand: Operand, value: int) -> None:
        for n in range(operand.words):
            self.scalars[operand.value + n] = value >> 32 * n & WORD
        if operand.value >= EXEC.value:
            self.active = lanes_of(self.scalar(EXEC))

    def word(self, operand: Operand, index: int = 0) -> Array:
        """One 32-bit word of an operand, for each lane."""
        if operand.kind == "vector":
            value: Array = self.vectors[operand.value + index]
        else:
            value = np.full(64, self.scalar(operand) >> 32 * index & WORD, np.uint32)
        if operand.absolute:
            value = value & np.uint32(2**31 - 1)
        return value ^ np.uint32(2**31) if operand.negated else value

    def double_word(self, operand: Operand) -> Array:
        return self.word(operand).astype(np.uint64) | self.word(operand, 1).astype(np.uint64) << 32

    def by_lane(self, operand: Operand) -> Array:
        """A run of vector registers, with a row for each lane."""
        return np.ascontiguousarray(self.vectors[operand.value : operand.value + operand.words].T)

    def set_vector(self, operand: Operand, value: Array) -> None:
        """Writes the active lanes. `value` has an item or a row for each lane, of any dtype."""
        words = np.ascontiguousarray(value).reshape(64, -1).view(np.uint32).T
        target = self.vectors[operand.value : operand.value + operand.words]
        np.copyto(target, words.reshape(target.shape), where=self.active)
