"""Checks that a random op's draws follow its generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Outcome

_LEAST_DIFFERENCES = 64


def draw(call: Call, attempt: Callable[[], Outcome], seed: int) -> list[Outcome]:
    """Runs a call twice from one seed, and then once more from the same seed."""
    generator = call.arguments.get("generator")

    def from_seed(other: int) -> Outcome:
        # With a generator of its own, the default one must not matter.
        torch.manual_seed(other if generator else seed)
        if generator:
            generator.manual_seed(seed)
        return attempt()

    return [from_seed(seed + 1), attempt(), from_seed(seed + 2)]


def mismatch(
    call: Call, outcomes: list[Outcome], native: Outcome, truth: dict[str, Any]
) -> Mismatch | None:
    """Judges what `draw` returned, or two replays, if the two references' draws differ enough."""
    name, expected = next(iter(native.values.items()))
    if not isinstance(expected, Tensor) or expected.shape != truth[name].shape:
        return None
    if (expected != truth[name].to(expected.dtype)).sum() <= _LEAST_DIFFERENCES:
        return None
    first, second, *again = (outcome.values[name] for outcome in outcomes)
    if first.equal(second):
        runs = "replays of a graph" if call.captured else "calls in a row"
        return Mismatch("repeats", name, f"two {runs} draw the same numbers")
    if again and not torch.allclose(first.double(), again[0].double(), 0, 0, equal_nan=True):
        source = "`generator`" if call.arguments.get("generator") else "the default generator"
        return Mismatch("seed", name, f"equal seeds of {source} draw different numbers")
    return None
