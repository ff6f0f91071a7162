"""Tests a call against an envelope's limits."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.envelope import Alignment, Bound, ForwardOnly, Holds, Layouts, Limit, Rank, Rule
from flagreg.ops.interfaces import Interface
from flagreg.runtime import dispatcher, predicates
from flagreg.runtime.dispatcher import Args
from flagreg.runtime.stack import Stack

_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "min": operator.ge,
    "max": operator.le,
    "equal": operator.eq,
    "multiple_of": lambda value, of: not (value % of if of else value),
}
_REMEMBERED = 1024


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    axes: dict[str, str]
    """In the tensor's order, each axis's letter and the name of its dimension."""


class _Call(NamedTuple):
    args: Args
    operands: list[_Operand]
    shaped: list[_Operand]
    """Those that have the right rank."""
    sizes: dict[str, int]


_Test = Callable[[_Call], str | None]
"""Describes what breaks a rule, or returns None."""


class Admission:
    def __init__(self, interface: Interface, limits: Sequence[Limit], stack: Stack) -> None:
        self._interface, self._stack = interface, stack
        self._host = getattr(torch, stack.device.name)
        self._tests = [(limit, self._test(limit.rule), self._applies(limit)) for limit in limits]
        rules = [limit.rule for limit in limits]
        self._modulus = max([16, *(r.nbytes for r in rules if isinstance(r, Alignment))])
        whens = [x.when for x in limits] + [r.when for r in rules if isinstance(r, Holds)]
        self._asks_capturing = any(when and when.capturing is not None for when in whens)
        self._verdicts: dict[tuple[Any, ...], tuple[str, ...]] = {}

    def objections(self, args: Args) -> tuple[str, ...]:
        """Every limit that a call breaks. The arguments are in the order of the interface."""
        if torch.compiler.is_compiling():
            return tuple(self._examine(args))
        # The key holds all that any limit reads.
        key: list[Any] = [self._asks_capturing and self._host.is_current_stream_capturing()]
        tensors = []
        for value in args:
            if isinstance(value, Tensor):
                tensors.append(value)
                address = value.data_ptr() % self._modulus
                key += (value.shape, value.stride(), value.dtype, value.device, address)
            else:
                key.append(value)
        signature = (*key, dispatcher.needs_gradient(tensors))
        if (verdict := self._verdicts.get(signature)) is None:
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            verdict = self._verdicts[signature] = tuple(self._examine(args))
        return verdict

    def _examine(self, args: Args) -> Iterator[str]:
        call = self._bind(args)
        yield from self._misplaced(call)
        for name, tensor, axes in call.operands:
            if tensor.ndim != len(axes):
                dims = ", ".join(axes.values())
                yield f"{name} must have the axes {dims}: it is {_shape(tensor)}"
        for dim, size in call.sizes.items():
            found = {name: t.shape[n] for name, t, n in _along(call, dim)}
            if any(other != size for other in found.values()):
                sizes = ", ".join(f"{other} in {name}" for name, other in found.items())
                yield f"the operands must agree on {dim}: it is {sizes}"
        for limit, test, applies in self._tests:
            if applies(args) and (found_instead := test(call)):
                yield f"it requires that {limit}: {found_instead}"

    def _bind(self, args: Args) -> _Call:
        named = dict(zip((a.name for a in self._interface.signature), args, strict=True))
        operands = [
            _Operand(
                name, named[name], {letter: axes[letter] for letter in named.get("layout", axes)}
            )
            for name, axes in self._interface.operands.items()
            if named[name] is not None
        ]
        shaped = [operand for operand in operands if operand.tensor.ndim == len(operand.axes)]
        sizes: dict[str, int] = {}
        for _, tensor, axes in shaped:
            sizes = dict(zip(axes.values(), tensor.shape, strict=True)) | sizes
        return _Call(args, operands, shaped, sizes)

    def _misplaced(self, call: _Call) -> Iterator[str]:
        wanted, device = self._stack.device, call.operands[0].tensor.device
        if device.type != wanted.name or any(o.tensor.device != device for o in call.operands):
            places = _each(call.operands, lambda tensor: f"on {tensor.device}")
            yield f"the operands must be on one {wanted.name} device: {places}"
        elif wanted.arch and (arch := self._stack.architecture(device.index)) != wanted.arch:
            yield f"the GPU must be {wanted.arch}: {device} is {arch}"

    def _applies(self, limit: Limit) -> Callable[[Args], object]:
        if limit.when is None:
            return lambda args: True
        match = predicates.matcher([("yes", limit.when)], self._interface, self._host)
        return lambda args: match(args, {})

    def _test(self, rule: Rule) -> _Test:
        match rule:
            case Holds(when):
                holds = self._applies(Limit(rule, (), when))
                ((clause, _),) = when.clauses().items()
                return lambda call: None if holds(call.args) else self._observed(clause, call)
            case Rank(allowed):
                lowest, highest = allowed.bounds
                return lambda call: _each(
                    [o for o in call.operands if not lowest <= o.tensor.ndim <= highest], _shape
                )
            case Bound():
                return lambda call: _out_of_bounds(rule, call)
            case Layouts(orders):
                return lambda call: _each(
                    [o for o in call.shaped if not any(_is_stored_as(x, o) for x in orders)],
                    _layout,
                )
            case Alignment(nbytes):
                return lambda call: _each(
                    [o for o in call.operands if not _is_aligned(o.tensor, nbytes)],
                    lambda t: f"{_layout(t)}, {_address(t) % nbytes} bytes past a boundary",
                )
            case ForwardOnly():
                return lambda call: _each(
                    [o for o in call.operands if dispatcher.needs_gradient([o.tensor])],
                    lambda tensor: "being differentiated",
                )

    def _observed(self, clause: str, call: _Call) -> str:
        kind, _, name = clause.partition(".")
        if name:
            position = [argument.name for argument in self._interface.signature].index(name)
            value = call.args[position]
            return f"{name} is {'a tensor' if isinstance(value, Tensor) else repr(value)}"
        if kind == "capturing":
            return "one is" if self._host.is_current_stream_capturing() else "none is"
        if kind.endswith("dtypes"):
            return _each(call.operands, lambda tensor: str(tensor.dtype).removeprefix("torch."))
        return _each(call.operands, _layout)


def _each(operands: list[_Operand], describe: Callable[[Tensor], str]) -> str:
    return ", ".join(f"{name} is {describe(tensor)}" for name, tensor, _ in operands)


def _shape(tensor: Tensor) -> str:
    return f"of shape {tuple(tensor.shape)}"


def _layout(tensor: Tensor) -> str:
    return f"{_shape(tensor)} with strides {tensor.stride()}"


def _along(call: _Call, dim: str) -> Iterator[tuple[str, Tensor, int]]:
    for name, tensor, axes in call.shaped:
        if dim in axes.values():
            yield name, tensor, list(axes.values()).index(dim)


def _out_of_bounds(rule: Bound, call: _Call) -> str | None:
    bound = call.sizes.get(rule.term) if isinstance(rule.term, str) else rule.term
    if bound is None or rule.dim not in call.sizes:
        return None  # an operand has the wrong rank, which is reported
    values = {rule.dim: call.sizes[rule.dim]}
    if rule.of == "strides":
        along = _along(call, rule.dim)
        values = {f"{name}'s": t.stride(n) for name, t, n in along if t.shape[n] > 1}
    found = [f"{k} is {v}" for k, v in values.items() if not _RELATIONS[rule.relation](v, bound)]
    if found and isinstance(rule.term, str):
        found.append(f"{rule.term} is {bound}")
    return " and ".join(found)


def _is_stored_as(order: str, operand: _Operand) -> bool:
    """The last axis has a stride of 1, and each other steps over those after it. Gaps are fine."""
    _, tensor, axes = operand
    if sorted(order) != sorted(axes):
        return False
    extent = 1
    for letter in reversed(order) if tensor.numel() else ():
        axis = list(axes).index(letter)
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if size > 1:
            if stride < extent or (letter == order[-1] and stride != 1):
                return False
            extent += (size - 1) * stride
    return True


def _address(tensor: Tensor) -> int:
    if torch.compiler.is_compiling():  # it has none yet, and its storage will be aligned
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def _is_aligned(tensor: Tensor, nbytes: int) -> bool:
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    steps = [stride * tensor.element_size() for size, stride in outer if size > 1]
    return not (tensor.numel() and any(step % nbytes for step in (_address(tensor), *steps)))
