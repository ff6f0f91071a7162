"""Loads and stores of global memory and of LDS, and copies from the first to the second."""

import numpy as np

from flagreg.sim.faults import DeviceFault
from flagreg.sim.wave64.assembly import M0, Instruction, unknown
from flagreg.sim.wave64.isa import implements
from flagreg.sim.wave64.wave import LANES, WORD, Array, Wave

_CACHE_POLICY = ("sc0", "sc1", "nt")


@implements("s_waitcnt", "vmcnt", "lgkmcnt")
def _wait(wave: Wave, op: Instruction) -> None:
    while len(wave.in_flight) > op.modifiers.get("vmcnt", len(wave.in_flight)):
        if copy := wave.in_flight.popleft():
            wave.lds[copy[0]] = copy[1]


@implements(r"s_load_dword(?:x\d+)?", "offset")
def _load_scalar(wave: Wave, op: Instruction) -> None:
    target, base, offset = op.operands
    address = wave.scalar(base) + wave.scalar(offset) + op.modifiers.get("offset", 0)
    region, index = wave.memory.locate(np.array([address]), 4 * target.words)
    wave.set_scalar(target, int.from_bytes(region[index].tobytes(), "little"))


def _read(wave: Wave, addresses: Array, lanes: Array, size: int) -> Array:
    """The bytes for each lane, which are zero outside `lanes`."""
    data = np.zeros((64, size), np.uint8)
    if lanes.any():
        region, index = wave.memory.locate(addresses[lanes], size)
        data[lanes] = region[index]
    return data


def _write(wave: Wave, addresses: Array, lanes: Array, data: Array) -> None:
    if lanes.any():
        region, index = wave.memory.locate(addresses[lanes], data.shape[1])
        region[index] = data[lanes]


def _in_lds(wave: Wave, addresses: Array, size: int) -> Array:
    index: Array = np.where(wave.active, addresses, 0).astype(np.int64)[:, None] + np.arange(size)
    if index.max() >= len(wave.lds):
        raise DeviceFault(f"an access at {index.max()} is past the {len(wave.lds)} bytes of LDS")
    return index


@implements("buffer_(load|store)_dword(?:x([24]))?", "offen", "offset", "lds", *_CACHE_POLICY)
def _buffer(wave: Wave, op: Instruction, direction: str, words: str | None) -> None:
    """Finds a buffer instruction's addresses and lanes.

    A lane whose offset is past the buffer's length reads zeros, and writes nothing.
    """
    if "offen" not in op.modifiers:
        raise unknown(op.text)
    size, immediate = 4 * int(words or 1), op.modifiers.get("offset", 0)
    lane_offset, resource, wave_offset = op.operands[-3:]
    descriptor = wave.scalar(resource)
    offsets = wave.word(lane_offset).astype(np.int64) + immediate
    lanes = wave.active & (offsets + size <= descriptor >> 64 & WORD)
    addresses = (descriptor & 2**48 - 1) + (wave.scalar(wave_offset) & WORD) + offsets
    copy = None
    if direction == "store":
        _write(wave, addresses, lanes, wave.by_lane(op.operands[0]).view(np.uint8))
    elif "lds" not in op.modifiers:
        wave.set_vector(op.operands[0], _read(wave, addresses, lanes, size))
    else:
        places = _in_lds(wave, (wave.scalar(M0) & 2**18 - 1) + immediate + LANES * size, size)
        copy = places[wave.active], _read(wave, addresses, lanes, size)[wave.active]
        if not wave.late_copies:
            wave.lds[copy[0]], copy = copy[1], None
    wave.in_flight.append(copy)


@implements("global_(load|store)_dword(?:x([24]))?", "offset", *_CACHE_POLICY)
def _global(wave: Wave, op: Instruction, direction: str, words: str | None) -> None:
    first, second, base = op.operands
    data, address = (first, second) if direction == "load" else (second, first)
    offsets = wave.word(address) if base.words else wave.double_word(address)
    addresses = offsets.astype(np.int64) + wave.scalar(base) + op.modifiers.get("offset", 0)
    if direction == "load":
        wave.set_vector(data, _read(wave, addresses, wave.active, 4 * int(words or 1)))
    else:
        _write(wave, addresses, wave.active, wave.by_lane(data).view(np.uint8))
    wave.in_flight.append(None)


@implements("ds_read_b(32|64|128)|ds_read_b64_(tr)_b16", "offset")
def _read_lds(wave: Wave, op: Instruction, bits: str | None, transposed: str | None) -> None:
    target, address = op.operands
    addresses = wave.word(address) + op.modifiers.get("offset", 0)
    data = wave.lds[_in_lds(wave, addresses, int(bits or 64) // 8)]
    if transposed:  # each 16 lanes read 4 rows of 16 halves, and each lane gets one column
        data = data.view(np.uint16).reshape(4, 4, 16).transpose(0, 2, 1)
    wave.set_vector(target, data)


@implements("ds_write_b(32|64|128)", "offset")
def _write_lds(wave: Wave, op: Instruction, bits: str) -> None:
    address, source = op.operands
    places = _in_lds(wave, wave.word(address) + op.modifiers.get("offset", 0), int(bits) // 8)
    wave.lds[places[wave.active]] = wave.by_lane(source).view(np.uint8)[wave.active]


@implements("ds_bpermute_b32", "offset")
def _gather_lanes(wave: Wave, op: Instruction) -> None:
    target, address, source = op.operands
    lanes = (wave.word(address) + op.modifiers.get("offset", 0)) // 4 % 64
    wave.set_vector(target, np.where(wave.active, wave.word(source), np.uint32(0))[lanes])
