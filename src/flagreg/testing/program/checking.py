"""Applies verify's comparison to a live call, cheaply enough for a real program."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.compare import compare
from flagreg.testing.comparison.exact import exact, writes_twice
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Outcome
from flagreg.testing.program.observer import Undecided

SMALL = 2**21
"""The most elements, in a call's operands, that are worth taking to the CPU in float64."""
_TINY = 2**18
"""Up to this many, the CPU compares sooner than a device can load the kernels for it."""


def size(call: Call) -> int:
    return sum(tensor.numel() for tensor in call.operands.values())


def _on_cpu(call: Call) -> Call:
    return replace(call.mapped(lambda t: t.detach().cpu()), on_cpu=frozenset())


def check(call: Call, ours: Outcome, native: Outcome) -> Mismatch | None:
    """Compares two outcomes. Only if they differ does it compute a float64 result to judge by."""
    results = sum(value.numel() for value in native.values.values() if isinstance(value, Tensor))
    largest = max(size(call), results)
    if largest <= _TINY:
        call, ours, native = _on_cpu(call), ours.on_cpu(), native.on_cpu()
    mismatch = compare(call, ours, native, None)
    if mismatch is None or mismatch.kind != "values":
        return mismatch
    if writes_twice(call):
        raise Undecided("several values go to one element, in no defined order")
    if largest <= SMALL:
        truth, local = None, _on_cpu(call)
        with suppress(Exception):  # the CPU may have no kernel
            truth = exact(local)
        if truth is not None:
            return compare(local, ours.on_cpu(), native.on_cpu(), truth)
    if compare(call, ours, native, None, coarse=True) is None:
        raise Undecided("the results differ a little, and there is no float64 result to judge by")
    return mismatch
