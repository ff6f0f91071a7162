"""Conditions on a call. Exclusions, envelopes, patches and proposals are all built from these.

A clause is one test, and a condition is several that must all hold. Here they are described and
compared, without torch. `flagreg.dispatch.evaluator` runs them on real calls.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import tomli

from flagreg.manifest.conditions import FLAGS, Range, Value, When, show_value
from flagreg.manifest.dtypes import expand_dtypes


@dataclass(frozen=True)
class Clause:
    """One test. Clauses that mean the same are equal, however they were written."""

    key: str
    """What it tests, as a manifest spells it: `rank`, `mixed-dtypes` or `args.dim`."""
    value: Any
    written: tuple[Any, ...] = field(default=(), compare=False)
    """Where `value` is a set, its members as the manifest lists them."""

    @property
    def name(self) -> str:
        """The argument or the dimension that it is about."""
        return self.key.partition(".")[2]

    @property
    def asks_stream(self) -> bool:
        """Whether it depends on the current stream, which is no part of a call's signature."""
        return False

    @property
    def reads_numbers(self) -> bool:
        """Whether two calls that differ only in the value of a float may differ in meeting it."""
        return False

    def implies(self, other: "Clause") -> bool:
        """Whether every call that meets this clause meets the other."""
        if self.key == other.key and isinstance(self.value, frozenset):
            return bool(self.value <= other.value)
        return self == other

    def toml(self) -> str:
        return f"{self.key} = {_literal(self.value)}"


class Flag(Clause):
    def __str__(self) -> str:
        return FLAGS[self.key].true if self.value else FLAGS[self.key].false

    @property
    def asks_stream(self) -> bool:
        return FLAGS[self.key].asks_stream

    @property
    def reads_numbers(self) -> bool:
        return FLAGS[self.key].reads_numbers


class DTypes(Clause):
    """Tests operands' dtypes.

    The keys `data` and `all-data` are for patches and locks. They look at a dtype argument, and at
    the inputs other than indices and masks.
    """

    def __str__(self) -> str:
        subject = {"dtypes": "an operand", "all-dtypes": "every input", "data": "the data"}
        subject["all-data"] = "all of the data"
        return f"{subject[self.key]} is {' or '.join(self.written)}"

    def toml(self) -> str:
        return f"{self.key} = {_literal(self.written)}"


class InRange(Clause):
    """Bounds a rank or a size. `all-ranks` is what `rank` means in an envelope."""

    def __str__(self) -> str:
        if self.key == "numel":
            return f"the largest input has {self.value} elements"
        if self.key == "size":
            return f"an input has a size of {self.value}"
        if self.key == "span":
            return f"an operand spans {self.value} elements"
        if self.name:
            operand, dim = self.name.split(".")
            return f"{operand}.{'numel()' if dim == 'numel' else f'size({dim})'} is {self.value}"
        return f"{'an input' if self.key == 'rank' else 'every operand'}'s rank is {self.value}"

    def implies(self, other: Clause) -> bool:
        if self.key != other.key:
            return False
        (low, high), (lowest, highest) = self.value.bounds, other.value.bounds
        return bool(lowest <= low and high <= highest)


class OneOf(Clause):
    """An argument has one of these values."""

    def __str__(self) -> str:
        return f"{self.name} is {' or '.join(map(show_value, self.written))}"

    def toml(self) -> str:
        first, *others = self.written
        is_bare = not others and not isinstance(first, tuple)
        return f"{self.key} = {_literal(first if is_bare else self.written)}"

    @property
    def reads_numbers(self) -> bool:
        return True


class Absent(Clause):
    """An optional argument is None. Under the key `given`, the value is false: it is not None."""

    def __str__(self) -> str:
        return f"{self.name} is {'None' if self.value else 'given'}"

    def toml(self) -> str:
        return f"{self.key.partition('.')[0]} = {_literal((self.name,))}"


def dtypes(key: str, *names: str) -> DTypes:
    return DTypes(key, expand_dtypes(names), names)


def one_of(name: str, *choices: Value) -> OneOf:
    return OneOf(f"args.{name}", frozenset(choices), choices)


def clauses(keys: Iterable[tuple[str, Any]]) -> Iterator[Clause]:
    """Turns the fields of a model such as `When` into clauses, and skips those that are not set."""
    for name, value in keys:
        key = name.replace("_", "-")
        if value is None:
            continue
        if key in FLAGS:
            yield Flag(key, value)
        elif key == "args":
            yield from (one_of(argument, *choices) for argument, choices in value.items())
        elif key in ("absent", "given"):
            yield from (Absent(f"{key}.{argument}", key == "absent") for argument in value)
        elif key == "shape":
            for operand, sizes in value.items():
                yield from (InRange(f"shape.{operand}.{d}", size) for d, size in sizes.items())
        else:
            yield InRange(key, value) if isinstance(value, Range) else dtypes(key, *value)


class Condition:
    """Clauses that must all hold. With none it always holds, and is false as a bool."""

    def __init__(self, *clauses: Clause) -> None:
        self.clauses = frozenset(clauses)
        self._by_key = {clause.key: clause for clause in clauses}

    @staticmethod
    def of(keys: Iterable[tuple[str, Any]] | None) -> "Condition":
        return Condition(*clauses(keys or ()))

    @staticmethod
    @cache
    def parse(text: str) -> "Condition":
        """The inverse of `toml`."""
        keys = tomli.loads(f"when = {{ {text} }}")["when"]
        return Condition.of(When.model_validate(keys) if keys else None)

    @cached_property
    def toml(self) -> str:
        """What stands between the braces of a `when`."""
        return ", ".join(clause.toml() for clause in self)

    def get(self, key: str) -> Any:
        """The value of the clause with this key, or None."""
        clause = self._by_key.get(key)
        return clause and clause.value

    def covers(self, narrow: "Condition") -> bool:
        """Whether every call that meets `narrow` meets this condition too."""
        theirs = narrow._by_key
        return all(c.key in theirs and theirs[c.key].implies(c) for c in self)

    def __iter__(self) -> Iterator[Clause]:
        return iter(self._by_key.values())

    def __len__(self) -> int:
        return len(self._by_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Condition) and self.clauses == other.clauses

    def __hash__(self) -> int:
        return hash(self.clauses)

    def __str__(self) -> str:
        return " and ".join(map(str, self))

    def __repr__(self) -> str:
        return f"Condition({self})"


ALWAYS = Condition()


def _literal(value: Any) -> str:
    """A value as TOML."""
    if isinstance(value, Range) and value.min != value.max:
        bounds = (f"{key} = {_literal(bound)}" for key, bound in value if bound is not None)
        return f"{{ {', '.join(bounds)} }}"
    if isinstance(value, Range):
        return _literal(value.min)
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, bool | str):
        return show_value(value)
    return f"{value:_}" if abs(value) >= 2**31 else str(value)
