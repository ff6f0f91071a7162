"""Scalar arithmetic and control flow."""

import operator
from collections.abc import Callable
from typing import Any

from flagreg.sim.wave64.assembly import EXEC, VCC, Instruction
from flagreg.sim.wave64.isa import implements
from flagreg.sim.wave64.wave import WORD, Wave, signed

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_BITWISE: dict[str, Callable[..., int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "not": operator.invert,
}


def _sources(wave: Wave, op: Instruction, kind: str, bits: int = 32, first: int = 1) -> list[int]:
    values = [wave.scalar(operand) & (1 << bits) - 1 for operand in op.operands[first:]]
    return [signed(value, bits) for value in values] if kind == "i" else values


def _set_and_test(wave: Wave, op: Instruction, value: int) -> None:
    wave.set_scalar(op.operands[0], value)
    wave.scc = wave.scalar(op.operands[0]) != 0


@implements("s_(?:nop|setprio)")
def _hint(wave: Wave, op: Instruction) -> None:
    """Ignores an instruction that affects only timing."""


@implements("s_(barrier|endpgm)")
def _stop(wave: Wave, op: Instruction, reason: str) -> None:
    wave.state = reason


@implements("s_branch|s_cbranch_(scc|vcc|exec)([01]|n?z)")
def _branch(wave: Wave, op: Instruction, register: str | None, wanted: str | None) -> None:
    value = wave.scc if register == "scc" else wave.scalar(VCC if register == "vcc" else EXEC)
    if register is None or bool(value) == (wanted in ("1", "nz")):
        wave.next = op.operands[0].value


@implements("s_mov_b(?:32|64)")
def _move(wave: Wave, op: Instruction) -> None:
    wave.set_scalar(op.operands[0], wave.scalar(op.operands[1]))


@implements("s_cselect_b(?:32|64)")
def _select(wave: Wave, op: Instruction) -> None:
    wave.set_scalar(op.operands[0], wave.scalar(op.operands[1 if wave.scc else 2]))


@implements("s_(mov|add|mul)k_i32")
def _with_immediate(wave: Wave, op: Instruction, name: str) -> None:
    old, immediate = _sources(wave, op, "i", first=0)
    immediate = signed(immediate, 16)
    value = {"mov": immediate, "add": old + immediate, "mul": old * immediate}[name]
    wave.set_scalar(op.operands[0], value)
    if name == "add":
        wave.scc = value != signed(value)


@implements("s_(add|sub)([cb]?)_([iu])32")
def _add(wave: Wave, op: Instruction, name: str, carried: str, kind: str) -> None:
    a, b = _sources(wave, op, kind)
    b += bool(carried) and wave.scc
    value = a + b if name == "add" else a - b
    wave.set_scalar(op.operands[0], value)
    wave.scc = value != (signed(value) if kind == "i" else value & WORD)


@implements("s_lshl([1-4])_add_u32")
def _shift_and_add(wave: Wave, op: Instruction, shift: str) -> None:
    a, b = _sources(wave, op, "u")
    value = (a << int(shift)) + b
    wave.set_scalar(op.operands[0], value)
    wave.scc = value > WORD


@implements("s_mul(_hi)?_([iu])32")
def _multiply(wave: Wave, op: Instruction, high: str | None, kind: str) -> None:
    a, b = _sources(wave, op, kind)
    wave.set_scalar(op.operands[0], a * b >> (32 if high else 0))


@implements("s_(min|max)_([iu])32")
def _extreme(wave: Wave, op: Instruction, name: str, kind: str) -> None:
    a, b = _sources(wave, op, kind)
    wave.scc = a < b if name == "min" else a > b
    wave.set_scalar(op.operands[0], a if wave.scc else b)


@implements("s_abs_i32")
def _magnitude(wave: Wave, op: Instruction) -> None:
    _set_and_test(wave, op, abs(*_sources(wave, op, "i")))


@implements(f"s_({'|'.join(_BITWISE)})_b(32|64)")
def _bitwise(wave: Wave, op: Instruction, name: str, bits: str) -> None:
    _set_and_test(wave, op, _BITWISE[name](*_sources(wave, op, "u", int(bits))))


@implements("s_(and|or|xor|andn2)_saveexec_b64")
def _save_exec(wave: Wave, op: Instruction, name: str) -> None:
    before = wave.scalar(EXEC)
    wave.set_scalar(EXEC, _BITWISE[name](wave.scalar(op.operands[1]), before))
    wave.set_scalar(op.operands[0], before)
    wave.scc = wave.scalar(EXEC) != 0


@implements("s_[la]sh([lr])_([bi])(32|64)")
def _shift(wave: Wave, op: Instruction, direction: str, kind: str, bits: str) -> None:
    value, shift = _sources(wave, op, kind, int(bits))
    shift %= int(bits)
    _set_and_test(wave, op, value << shift if direction == "l" else value >> shift)


@implements("s_bfe_([iu])32")
def _extract(wave: Wave, op: Instruction, kind: str) -> None:
    value, place = _sources(wave, op, kind)
    width = place >> 16 & 127
    field = value >> (place & 31) & (1 << width) - 1
    _set_and_test(wave, op, signed(field, width) if kind == "i" and width else field)


@implements(f"s_cmp(k?)_({'|'.join(COMPARISONS)})_([iu])(32|64)")
def _compare(wave: Wave, op: Instruction, short: str, name: str, kind: str, bits: str) -> None:
    a, b = _sources(wave, op, kind, int(bits), first=0)
    wave.scc = COMPARISONS[name](a, signed(b, 16) if short and kind == "i" else b)
