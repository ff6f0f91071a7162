"""Chooses a few recorded calls that together cover an op's kinds of argument."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.compat import ops
from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, opinfo, shapes, steps

GROUPS = [torch.float64, torch.int64, torch.bool]
"""Calls are recorded in these dtypes, and cast to the narrower ones of the same kind."""

Bases = dict[torch.dtype, list[Call]]
"""For each group, the ordinary call comes first, and then the others by how much they add."""

_MOST = 48
_SIMILAR_FAMILIES = 3


def collect(key: str, seed: int, others: Sequence[Call] = ()) -> Bases:
    """Takes calls from OpInfo's entries for the op, or else `others`, or else a similar op's."""

    # PyTorch trusts its `lengths`, so a varied call corrupts the worker's memory.
    if family(key) == "_segment_reduce_backward":
        return {}

    def sources() -> Iterator[Bases]:
        yield opinfo.recorded(family(key), GROUPS, seed)
        yield {torch.float64: [_in_float64(call) for call in others]}
        yield {torch.float64: _without_an_entry(family(key))}
        yield from (opinfo.recorded(name, GROUPS, seed) for name in _similar_families(key))

    return next(filter(None, (_chosen(recorded, key) for recorded in sources())), {})


def _without_an_entry(name: str) -> list[Call]:
    """Calls that OpInfo makes only inside a kernel or on complex numbers, and so go unrecorded."""
    blank = torch.zeros(3, 20, dtype=torch.float64)
    spectrum = torch.polar(*torch.linspace(1, 9, 120, dtype=torch.float32).view(2, 3, 20))
    inverse = {"self": spectrum, "dim": [1], "normalization": 2, "last_dim_size": 38}
    calls = {
        "_fft_c2r": [
            Call("_fft_c2r.default", inverse | other)
            for other in ({}, {"last_dim_size": 39}, {"dim": [0, 1], "normalization": 1})
        ],
        "random": [Call("random_.from", {"self": blank, "from": -3, "to": 11})],
        "randperm": [Call("randperm.generator", {"n": n, "generator": None}) for n in (60, 1, 0)],
    }
    return calls.get(name, [])


def error_inputs(key: str) -> list[Call]:
    """Distinct calls to the op that OpInfo says PyTorch refuses."""
    found = {}
    for call in opinfo.refused(family(key)):
        with suppress(forms.Inapplicable):
            call = call if call.key == key else forms.adapt(call, ops.op(key))
            found[str(call)] = call
    # What one overload refuses, another may carry out.
    return [call for call in found.values() if not shapes.has_enormous_result(call)]


def _in_float64(call: Call) -> Call:
    dense = call.mapped(lambda tensor: tensor.contiguous())
    return dense.cast(lambda dtype: torch.float64 if dtype.is_floating_point else dtype)


def _similar_families(key: str) -> list[str]:
    """Families that take the same arguments, for an op that no entry calls."""

    def required(op: ops.Op) -> list[tuple[str, str]]:
        return [(a.name, a.type) for a in op.arguments if op.is_required(a) and not a.is_out]

    wanted = required(ops.op(key))
    alike = {family(op.key) for op in ops.everything() if required(op) == wanted}
    ranked = sorted(
        alike - {family(key)},
        key=lambda name: (-opinfo.likeness(name, family(key)), len(name), name),
    )
    return ranked[:_SIMILAR_FAMILIES]


def _chosen(groups: Bases, key: str) -> Bases:
    bases = {}
    for group, recorded in groups.items():
        distinct: dict[frozenset[Any], Call] = {}
        for call in sorted(recorded, key=lambda call: call.key != key):
            with suppress(forms.Inapplicable):
                call = forms.adapt(call, ops.op(key))
                identity = _features(call) | {tuple(t.shape for t in call.inputs.values())}
                if identity not in distinct and _is_valid(call):
                    distinct[identity] = call
        if calls := list(distinct.values()):
            bases[group] = _by_coverage(_ordinary(calls), calls)
    return bases


def _is_valid(call: Call) -> bool:
    try:
        forms.with_outputs(call).run_on_copies()
    except Exception:
        return False
    return True


def _ordinary(calls: list[Call]) -> Call:
    """The call that is most like a model's, and that leaves the most room for variations."""

    def merit(call: Call) -> tuple[Any, ...]:
        tensors = list(call.inputs.values())
        sizes = shapes.sizes(call)
        main = next(iter(call.data.values()), None)
        return (
            all(tensor.numel() for tensor in tensors) and 0 not in sizes,
            len({tensor.dtype for tensor in call.data.values()}) < 2,
            not forms.is_pointwise(call.key) or len({tensor.shape for tensor in tensors}) < 2,
            main is None or main.numel() > 1,
            (call.value("eps") or 0) >= 0,
            call.value("training") is not False,  # a frozen norm computes no statistics
            all(tensor.ndim for tensor in tensors),
            main.ndim if main is not None and re.search(r"\dd", call.key) else 0,  # batched
            call.value("ignore_index") is None or call.value("weight") is None,  # as in most losses
            len(call.inputs) if len(call.inputs) < 8 else 0,
            1 not in sizes and bool(sizes),
            min(len(set(sizes) - {1}), 2),
            -sum(not isinstance(value, Tensor) for value in call.arguments.values()),
            main is None or len(set(main.shape)) == main.ndim,
            min(len(set(sizes) - {1}), 3),
            -abs(math.log2(max(math.prod(sizes), 1) / 64)),
        )

    best = max(calls, key=merit)
    with suppress(forms.Inapplicable):
        if _is_valid(matrix := shapes.as_matrices(best)):
            return matrix
    return shapes.unequal(best, _is_valid) if steps.checks_arguments(best) else best


def _by_coverage(ordinary: Call, calls: list[Call]) -> list[Call]:
    features = {call: _features(call) for call in calls if call is not ordinary}
    chosen, seen = [ordinary], set(_features(ordinary))
    while features and len(chosen) < _MOST:
        chosen.append(max(features, key=lambda call: len(features[call] - seen)))
        seen |= features.pop(chosen[-1])
    return chosen


def novel(calls: list[Call]) -> Iterator[int]:
    """The indices of the calls that show something which none before them does."""
    seen: set[Any] = set()
    for index, call in enumerate(calls):
        if not seen >= (features := _features(call)) or not index:
            seen |= features
            yield index


def _features(call: Call) -> frozenset[Any]:
    found = {(name, _kind(value)) for name, value in call.arguments.items()}
    found |= {(a.name, None) for a in call.op.arguments if call.value(a.name) is None}
    found |= {(place, "empty") for place, tensor in call.inputs.items() if not tensor.numel()}
    first = next(iter(call.inputs.values()), None)
    if first is not None:
        found.add(("broadcasts", any(t.shape != first.shape for t in call.inputs.values())))
        if type(dim := call.value("dim")) is int and first.ndim:
            found.add(("dim is", (dim % first.ndim == 0, (dim + 1) % first.ndim == 0)))
    return frozenset(found)


def _kind(value: Any) -> Any:
    """Reduces a value to the features that a kernel is likely to branch on."""
    if isinstance(value, Tensor):
        return min(value.ndim, 5), value.dtype
    if isinstance(value, list | tuple):
        return min(len(value), 4), frozenset(map(_kind, value))
    if type(value) is int:
        return "int", max(-1, min(value, 2))
    if type(value) is float:
        return "float", str(value) if value in (0, 1) or not math.isfinite(value) else value > 0
    return str(value)
