"""Evaluates conditions on real calls, and says why a call is outside an envelope.

A conditional op pays for this on every call, and a Python function per clause would cost more than
the clauses do. So an op's conditions become one generated function, as a dataclass's methods do.
Its source comes from the templates here. A manifest's values reach it only as constants.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from types import CodeType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from flagreg.aten.interfaces import Interface
from flagreg.aten.schema import Argument, Arguments
from flagreg.cache import Cache
from flagreg.compat import ops, torch_runtime
from flagreg.compat.numbers import NUMBERS
from flagreg.compat.ops import Args, Kwargs
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch import refusals, roles, scalars, signature
from flagreg.dispatch.bound_call import BoundCall
from flagreg.dispatch.operands import finder, has_aligned_strides, is_dense, is_expanded, span
from flagreg.dispatch.replay import tracing
from flagreg.manifest.conditions import Range
from flagreg.manifest.dtypes import expand_dtypes
from flagreg.rules import envelope
from flagreg.rules.call_forms import Not, Outside
from flagreg.rules.conditions import ALWAYS, Absent, Clause, Condition, DTypes, Flag, InRange, OneOf
from flagreg.rules.envelope import (
    Alignment,
    AnyOrder,
    Bound,
    Differentiated,
    ForwardOnly,
    Layouts,
    Limit,
    Within,
)

T = TypeVar("T")
Test = Callable[[Args, Kwargs], object]


class Schema(Protocol):
    """An aten overload, or the interface of a vendored kernel."""

    @property
    def key(self) -> str: ...
    @property
    def arguments(self) -> Arguments: ...
    def getter(self, argument: Argument) -> Callable[[Args, Kwargs], Any]: ...


# Each flag asks whether some tensor `t` of a group passes a test. The last field is the answer that
# makes the flag true.
_FLAGS = {
    "contiguous": ("operands", "not {t}.is_contiguous()", False),
    "expanded": ("operands", "0 in {t}.stride() and is_expanded({t})", True),
    "aligned": ("operands", "{t}.data_ptr() & 15", False),
    "dense": ("operands", "not ({t}.is_contiguous() or is_dense({t}))", False),
    "aligned-strides": ("operands", "not has_aligned_strides({t})", False),
    "mixed-dtypes": ("operands", "{t}.dtype is not {first}.dtype", True),
    "mixed-devices": ("operands", "{t}.device != {first}.device", True),
    "mixed-shapes": ("operands", "{t}.shape != {first}.shape", True),
    "broadcasting": ("inputs", "{t}.shape != {first}.shape", True),
    "lazy-bits": ("operands", "{t}.is_neg() or {t}.is_conj()", True),
    "empty": ("inputs", "not {t}.numel()", True),
}

_OF_CALLS: dict[str, Callable[[ops.Op], Test]] = {**refusals.TESTS, **roles.TESTS, **scalars.TESTS}

_Some = Callable[[str, str], str]
"""Writes the expression for "some tensor of this group passes this test"."""


def first_match(
    cases: Sequence[tuple[Condition, T]], op: Schema, accelerator: Accelerator | None = None
) -> Callable[[Args, Kwargs], T | None]:
    """Returns a function that gives the value of the first case whose condition a call meets."""
    operands = [argument for argument in op.arguments if argument.is_tensor]
    inputs = [argument for argument in operands if not argument.is_out]
    scope: dict[str, Any] = {
        "Tensor": Tensor,
        "has_aligned_strides": has_aligned_strides,
        "is_dense": is_dense,
        "is_expanded": is_expanded,
        "span": span,
        "find_inputs": finder(inputs),
        "find_operands": finder(operands),
    }

    def constant(value: object) -> str:
        scope[name := f"constant_{len(scope)}"] = value
        return name

    def tests(some: _Some) -> Iterator[str]:
        for condition, value in cases:
            parts = (p for c in condition for p in _source(c, op, accelerator, some, constant))
            yield f"if {' and '.join(parts) or True}: return {constant(value)}"
        yield "return None"

    def unrolled(group: str, test: str) -> str:
        count = len(inputs if group == "inputs" else operands)
        slots = range("{first}" in test, count)
        return " or ".join(f"({test.format(t=f't{n}', first='t0')})" for n in slots) or "False"

    def looped(group: str, test: str) -> str:
        return f"any({test.format(t='t', first=f'{group}[0]')} for t in {group})"

    body = []
    if inputs and not any(argument.is_list for argument in operands):
        # A repeat of the first tensor changes no answer, so it can fill the place of a None or a
        # number.
        body += [f"t0 = {_fetch(operands[0])}", "if isinstance(t0, Tensor):"]
        for n, argument in enumerate(operands[1:], 1):
            body += [f" t{n} = {_fetch(argument)}", f" if not isinstance(t{n}, Tensor): t{n} = t0"]
        body += [f" {line}" for line in tests(unrolled)]
    body += ["inputs = find_inputs(args, kwargs)"]
    body += ["operands = " + ("inputs" if inputs == operands else "find_operands(args, kwargs)")]
    source = "\n ".join(["def match(args, kwargs):", *body, *tests(looped)])
    exec(_compiled(source), scope)
    match: Callable[[Args, Kwargs], T | None] = scope["match"]
    return match


def any_of(conditions: Sequence[Condition], op: Schema, accelerator: Accelerator | None) -> Test:
    """Returns a test of whether a call meets any of the conditions."""
    return first_match([(condition, True) for condition in conditions], op, accelerator)


def causes(condition: Condition, op: ops.Op, args: Args, kwargs: Kwargs) -> list[str]:
    """The keys of a condition's clauses, or for an envelope those of the limits that are broken."""
    limits = condition.get("outside") or ()
    broken = [x.clause.key for x in limits if not _alone(x.clause, op)(args, kwargs)]
    return broken or [clause.key for clause in condition]


@cache
def _alone(clause: Clause, op: ops.Op) -> Test:
    return any_of([Condition(clause)], op, None)


@cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<conditions>", "exec")


def _fetch(argument: Argument) -> str:
    if argument.position is None:
        return f"kwargs.get({argument.name!r})"
    value = f"args[{argument.position}]"
    return (
        f"{value} if len(args) > {argument.position} else None" if argument.is_optional else value
    )


def _source(
    clause: Clause,
    op: Schema,
    accelerator: Accelerator | None,
    some: _Some,
    constant: Callable[[object], str],
) -> Iterator[str]:
    """The expressions that must all be true for a clause to hold."""

    def holds(expression: str, wanted: bool = True) -> str:
        return f"({expression})" if wanted else f"not ({expression})"

    def on_call(test: Test, wanted: bool = True) -> str:
        return holds(f"{constant(test)}(args, kwargs)", wanted)

    match clause:
        case Flag("capturing", wanted):
            yield holds(f"{constant(accelerator.is_capturing if accelerator else bool)}()", wanted)
        case Flag("scalar", wanted):
            slots = [op.getter(argument) for argument in op.arguments if argument.is_tensor]
            yield on_call(lambda *call: any(type(get(*call)) in NUMBERS for get in slots), wanted)
        case Flag("bool-scalar", wanted):
            slots = [op.getter(a) for a in op.arguments if a.is_tensor or a.type == "Scalar"]
            yield on_call(lambda *call: any(type(get(*call)) is bool for get in slots), wanted)
        case Flag("complex-scalar", wanted):
            yield holds(
                "complex in map(type, args) or complex in map(type, kwargs.values())", wanted
            )
        case Flag(key, wanted) if key in _OF_CALLS:
            yield on_call(_OF_CALLS[key](ops.op(op.key)), wanted)
        case Flag(key, wanted):
            group, test, answer = _FLAGS[key]
            yield holds(some(group, test), wanted == answer)
        case DTypes("dtypes", names):
            yield holds(some("operands", f"{{t}}.dtype in {constant(_torch_dtypes(names))}"))
        case DTypes("all-dtypes", names):
            yield holds(some("inputs", "True"))
            yield holds(
                some("inputs", f"{{t}}.dtype not in {constant(_torch_dtypes(names))}"), False
            )
        case DTypes(key, names):
            found = on_call(roles.data_dtypes(op.arguments))
            if key == "data":
                yield holds(f"{found}.isdisjoint({constant(_torch_dtypes(names))})", False)
            else:
                yield f"{found} <= {constant(_torch_dtypes(names))}"
        case Not(_, inner):
            yield holds(" and ".join(_source(inner, op, accelerator, some, constant)), False)
        case Outside(_, limits):
            parts = (_source(limit.clause, op, accelerator, some, constant) for limit in limits)
            yield holds(" and ".join(chain.from_iterable(parts)), False)
        case InRange("numel", allowed):
            yield holds(some("inputs", f"{{t}}.numel() >= {constant(allowed.min or 0)}"))
            if allowed.max is not None:
                yield holds(some("inputs", f"{{t}}.numel() > {constant(allowed.max)}"), False)
        case InRange("span", allowed):
            length = (
                " <= ({t}.numel() if {t}.is_contiguous() else span({t}.shape, {t}.stride())) <= "
            )
            yield holds(some("operands", length.join(map(constant, allowed.bounds))))
        case InRange("size", allowed):
            inside = " <= size <= ".join(map(constant, allowed.bounds))
            yield holds(some("inputs", f"any({inside} for size in {{t}}.shape)"))
        case InRange(_, allowed) if clause.name:
            name, dim = clause.name.split(".")
            argument = next(each for each in op.arguments if each.name == name)
            yield on_call(_has_size(op.getter(argument), dim, allowed))
        case InRange(key, allowed):
            inside = " <= {t}.ndim <= ".join(map(constant, allowed.bounds))
            if key == "rank":
                yield holds(some("inputs", inside))
            else:
                yield holds(some("operands", f"not {inside}"), False)
        case OneOf() | Absent():
            argument = next(each for each in op.arguments if each.name == clause.name)
            value = on_call(op.getter(argument))
            if isinstance(clause, Absent):
                yield holds(f"{value} is None", clause.value)
            else:
                yield f"{constant(_one_of(clause.written, argument))}({value})"
        case Differentiated():
            operands = finder(op.arguments)
            yield on_call(lambda *call: torch_runtime.needs_gradient(operands(*call)))
        case Within(_, kernel) if accelerator:
            check = EnvelopeCheck(kernel.interface, envelope.of_route(kernel), accelerator)
            yield on_call(partial(check.takes_aten_call, op.key))
        case _:
            raise TypeError(f"`{clause}` can only be tested on a vendored kernel's operands")


def _torch_dtypes(names: Iterable[str]) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in names if hasattr(torch, name))


def _has_size(get: Test, which: str, allowed: Range) -> Test:
    (low, high), dim = allowed.bounds, None if which == "numel" else int(which)

    def has_size(args: Args, kwargs: Kwargs) -> bool:
        tensor: object = get(args, kwargs)
        if not isinstance(tensor, Tensor):
            return False
        if dim is None:
            return low <= tensor.numel() <= high
        return -tensor.ndim <= dim < tensor.ndim and low <= tensor.shape[dim] <= high

    return has_size


def _one_of(choices: tuple[Any, ...], argument: Argument) -> Callable[[Any], bool]:
    if argument.type == "ScalarType":
        names = tuple(choice for choice in choices if isinstance(choice, str))
        return _torch_dtypes(expand_dtypes(names)).__contains__
    ranges = [choice.bounds for choice in choices if isinstance(choice, Range)]
    values = {choice for choice in choices if not isinstance(choice, Range)}

    def accepts(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return tuple(value) in values
        if isinstance(value, int | float) and any(low <= value <= high for low, high in ranges):
            return True
        # Hashing a symbolic number would pin it.
        return isinstance(value, int | float | str) and any(value == each for each in values)

    return accepts


class EnvelopeCheck:
    """Tests calls to a vendored kernel against limits, and remembers each signature's verdict."""

    def __init__(
        self,
        interface: Interface,
        limits: Sequence[Limit],
        accelerator: Accelerator,
        *,
        training: bool = False,
    ) -> None:
        """With `training`, every call is taken to need a gradient."""
        self._interface, self._accelerator = interface, accelerator
        whens = (ALWAYS if training and x.when == envelope.TRAINING else x.when for x in limits)
        self._tests = [
            (x, self._test(when), self._violation(x.clause))
            for x, when in zip(limits, whens, strict=True)
        ]
        clauses = [clause for limit in limits for clause in (limit.clause, *limit.when)]
        self._modulus = max([16, *(c.value for c in clauses if isinstance(c, Alignment))])
        asks = any(clause.asks_stream for clause in clauses)
        self._is_capturing = accelerator.is_capturing if asks else bool
        self._verdicts = Cache[signature.Key, tuple[str, ...]]()

    def objections(self, args: Args) -> tuple[str, ...]:
        """Describes every limit that a call breaks. The arguments are the interface's."""
        if torch.compiler.is_compiling() or tracing.is_dry():
            return tuple(self._objections(args))
        tensors = [each for each in args if isinstance(each, Tensor)]
        parts: list[Any] = [*signature.of(args, {})]
        parts += [(tensor.device, tensor.data_ptr() % self._modulus) for tensor in tensors]
        parts += self._is_capturing(), torch.are_deterministic_algorithms_enabled()
        key = (*parts, torch_runtime.needs_gradient(tensors))
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts[key] = tuple(self._objections(args))
        return verdict

    def takes_aten_call(self, key: str, args: Args, kwargs: Kwargs) -> bool:
        converted = self._interface.converters[key](*args, **kwargs)
        return converted is not None and not self.objections(converted[0])

    def _objections(self, args: Args) -> Iterator[str]:
        call = BoundCall(self._interface, args, self._accelerator)
        yield from call.malformations()
        for limit, applies, violation in self._tests:
            if applies(args, {}) and (found := violation(call)):
                yield f"it requires that {limit}: {found}"

    def _test(self, condition: Condition) -> Test:
        return any_of([condition], self._interface, self._accelerator)

    def _violation(self, clause: Clause) -> Callable[[BoundCall], str | None]:
        if isinstance(clause, Bound | Layouts | Alignment | ForwardOnly | AnyOrder):
            return lambda call: call.describe(clause)
        holds = self._test(Condition(clause))
        return lambda call: None if holds(call.args, {}) else call.describe(clause)
