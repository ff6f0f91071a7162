"""Evaluates `when` on real calls.

A conditional op pays for this on every call, and a Python function per clause would cost more than
the clauses do. So an op's conditions become one generated function, as a dataclass's methods do.
Its source comes from the templates here. A manifest's values reach it only as constants.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from flagreg.manifest.conditions import Range, Value, When, expand_dtypes
from flagreg.ops.signature import Argument, Signature
from flagreg.runtime.dispatcher import NUMBERS, Args, Kwargs
from flagreg.runtime.graphs import capture_test
from flagreg.runtime.operands import finder

Matcher = Callable[[Args, Kwargs], str | None]
"""Names the condition that a call meets, if it meets one."""


class Schema(Protocol):
    """An aten overload, or the interface of a vendored kernel."""

    @property
    def key(self) -> str: ...
    @property
    def signature(self) -> Signature: ...
    def getter(self, argument: Argument) -> Callable[[Args, Kwargs], Any]: ...


# Each flag asks whether some tensor `t` of a group passes a test. The last field is the answer that
# makes the flag true.
_FLAGS = {
    "contiguous": ("operands", "not {t}.is_contiguous()", False),
    "expanded": ("operands", "0 in {t}.stride() and is_expanded({t})", True),
    "aligned": ("operands", "{t}.data_ptr() & 15", False),
    "mixed_dtypes": ("operands", "{t}.dtype is not {first}.dtype", True),
    "mixed_devices": ("operands", "{t}.device != {first}.device", True),
    "mixed_shapes": ("operands", "{t}.shape != {first}.shape", True),
    "broadcasting": ("inputs", "{t}.shape != {first}.shape", True),
    "empty": ("inputs", "not {t}.numel()", True),
}

_Some = Callable[[str, str], str]
"""Writes the expression for "some tensor of this group passes this test"."""


def torch_dtypes(names: tuple[str, ...]) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in expand_dtypes(names) if hasattr(torch, name))


def matcher(conditions: Sequence[tuple[str, When]], op: Schema, host: Any) -> Matcher:
    """Tests calls to `op` against named conditions. `host` is a module like `torch.cuda`."""
    operands = [argument for argument in op.signature if argument.is_tensor]
    inputs = [argument for argument in operands if not argument.is_out]
    scope: dict[str, Any] = {
        "Tensor": Tensor,
        "is_expanded": _is_expanded,
        "find_inputs": finder(inputs),
        "find_operands": finder(operands),
    }

    def constant(value: object) -> str:
        scope[name := f"constant_{len(scope)}"] = value
        return name

    def tests(some: _Some) -> Iterator[str]:
        for name, when in conditions:
            clauses = " and ".join(_clauses(when, op, host, some, constant))
            yield f"if {clauses}: return {constant(name)}"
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
    exec(compile(source, f"<conditions on {op.key}>", "exec"), scope)
    match: Matcher = scope["match"]
    return match


def _fetch(argument: Argument) -> str:
    if argument.position is None:
        return f"kwargs.get({argument.name!r})"
    value = f"args[{argument.position}]"
    return (
        f"{value} if len(args) > {argument.position} else None" if argument.is_optional else value
    )


def _clauses(
    when: When, op: Schema, host: Any, some: _Some, constant: Callable[[object], str]
) -> Iterator[str]:
    def holds(expression: str, wanted: bool = True) -> str:
        return f"({expression})" if wanted else f"not ({expression})"

    def on_call(test: Callable[[Args, Kwargs], object], wanted: bool = True) -> str:
        return holds(f"{constant(test)}(args, kwargs)", wanted)

    if when.dtypes:
        yield holds(some("operands", f"{{t}}.dtype in {constant(torch_dtypes(when.dtypes))}"))
    if when.all_dtypes:
        dtypes = constant(torch_dtypes(when.all_dtypes))
        yield holds(some("inputs", "True"))
        yield holds(some("inputs", f"{{t}}.dtype not in {dtypes}"), False)
    for name, (group, test, answer) in _FLAGS.items():
        if (wanted := getattr(when, name)) is not None:
            yield holds(some(group, test), wanted == answer)
    if when.rank:
        lowest, highest = map(constant, when.rank.bounds)
        yield holds(some("inputs", f"{lowest} <= {{t}}.ndim <= {highest}"))
    if when.numel:
        yield holds(some("inputs", f"{{t}}.numel() >= {constant(when.numel.min or 0)}"))
        if when.numel.max is not None:
            yield holds(some("inputs", f"{{t}}.numel() > {constant(when.numel.max)}"), False)
    if when.scalar is not None:
        slots = [op.getter(argument) for argument in op.signature if argument.is_tensor]
        yield on_call(lambda *call: any(type(get(*call)) in NUMBERS for get in slots), when.scalar)
    if when.capturing is not None:
        yield holds(f"{constant(capture_test(host))}()", when.capturing)
    arguments = {argument.name: argument for argument in op.signature}
    for name, choices in when.args.items():
        accepts = _one_of(choices, is_dtype=arguments[name].type == "ScalarType")
        yield f"{constant(accepts)}({on_call(op.getter(arguments[name]))})"
    for name in when.absent:
        yield f"{on_call(op.getter(arguments[name]))} is None"


def _is_expanded(tensor: Tensor) -> bool:
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in layout)


def _one_of(choices: tuple[Value, ...], *, is_dtype: bool) -> Callable[[Any], bool]:
    if is_dtype:
        return torch_dtypes(tuple(c for c in choices if isinstance(c, str))).__contains__
    ranges = [choice.bounds for choice in choices if isinstance(choice, Range)]
    values = {choice for choice in choices if not isinstance(choice, Range)}

    def accepts(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return tuple(value) in values
        if isinstance(value, int | float) and any(low <= value <= high for low, high in ranges):
            return True
        return isinstance(value, int | float | str) and value in values

    return accepts
