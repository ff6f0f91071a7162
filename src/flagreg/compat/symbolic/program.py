"""A straight-line program on numbers, and its recording. `route/program.h` runs it."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Number = int | float

bits = struct.Struct("d").pack
"""Identifies a float. As a number, 0.0 equals -0.0, and NaN equals nothing."""

ARITHMETIC: dict[str, Callable[[Any, Any], Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "or_")},
    **{f"f{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    "float": lambda a, _: float(a),
    "floor": lambda a, _: math.floor(a),
}
GUARDS: dict[str, Callable[[Any, Any], bool]] = {
    **{f + name: getattr(operator, name) for name in ("eq", "ne", "lt", "le") for f in ("", "f")},
    "same": lambda a, b: bits(a) == bits(b),
}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "le", "le": "lt"}
_IDENTITY = {"add": 0, "sub": 0, "or_": 0, "mul": 1, "floordiv": 1, "fmul": 1, "ftruediv": 1}
_COMMUTATIVE = ("add", "mul", "or_", "fadd", "fmul")


def fits(number: Number) -> bool:
    """Whether arithmetic on a register may have this result."""
    return math.isfinite(number) if isinstance(number, float) else -(2**63) <= number < 2**63


@dataclass(frozen=True, slots=True)
class Register:
    """Stands for a number that a program works out."""

    at: int


class Instruction(NamedTuple):
    name: str
    left: int
    right: int
    result: int
    """It is 0 for a guard, which has none."""


@dataclass(frozen=True, slots=True)
class Program:
    registers: tuple[Number, ...] = ()
    """Their values when it was recorded. A call's numbers replace those at the start."""
    instructions: tuple[Instruction, ...] = ()


class Term:
    """An input, or arithmetic on terms and constants."""

    __slots__ = ("at", "how", "is_pinned", "recorder", "value")

    def __init__(self, recorder: "Recorder", value: Number, how: tuple[Any, ...] = ()) -> None:
        self.recorder, self.value, self.how = recorder, value, how
        self.at: int | None = None
        """Its register. It gets one only once something depends on it."""
        self.is_pinned = False


Operand = Term | Number


def value_of(operand: Operand) -> Any:
    return operand.value if isinstance(operand, Term) else operand


def _key(operand: Operand) -> object:
    return bits(operand) if isinstance(operand, float) else operand


class Recorder:
    """Builds the program for one run, whose inputs have these values."""

    def __init__(self, numbers: Sequence[Number], varying: Sequence[bool]) -> None:
        self._registers = list(numbers)
        self._instructions: dict[Instruction, None] = {}
        self._constants: dict[object, int] = {}
        self._terms: dict[object, Term] = {}
        self.inputs = [Term(self, number) for number in numbers]
        for at, (term, varies) in enumerate(zip(self.inputs, varying, strict=True)):
            term.at = at
            if not (varies and fits(term.value)):
                self.pin(term)
        for term in self.inputs:
            if isinstance(term.value, float) and not term.is_pinned:  # so that floats are ordered
                self._guard("flt", -math.inf, term)
                self._guard("flt", term, math.inf)

    def program(self) -> Program:
        return Program(tuple(self._registers), tuple(self._instructions))

    def pin(self, term: Term) -> Any:
        """Gives a term's value, and makes the program require it."""
        if not term.is_pinned:
            self._guard("same" if isinstance(term.value, float) else "eq", term, term.value)
            term.is_pinned = True
        return term.value

    def apply(self, name: str, left: Operand, right: Operand) -> Operand:
        value = ARITHMETIC[name](value_of(left), value_of(right))
        if not all(map(fits, (value, value_of(left), value_of(right)))):
            for term in (each for each in (left, right) if isinstance(each, Term)):
                self.pin(term)
            return value
        if name in _COMMUTATIVE and not isinstance(left, Term):
            left, right = right, left
        if right == _IDENTITY.get(name):
            return left
        if (name == "mul" and right == 0) or (name == "sub" and left is right):
            return 0
        key = name, _key(left), _key(right)
        return self._terms.setdefault(key, Term(self, value, (name, left, right)))

    def compare(self, name: str, left: Operand, right: Operand) -> bool:
        """Gives `eq`, `ne`, `lt` or `le` of two of one type, and makes the program require that."""
        values = value_of(left), value_of(right)
        holds, is_float = GUARDS[name](*values), isinstance(values[0], float)
        if left is right or not all(map(fits, values)):  # no other value could change the answer
            return holds
        if not holds:
            name, left, right = _OPPOSITE[name], right, left
        term, other = (left, right) if isinstance(left, Term) else (right, left)
        if name == "eq" and isinstance(term, Term) and type(other) is int:
            self.pin(term)
        else:
            self._guard("f" * is_float + name, left, right)
        return holds

    def _guard(self, name: str, left: Operand, right: Operand) -> None:
        self._instructions[Instruction(name, self.register(left), self.register(right), 0)] = None

    def register(self, operand: Operand) -> int:
        """Where the program has a number, once the instructions that it needs are added."""
        if not isinstance(operand, Term):
            if (key := _key(operand)) not in self._constants:
                self._constants[key] = self._new(operand)
            return self._constants[key]
        if operand.at is None:
            name, left, right = operand.how
            sources = self.register(left), self.register(right)
            operand.at = self._new(operand.value)
            self._instructions[Instruction(name, *sources, operand.at)] = None
        return operand.at

    def _new(self, value: Number) -> int:
        self._registers.append(value)
        return len(self._registers) - 1
