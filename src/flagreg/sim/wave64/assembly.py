"""Reads the assembly text of one kernel."""

import re
import struct
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flagreg.errors import NotSimulated


class Operand(NamedTuple):
    kind: Literal["scalar", "vector", "constant", "label"]
    value: int
    """A register's number, a constant's bits, or the index of a label's instruction."""
    words: int = 1
    negated: bool = False
    absolute: bool = False


VCC, M0, EXEC = Operand("scalar", 106, 2), Operand("scalar", 124), Operand("scalar", 126, 2)
_NAMED = {"m0": M0, "vcc": VCC, "exec": EXEC, "off": Operand("constant", 0, 0)}
for _name, _pair in (("vcc", VCC), ("exec", EXEC)):
    _NAMED |= {
        f"{_name}_{half}": Operand("scalar", _pair.value + n) for n, half in enumerate(("lo", "hi"))
    }
_FIRST_ACCUMULATOR = 256
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"(\w+)(?::(.+)|\((\d+)\))")


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[Operand, ...]
    modifiers: dict[str, Any]
    text: str


class Slot(NamedTuple):
    """An argument's place in the kernel's argument segment."""

    offset: int
    size: int
    kind: str


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    directives: dict[str, int]
    """The `.amdhsa_` settings, which say how a wave's registers start."""
    slots: tuple[Slot, ...]


def parse(assembly: str) -> Program:
    code, _, rest = assembly.partition(".amdhsa_kernel")
    lines: list[str] = []
    labels = {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
    slots = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", rest)
    return Program(
        tuple(_instruction(line, labels) for line in lines),
        {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", rest)},
        tuple(Slot(int(offset), int(size), kind) for offset, size, kind in slots),
    )


def unknown(text: str) -> NotSimulated:
    return NotSimulated(f"the gfx950 emulator does not know `{text}`")


def _instruction(text: str, labels: dict[str, int]) -> Instruction:
    name, *words = text.replace(", ", " ").split()
    operands = []
    modifiers: dict[str, Any] = {}
    for word in words:
        if word in labels:
            operands.append(Operand("label", labels[word]))
        elif operand := _operand(word):
            operands.append(operand)
        elif match := _MODIFIER.fullmatch(word):
            value = match[2] or match[3]
            try:
                numbers = [int(item, 0) for item in value.strip("[]").split(",")]
            except ValueError:
                raise unknown(text) from None
            modifiers[match[1]] = numbers if value.startswith("[") else numbers[0]
        else:
            modifiers[word] = True
    return Instruction(re.sub(r"_e(32|64)$", "", name), tuple(operands), modifiers, text)


def _operand(word: str) -> Operand | None:
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", word):
        return Operand("constant", int(word, 0))
    if re.fullmatch(r"-?\d+\.\d+", word):
        return Operand("constant", int.from_bytes(struct.pack("<f", float(word)), "little"))
    negated, absolute = word.startswith("-"), word.endswith("|")
    word = word.strip("-|")
    if word in _NAMED:
        return _NAMED[word]._replace(negated=negated, absolute=absolute)
    if not (match := _REGISTER.fullmatch(word)):
        return None
    first = int(match[2] or match[3])
    words = int(match[4] or first) - first + 1
    if match[1] == "s":
        return Operand("scalar", first, words, negated, absolute)
    first += _FIRST_ACCUMULATOR * (match[1] == "a")
    return Operand("vector", first, words, negated, absolute)
