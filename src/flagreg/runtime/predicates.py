"""Evaluates `when` on real calls. These run on every call of a conditional op, so they are lean."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flagreg.manifest.conditions import Range, Value, When, expand_dtypes
from flagreg.runtime.dispatcher import NUMBERS, Args, Kwargs, Op
from flagreg.runtime.operands import finder

Matcher = Callable[[Args, Kwargs], str | None]
"""Names the condition that a call meets, if it meets one."""

# A clause is what it looks at, a test, and the answer that it wants.
_INPUTS, _OPERANDS, _CALL = range(3)
_Clause = tuple[int, Callable[[Any], bool], bool]


def torch_dtypes(names: tuple[str, ...]) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in expand_dtypes(names) if hasattr(torch, name))


def matcher(conditions: Sequence[tuple[str, When]], op: Op, host: Any) -> Matcher:
    """Tests calls to `op` against named conditions. `host` is a module like `torch.cuda`."""
    alternatives = [(name, tuple(_clauses(when, op, host))) for name, when in conditions]
    find_inputs = finder(a for a in op.signature if not a.is_out)
    outs = [a for a in op.signature if a.is_out]
    find_outs = finder(outs)

    def match(args: Args, kwargs: Kwargs) -> str | None:
        inputs = find_inputs(args, kwargs)
        subjects = (inputs, inputs + find_outs(args, kwargs) if outs else inputs, (args, kwargs))
        for name, clauses in alternatives:
            for subject, test, wanted in clauses:
                if test(subjects[subject]) is not wanted:
                    break
            else:
                return name
        return None

    return match


def _contiguous(tensors: list[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors))


def _expanded(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        strides = tensor.stride()
        if 0 in strides and tensor.numel():
            if any(size > 1 and not step for size, step in zip(tensor.shape, strides, strict=True)):
                return True
    return False


def _broadcasting(tensors: list[Tensor]) -> bool:
    for tensor in tensors[1:]:  # noqa: SIM110  (a generator costs more than the test)
        if tensor.shape != tensors[0].shape:
            return True
    return False


_FLAGS: dict[str, tuple[int, Callable[[list[Tensor]], bool]]] = {
    "contiguous": (_OPERANDS, _contiguous),
    "expanded": (_OPERANDS, _expanded),
    "mixed_dtypes": (_OPERANDS, lambda tensors: len({t.dtype for t in tensors}) > 1),
    "mixed_devices": (_OPERANDS, lambda tensors: len({t.device for t in tensors}) > 1),
    "broadcasting": (_INPUTS, _broadcasting),
    "empty": (_INPUTS, lambda tensors: 0 in map(Tensor.numel, tensors)),
}


def _clauses(when: When, op: Op, host: Any) -> Iterator[_Clause]:
    if when.dtypes:
        some = torch_dtypes(when.dtypes)
        yield _OPERANDS, lambda tensors: some.isdisjoint([t.dtype for t in tensors]), False
    if when.all_dtypes:
        every = torch_dtypes(when.all_dtypes)
        yield _INPUTS, lambda ts: bool(ts) and every.issuperset([t.dtype for t in ts]), True
    for name, (subject, test) in _FLAGS.items():
        if (wanted := getattr(when, name)) is not None:
            yield subject, test, wanted
    if when.rank:
        lowest, highest = when.rank.bounds
        yield _INPUTS, lambda tensors: any(lowest <= t.ndim <= highest for t in tensors), True
    if when.numel:
        fewest, most = when.numel.bounds
        yield _INPUTS, lambda ts: bool(ts) and fewest <= max(map(Tensor.numel, ts)) <= most, True
    if when.scalar is not None:
        slots = [op.getter(a) for a in op.signature if a.is_tensor]
        yield _CALL, lambda call: any(type(get(*call)) in NUMBERS for get in slots), when.scalar
    if when.capturing is not None:
        capturing = getattr(host, "is_current_stream_capturing", bool)
        yield _CALL, lambda call: bool(capturing()), when.capturing
    arguments = {argument.name: argument for argument in op.signature}
    for name, choices in when.args.items():
        accepts = _one_of(choices, is_dtype=arguments[name].type == "ScalarType")
        yield _CALL, _on(op.getter(arguments[name]), accepts), True
    for name in when.absent:
        yield _CALL, _on(op.getter(arguments[name]), lambda value: value is None), True


def _on(get: Callable[[Args, Kwargs], Any], test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda call: test(get(*call))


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
