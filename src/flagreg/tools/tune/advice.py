"""Chooses, for one op, the cheapest of keeping it, excluding it, and diverting it by size."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from flagreg.review.results.tune import Cost, OpCost, Signature
from flagreg.testing.proposals.vocabulary import in_range

_MARGIN = 0.03
"""The share of an op's time that a change must save. Less than that is noise."""


def _unrouted(previous: Cost, overhead: float) -> float:
    return max(previous.host - overhead, previous.device, 0)


def _thresholds(signatures: Sequence[Signature]) -> Iterator[tuple[str, Callable[[int], bool]]]:
    """Each place between two sizes that were seen, with a clause for either side of it."""
    for below, above in pairwise(sorted({s.numel for s in signatures if s.numel is not None})):
        edge = max(math.isqrt(below * above), below)
        yield in_range("numel", most=edge).toml(), edge.__ge__
        yield in_range("numel", edge + 1).toml(), edge.__lt__


def advise(
    key: str,
    signatures: Sequence[Signature],
    *,
    diverted: int,
    untimed: int,
    overhead: float,
    stays_registered: bool = False,
) -> OpCost:
    """Compares the choices for one op.

    Both kernels were timed inside the router, whose `overhead` only an exclusion saves.
    Not even that saves it if the op `stays_registered`, for a vendored kernel that is in use.
    """
    overhead = 0 if stays_registered else overhead

    def with_route(divert: Callable[[int], bool]) -> tuple[float, int]:
        chosen = [s.numel is not None and divert(s.numel) for s in signatures]
        pairs = list(zip(signatures, chosen, strict=True))
        cost = sum(s.calls * (s.previous if off else s.kernel).total for s, off in pairs)
        return cost + diverted * overhead, sum(s.calls for s, off in pairs if not off)

    now, kept = with_route(lambda numel: False)
    excluded = sum(s.calls * _unrouted(s.previous, overhead) for s in signatures)
    result = OpCost(
        op=key,
        signatures=list(signatures),
        diverted=diverted,
        untimed=untimed,
        now=now,
        excluded=excluded,
        kept=kept + untimed,
    )
    if untimed:  # the op may have no other kernel, or may be worth keeping for those calls
        return result
    best = now
    # A route that takes no call to FlagGems only costs, even when noise hides how much.
    if excluded < best * (1 - _MARGIN) or not (signatures or stays_registered):
        best, result.advice, result.kept = excluded, "exclude", 0
    splits = [(*with_route(divert), clause) for clause, divert in _thresholds(signatures)]
    if splits and min(splits)[0] < best * (1 - _MARGIN):
        (best, result.kept, result.when), result.advice = min(splits), "threshold"
    result.saving = now - best
    return result
