"""Starts a kernel's workgroups as the hardware would, and runs their waves between barriers."""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flagreg.sim.faults import DeviceFault
from flagreg.sim.wave64 import assembly, isa, scalar, transfers, vector
from flagreg.sim.wave64.assembly import Operand, Program
from flagreg.sim.wave64.wave import LANES, POISON, Array, Memory, Wave

_INSTRUCTION_SETS = (scalar, transfers, vector)  # importing them fills the table
_MAX_STEPS = 10**7
"""For one wave between two barriers."""


class Schedule(NamedTuple):
    """An order in which hardware may run the waves. A race shows under some orders."""

    late_copies: bool
    """A copy to LDS lands only when it is waited for, rather than at once."""
    last_wave_first: bool


SCHEDULES = tuple(itertools.starmap(Schedule, itertools.product((True, False), repeat=2)))

_Code = list[Callable[[Wave], None]]


@lru_cache(maxsize=64)
def _load(text: str) -> tuple[Program, _Code]:
    program = assembly.parse(text)
    return program, list(map(isa.decode, program.instructions))


def launch(
    text: str,
    grid: tuple[int, int, int],
    arguments: Sequence[int | float],
    *,
    waves: int,
    lds_bytes: int,
    spans: Sequence[tuple[int, int]],
    schedules: Sequence[Schedule] = SCHEDULES,
) -> None:
    """Runs a kernel that may touch `spans` of host memory. Workgroups take `schedules` in turn."""
    program, code = _load(text)
    segment = _argument_segment(program, arguments, grid)
    address = segment.ctypes.data
    memory = Memory([*spans, (address, address + len(segment))])
    groups = itertools.product(*map(range, grid))
    with np.errstate(all="ignore"):
        for group, schedule in zip(groups, itertools.cycle(schedules)):
            lds = np.full(math.ceil(lds_bytes / 4), POISON, np.uint32).view(np.uint8)
            running = [Wave(memory, lds, late_copies=schedule.late_copies) for _ in range(waves)]
            for number, wave in enumerate(running):
                _start(wave, program, number, group, address)
            if schedule.last_wave_first:
                running.reverse()
            while running:
                running = [wave for wave in running if _run(wave, program, code) == "barrier"]


def _argument_segment(
    program: Program, arguments: Sequence[int | float], grid: tuple[int, int, int]
) -> Array:
    # Scalar loads are merged into wide ones, which may read past the end.
    segment = bytearray(program.directives["kernarg_size"] + 64)
    hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    given = iter(arguments)  # Triton's scratch pointers come after these, and are null
    for offset, size, kind in program.slots:
        value = hidden.get(kind, 0) if kind.startswith("hidden") else next(given, 0)
        if isinstance(value, float):
            struct.pack_into({2: "<e", 4: "<f", 8: "<d"}[size], segment, offset, value)
        else:
            segment[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
    return np.frombuffer(segment, np.uint8)


def _start(wave: Wave, program: Program, number: int, group: Sequence[int], segment: int) -> None:
    """Sets up a wave. Its program first loads the arguments that newer firmware would preload."""
    settings = program.directives
    wave.vectors[0] = LANES + 64 * number
    pointers_before = settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"]
    wave.set_scalar(Operand("scalar", 2 * pointers_before, 2), segment)
    ids = itertools.compress(group, [settings[f"system_sgpr_workgroup_id_{a}"] for a in "xyz"])
    for register, value in enumerate(ids, settings["user_sgpr_count"]):
        wave.scalars[register] = value


def _run(wave: Wave, program: Program, code: _Code) -> str:
    """Runs to a barrier or to the end, and says which."""
    wave.state = "running"
    for _ in range(_MAX_STEPS):
        index = wave.next
        wave.next += 1
        try:
            code[index](wave)
        except DeviceFault as fault:
            raise DeviceFault(f"`{program.instructions[index].text}`: {fault}") from None
        if wave.state != "running":
            return wave.state
    raise DeviceFault(f"a wave ran {_MAX_STEPS:,} instructions without reaching a barrier")
