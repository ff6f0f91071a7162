"""The comparison of a kernel's outcome with the reference's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from flagreg.verify.calls import Call, dtype_name
from flagreg.verify.judge import distributions, equivalence
from flagreg.verify.judge.exact import sensitivity
from flagreg.verify.judge.outcome import Outcome
from flagreg.verify.samples.forms import is_pointwise, is_random

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5}
_SLACK = 4
"""How many times the reference's own error, or the call's sensitivity, a kernel may be off by."""


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that is always allowed: for the narrow floats, two roundings."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return _TOLERANCES.get(dtype.to_real(), 2 * torch.finfo(dtype).eps)


def compare(call: Call, ours: Outcome, native: Outcome, exact: dict[str, Any]) -> str | None:
    """The first way in which a kernel's outcome is wrong, or None."""
    return next(_differences(call, ours, native, exact), None)


def _differences(
    call: Call, ours: Outcome, native: Outcome, exact: dict[str, Any]
) -> Iterator[str]:
    actual, expected, exact = (
        equivalence.defined(call, values) for values in (ours.values, native.values, exact)
    )
    if actual.keys() != expected.keys():
        yield f"it returns {len(actual)} values, not {len(expected)}"
    for name, value in expected.items():
        yield from _form(name, actual[name], value)
        if name in native.devices and ours.devices[name] != native.devices[name]:
            yield f"{name} is on {ours.devices[name]}, not {native.devices[name]}"
    yield from (how for place, how in ours.spoilt.items() if place not in native.spoilt)
    for name in expected.keys() & native.aliases.keys():
        if (shared := ours.aliases[name]) != native.aliases[name]:
            verb = "shares" if shared else "does not share"
            yield f"{name} {verb} memory with `{shared or native.aliases[name]}`"

    try:
        actual = equivalence.canonical(call, actual)
    except (IndexError, RuntimeError):
        yield "an index in the result is out of range"
    expected, exact = (equivalence.canonical(call, values) for values in (expected, exact))
    for name, value in expected.items():
        if value is None:
            continue
        mine, theirs = (torch.as_tensor(each) for each in (actual[name], value))
        truth = theirs if exact.get(name) is None else torch.as_tensor(exact[name])
        truth = truth if truth.shape == theirs.shape else theirs
        if not is_random(call):
            yield from _values(call, name, mine, theirs, truth)
        elif how := distributions.impossible(call, mine) or distributions.difference(
            mine, theirs, truth
        ):
            yield how


def _form(name: str, actual: Any, expected: Any) -> Iterator[str]:
    if expected is None:
        return
    if isinstance(actual, Tensor) != isinstance(expected, Tensor) or actual is None:
        yield f"{name} is {type(actual).__name__}, not {type(expected).__name__}"
    if isinstance(expected, Tensor):
        if actual.shape != expected.shape:
            yield f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        if actual.dtype != expected.dtype:
            yield f"{name} is {dtype_name(actual.dtype)}, not {dtype_name(expected.dtype)}"


def _values(call: Call, name: str, ours: Tensor, native: Tensor, exact: Tensor) -> Iterator[str]:
    if ours.is_complex():
        ours, native, exact = (torch.view_as_real(t.resolve_conj()) for t in (ours, native, exact))
    if ours.is_floating_point():
        wrong = _too_far(call, name, ours, native, exact) if ours.numel() else ours.bool()
    else:
        if ours.dtype is torch.bool:  # any byte but 0 is true
            ours = ours.view(torch.uint8) != 0
        wrong = (ours != native) & (ours != exact)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        digits = (
            ".15g" if ours.dtype is torch.float64 else ".7g" if ours.is_floating_point() else ""
        )
        example = f"{ours[at].item():{digits}} for {native[at].item():{digits}}"
        share = f"{int(wrong.sum())} of {wrong.numel()} elements"
        yield f"{name} is wrong in {share}, such as {example}"


def _too_far(call: Call, name: str, ours: Tensor, native: Tensor, exact: Tensor) -> Tensor:
    relative, largest = tolerance(ours.dtype), torch.finfo(ours.dtype).max
    pointwise = is_pointwise(call.key)
    both_nan = ours.isnan() & (native.isnan() | exact.isnan())
    # Where a sum meets an infinity, the order of its terms decides between infinity and NaN.
    excused = both_nan | (~ours.isfinite() & ~native.isfinite())
    if pointwise:
        nan_given = any(tensor.isnan().any() for tensor in call.data.values())
        excused = both_nan if nan_given else both_nan | (ours.isinf() & native.isnan())
    own_error = (native.double() - exact.double()).abs().nan_to_num(0, 0, 0)
    # An infinity counts as the largest float, so that rounding up to it is a small error.
    ours, native, exact = (t.double().clamp(-largest, largest) for t in (ours, native, exact))
    error = torch.fmin((ours - native).abs(), (ours - exact).abs())

    magnitude = native.abs().nan_to_num(0)
    finite = magnitude[magnitude < largest]
    inputs = [t.double().abs().nan_to_num(0, 0).max() for t in call.data.values() if t.numel()]
    biggest = float(max(inputs, default=1.0))
    unit = min(1.0, biggest)
    if pointwise:
        floor = max(unit, min(1.0, float(finite.max()) if len(finite) else 0.0))
    else:
        typical = float(finite.square().mean().sqrt().nan_to_num(0, 0))
        # A result that cancels to nothing keeps the rounding errors of its terms.
        floor = max(typical, 1e-3 * unit) if typical else min(biggest, 10.0)
        # Some ops that lack the pointwise tag pass through values near 1, as log(1 + x) does.
        own_error = own_error.max() + unit * min(relative, torch.finfo(torch.float32).eps)
    allowed = relative * (magnitude + floor) + _SLACK * own_error
    wrong = ~(error <= allowed) & ~excused
    if wrong.any():
        with suppress(Exception):  # a result that has been rewritten has no slope to take
            moves = sensitivity(call, name)
            moves = moves.view(native.shape) if pointwise else moves.max()
            wrong &= ~(error <= allowed + _SLACK * moves)
    return wrong
