"""The comparison of a kernel's outcome with the reference's."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flagreg.testing.calls import Call, dtype_name
from flagreg.testing.comparison import distributions, equivalence
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Outcome
from flagreg.testing.comparison.tolerance import Tolerance, pieces, widened
from flagreg.testing.samples.forms import is_random

_MOST_DRAWS = 2**20


def compare(
    call: Call,
    ours: Outcome,
    native: Outcome,
    exact: dict[str, Any] | None,
    *,
    coarse: bool = False,
) -> Mismatch | None:
    """The first way in which a kernel's outcome is wrong, or None.

    With no `exact` it works on the tensors' own device, in little memory. It is then stricter:
    the reference's own error and the call's conditioning earn a kernel nothing.
    """
    return next(_differences(call, ours, native, exact, coarse), None)


def _differences(
    call: Call, ours: Outcome, native: Outcome, exact: dict[str, Any] | None, coarse: bool
) -> Iterator[Mismatch]:
    actual, expected = (equivalence.defined(call, side.values) for side in (ours, native))
    actual = equivalence.with_statistics_narrowed(call, actual, expected)
    if actual.keys() != expected.keys():
        yield Mismatch("form", "result", f"it returns {len(actual)} values, not {len(expected)}")
    for name, value in expected.items():
        yield from (Mismatch("form", name, how) for how in _form(name, actual[name], value))
        # A few composites allocate beside their first operand, even if that is a CPU scalar.
        is_stray = bool(call.on_cpu) and str(native.devices.get(name)) == "cpu"
        if name in native.devices and ours.devices[name] != native.devices[name] and not is_stray:
            how = f"{name} is on {ours.devices[name]}, not {native.devices[name]}"
            yield Mismatch("form", name, how)
    for place, how in ours.corrupted.items():
        if place not in native.corrupted:
            yield Mismatch("corrupted", place, how)
    for name in expected.keys() & native.aliases.keys():
        if (shared := ours.aliases[name]) != native.aliases[name]:
            verb = "shares" if shared else "does not share"
            how = f"{name} {verb} memory with `{shared or native.aliases[name]}`"
            yield Mismatch("alias", name, how)

    truths = equivalence.defined(call, exact) if exact else {}
    try:
        expected, truths = [equivalence.canonical(call, v) if v else v for v in (expected, truths)]
    except (IndexError, RuntimeError):
        pass  # a window of only padding has no element to point to, so the raw values must agree
    else:
        try:
            actual = equivalence.canonical(call, actual)
        except (IndexError, RuntimeError):
            yield Mismatch("values", "result", "an index in the result is out of range")
    for name, value in expected.items():
        if value is None:
            continue
        mine, theirs = (torch.as_tensor(each) for each in (actual[name], value))
        truth = theirs if truths.get(name) is None else torch.as_tensor(truths[name])
        truth = truth if truth.shape == theirs.shape else theirs
        if is_random(call):
            yield from _draws(call, name, mine, theirs, truth)
        else:
            yield from _values(call, name, mine, theirs, None if exact is None else truth, coarse)
    # An `out=` of the right shape keeps its strides, although a few of CUDA's kernels change them.
    given = [t.shape for at, t in call.operands.items() if at not in call.inputs]
    for name in sorted(expected.keys() & native.formats.keys() & ours.formats.keys()):
        if expected[name].shape in given:
            continue
        if lost := _promised(call, native.formats[name]) - ours.formats[name]:
            yield Mismatch("strides", name, f"{name} is not {min(lost)}, as PyTorch's is")


def _promised(call: Call, formats: frozenset[str]) -> frozenset[str]:
    """Of the formats of the reference's result, the one that a caller may rely on, if any."""
    if call.value("memory_format") not in (None, torch.preserve_format):
        return formats  # PyTorch's own kernels ask for one, and then write as if they had it
    is_plain = all(tensor.is_contiguous() for tensor in call.operands.values())
    if "contiguous" in formats:
        return frozenset(["contiguous"] * is_plain)
    # Sizes of 1 can make an operand dense in both formats, and then either result is right.
    return frozenset() if is_plain and call.value("memory_format") is None else formats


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


def _draws(call: Call, name: str, *sides: Tensor) -> Iterator[Mismatch]:
    sides = tuple(torch.view_as_real(side) if side.is_complex() else side for side in sides)
    if how := distributions.impossible(call, sides[0]):
        yield Mismatch("draws", name, how)
    first = next(pieces(*sides, most=_MOST_DRAWS))
    draws = (distributions.saturated(call, side.cpu()) for side in first)
    if how := distributions.difference(*draws):
        yield Mismatch("distribution", name, how)


def _values(
    call: Call, name: str, ours: Tensor, native: Tensor, exact: Tensor | None, coarse: bool
) -> Iterator[Mismatch]:
    if ours.is_complex():
        if call.key.startswith("_fft_"):
            # The algorithm decides whether an infinity reaches one part of a bin, or both.
            ours = ours.where(ours.isfinite() | native.isfinite(), native)
        ours, native = (torch.view_as_real(t.resolve_conj()) for t in (ours, native))
        exact = None if exact is None else torch.view_as_real(exact.resolve_conj())
    if ours.dtype is torch.bool:  # any byte but 0 is true
        ours = ours.view(torch.uint8) != 0
    if all(torch.equal(*pair) for pair in pieces(ours, native)):
        return
    bound = Tolerance(call, name, native, coarse=coarse) if ours.is_floating_point() else None
    digits = ".15g" if ours.dtype is torch.float64 else ".7g" if bound else ""
    total, example = 0, ""
    for mine, theirs in pieces(ours, native) if exact is None else [(ours, native)]:
        if bound:
            wrong = bound.exceeded(mine, theirs, exact)
        else:
            wrong = mine != theirs if exact is None else (mine != theirs) & (mine != exact)
        total += int(wrong.sum())
        if total and not example:
            at = tuple(wrong.nonzero()[0].tolist())
            example = f"{mine[at].item():{digits}} for {theirs[at].item():{digits}}"
    if total:
        how = f"{name} is wrong in {total} of {ours.numel()} elements, such as {example}"
        yield Mismatch("values", name, how, _relative_error(ours, native))


def _relative_error(ours: Tensor, native: Tensor) -> float | None:
    difference = size = 0.0
    for pair in pieces(ours, native):
        mine, theirs = map(widened, pair)
        mine, theirs = (each.where(theirs.isfinite(), 0) for each in (mine, theirs))
        difference += float((mine - theirs).square().sum())
        size += float(theirs.square().sum())
    error = math.sqrt(difference / size) if size else math.inf
    return error if 0 < error < math.inf else None
