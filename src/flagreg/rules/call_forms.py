"""The dtypes and forms of call that a provider's kernel must pass before it gets such calls.

A *plain* call has none of the forms. Each is a clause, and a kernel's recorded envelope becomes the
same kind of limits as a vendored kernel declares.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from flagreg.aten.schema import Arguments
from flagreg.manifest.conditions import Range
from flagreg.manifest.lock import Verdicts
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import Clause, Condition, Flag, InRange, dtypes
from flagreg.rules.envelope import Limit

DTYPES = {
    **{name: (name,) for name in ("float32", "bfloat16", "float16", "float64")},
    **{name: (name,) for name in ("int64", "int32", "int16", "int8", "uint8", "bool")},
    "complex": ("complex64", "complex128"),
    "float8": ("float8_e4m3fn", "float8_e5m2"),
}
"""By the word that a lock has for them. No other dtype is sampled, so no envelope has one."""

FORMS: dict[str, Clause] = {
    "strided": Flag("contiguous", False),
    "broadcast": Flag("broadcast", True),
    "scalar": Flag("scalar", True),
    "gaps": Flag("dense", False),
    "narrowed-scalar": Flag("narrowed-scalar", True),
    "mixed-dtypes": Flag("mixed-data", True),
    "misaligned": Flag("aligned", False),
    "expanded": Flag("expanded", True),
    "0-dim": InRange("rank", Range(min=0, max=0)),
    "empty": Flag("empty", True),
    "cpu-scalar": Flag("mixed-devices", True),
    "captured": Flag("capturing", True),
    "2^31-offsets": InRange("span", Range(min=2**31)),
    "2^31-elements": InRange("numel", Range(min=2**31)),
    "tensor-options": Flag("tensor-options", True),
    "odd-index": Flag("odd-index", True),
    "wide-scalar": Flag("wide-scalar", True),
    "bool-scalar": Flag("bool-scalar", True),
    "complex-scalar": Flag("complex-scalar", True),
    "lazy-bits": Flag("lazy-bits", True),
    "unsafe-cast": Flag("unsafe-cast", True),
    "overlapping": Flag("overlapping", True),
    "resized-out": Flag("resized-out", True),
    "refused": Flag("refused", True),
}
"""Those that programs use most come first, and those that need the meta kernel last."""

CLAUSES: dict[str, Clause] = {word: dtypes("data", *each) for word, each in DTYPES.items()} | FORMS
PLAIN = Verdicts(passed=("float32",))
"""What a kernel gets until it has been tested."""


def in_order(words: Collection[str]) -> tuple[str, ...]:
    return tuple(word for word in CLAUSES if word in words)


def of(facts: Collection[Clause]) -> frozenset[str]:
    """The words for a call, from the clauses that hold for it."""
    return frozenset(word for word, clause in CLAUSES.items() if clause in facts)


class Not(Clause):
    """`value` is the clause that must not hold."""

    def __str__(self) -> str:
        inner = self.value
        if isinstance(inner, Flag):
            return str(Flag(inner.key, not inner.value))
        return f"it is not so that {inner}"

    @property
    def asks_stream(self) -> bool:
        return bool(self.value.asks_stream)

    @property
    def reads_numbers(self) -> bool:
        return bool(self.value.reads_numbers)


@dataclass(frozen=True)
class Outside(Clause):
    """A call breaks one of the limits in `value`."""

    def __str__(self) -> str:
        return "the call is outside the kernel's envelope"

    @cached_property
    def asks_stream(self) -> bool:
        return any(limit.clause.asks_stream for limit in self.value)

    @cached_property
    def reads_numbers(self) -> bool:
        return any(limit.clause.reads_numbers for limit in self.value)


@cache
def possible(arguments: Arguments) -> tuple[str, ...]:
    """The forms that a call with these arguments can have."""
    return tuple(word for word, form in FORMS.items() if not obstacle(Condition(form), arguments))


@cache
def outside(passed: tuple[str, ...], forms: tuple[str, ...]) -> Condition:
    """The condition that a call has a dtype, or one of some forms, that is not among `passed`."""

    def limits() -> Iterator[Limit]:
        names = (name for word in passed for name in DTYPES.get(word, ()))
        yield Limit(dtypes("all-data", *names), ("dtypes",))
        for word in forms:
            if word not in passed:
                yield Limit(Not(FORMS[word].key, FORMS[word]), (word,))

    return Condition(Outside("outside", tuple(limits())))
