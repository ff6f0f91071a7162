"""Integers and floats that record their use. torch takes them for its SymInt and SymFloat.

Unlike torch's own, they need no sympy, their comparisons give plain bools, and `isinstance` and
`type(x) == int` take them for Python's. So code that was written for plain numbers runs unchanged.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch
import torch.fx.experimental.sym_node  # gives SymBool its operators

from flagreg.compat.changes import Changes
from flagreg.compat.symbolic.program import Operand, Register, Term, value_of


class Unsupported(BaseException):
    """Ends a symbolic run. It is no Exception, so that no handler can take another path unseen."""


def _unwrap(number: Any) -> Operand:
    if not is_symbolic(number):
        return int(number) if isinstance(number, bool) else number
    term: Operand = number.node.term
    return term.value if isinstance(term, Term) and term.is_pinned else term


def wrap(term: Operand) -> Any:
    if not isinstance(term, Term) or term.is_pinned:
        return value_of(term)
    number = object.__new__(Float if isinstance(term.value, float) else Int)
    number.node = _Node(term)
    return number


def is_symbolic(value: object) -> bool:
    return isinstance(value, _Recorded)


def sample(number: Any) -> Any:
    """A number's value in this run. Nothing that a trace keeps may depend on it."""
    return value_of(_unwrap(number))


def pinned(value: Any) -> Any:
    """A number's value, which the program then requires. Anything else is returned as it is."""
    if not is_symbolic(value):
        return value
    return term.recorder.pin(term) if isinstance(term := _unwrap(value), Term) else term


def in_register(number: Any) -> Any:
    term = _unwrap(number)
    return Register(term.recorder.register(term)) if isinstance(term, Term) else term


def _as_float(number: Any) -> Any:
    term = _unwrap(number)
    if isinstance(value_of(term), float):
        return number
    if isinstance(term, Term) and -(2**53) <= number <= 2**53:
        return wrap(term.recorder.apply("float", term, term))
    value = pinned(number)
    return float(value) if float(value) == value else value


def _binary(name: str, left: Any, right: Any) -> Any:
    """One of `operator`'s functions. What a program cannot do is done on pinned values."""
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        if isinstance(left, numbers.Number) and isinstance(right, numbers.Number):
            return getattr(operator, name)(pinned(left), pinned(right))
        return NotImplemented
    is_float = name == "truediv" or isinstance(left, float) or isinstance(right, float)
    one, other = map(_unwrap, map(_as_float, (left, right)) if is_float else (left, right))
    term = one if isinstance(one, Term) else other
    if isinstance(term, Term) and type(value_of(one)) is type(value_of(other)):
        if name in ("eq", "ne", "lt", "le"):
            return term.recorder.compare(name, one, other)
        if name in ("add", "sub", "mul", "truediv") or (name in _WHOLE and not is_float):
            return wrap(term.recorder.apply("f" * is_float + name, one, other))
        if type(other) is int and other >= 0:
            if name in ("lshift", "rshift"):
                return left * 2**other if name == "lshift" else left // 2**other
            if name == "and_" and not other & (other + 1):
                return left % (other + 1)
    return getattr(operator, name)(pinned(left), pinned(right))


_WHOLE = ("floordiv", "mod", "or_")


class _PassesForPython(type):
    """Makes a class equal to its `plain` one, in a set of types or as a dict's key."""

    plain: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)


class _Recorded:
    node: "_Node"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(sample(self))

    def __gt__(self, other: Any) -> Any:
        return _binary("lt", other, self)

    def __ge__(self, other: Any) -> Any:
        return _binary("le", other, self)

    def __bool__(self) -> bool:
        return bool(_binary("ne", self, 0))

    def __neg__(self) -> Any:
        return _binary("mul", self, -1)

    def __abs__(self) -> Any:
        return self if self > 0 else _binary("sub", 0, self)

    def __floor__(self) -> Any:
        term = _unwrap(self)
        if isinstance(term, Term) and isinstance(term.value, float):
            return wrap(term.recorder.apply("floor", term, term))
        return self if isinstance(term, Term) else math.floor(term)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return math.floor(self) if isinstance(self, int) or self > 0 else math.ceil(self)

    def __sym_max__(self, other: Any) -> Any:
        return _promoted(max(self, other), self, other)

    def __sym_min__(self, other: Any) -> Any:
        return _promoted(min(self, other), self, other)

    def _plainly(self, function: Callable[..., Any], *others: Any) -> Any:
        return function(pinned(self), *others)

    __sym_int__, __sym_float__ = __trunc__, _as_float
    __int__, __float__ = partialmethod(_plainly, int), partialmethod(_plainly, float)
    __hash__ = partialmethod(_plainly, hash)
    __repr__ = partialmethod(_plainly, repr)
    __format__ = partialmethod(_plainly, format)
    __round__ = partialmethod(_plainly, round)


def _promoted(number: Any, *operands: Any) -> Any:
    return _as_float(number) if any(isinstance(each, float) for each in operands) else number


def _add_operator(name: str, *, is_reflected: bool = True) -> None:
    dunder = name.rstrip("_")
    setattr(_Recorded, f"__{dunder}__", lambda self, other: _binary(name, self, other))
    if is_reflected:
        setattr(_Recorded, f"__r{dunder}__", lambda self, other: _binary(name, other, self))


for _name in ("add", "sub", "mul", "truediv", *_WHOLE, "and_", "xor", "lshift", "rshift", "pow"):
    _add_operator(_name)
for _name in ("eq", "ne", "lt", "le"):
    _add_operator(_name, is_reflected=False)


class Int(_Recorded, torch.SymInt, metaclass=_PassesForPython):
    plain = int

    def bit_length(self) -> int:
        length: int = sample(self).bit_length()
        _ = 2**length // 2 <= abs(self) < 2**length  # for the guards
        return length


class Float(_Recorded, torch.SymFloat, metaclass=_PassesForPython):
    plain = float

    def is_integer(self) -> bool:
        return bool(self == math.floor(self))


numbers.Integral.register(Int)
numbers.Real.register(Float)

_NODE_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), operator.truediv),
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_min": min,
    "sym_max": max,
    "sym_float": _as_float,
    "ceil": math.ceil,
    "floor": math.floor,
    "clone": lambda number: number,
}


class _Node:
    """What torch's C++ calls for arithmetic on a number. A bool is always a constant."""

    shape_env = None

    def __init__(self, term: Operand) -> None:
        self.term = term

    @staticmethod
    def of(number: Any) -> "_Node":
        return number.node if is_symbolic(number) else _Node(number)

    def _apply(self, function: Callable[..., Any], *others: "_Node") -> "_Node":
        return _Node.of(function(*(wrap(node.term) for node in (self, *others))))

    def _has_type(self, kind: type) -> bool:
        return type(value_of(self.term)) is kind

    def _pinned(self, *where: object) -> Any:
        return pinned(wrap(self.term))

    def sym_sum(self, nodes: "tuple[_Node, ...]") -> "_Node":
        return _Node.of(sum(wrap(node.term) for node in nodes))

    def is_constant(self) -> bool:
        return not isinstance(self.term, Term) or self.term.is_pinned

    def maybe_as_int(self) -> Any:
        return value_of(self.term) if self.is_constant() else None

    def expect_size(self, *where: object) -> bool:
        return bool(wrap(self.term) >= 0)

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def str(self) -> Any:
        return repr(self._pinned())

    def __getattr__(self, name: Any) -> NoReturn:
        raise Unsupported(f"torch asks a number for `{name}`")

    wrap_int = wrap_float = wrap_bool = of
    is_int, is_float, is_bool = map(partial(partialmethod, _has_type), (int, float, bool))
    int_ = bool_ = guard_int = guard_float = guard_bool = expect_true = _pinned
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = _pinned
    _graph_repr = str


for _name, _function in _NODE_OPERATORS.items():
    setattr(_Node, _name, partialmethod(_Node._apply, _function))


@contextmanager
def recording() -> Iterator[None]:
    """Gives these classes to the numbers that torch's C++ hands back to Python."""

    def adopt(number: Any, node: Any) -> None:
        number.node = node
        if type(node) is _Node:
            number.__class__ = Int if type(number) is torch.SymInt else Float

    changes = Changes()
    for kind in (torch.SymInt, torch.SymFloat):
        changes.set(kind, "__init__", adopt)
    try:
        yield
    finally:
        changes.undo()
