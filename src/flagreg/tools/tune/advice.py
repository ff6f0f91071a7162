"""Divides an op's calls into a few ranges, and gives each to its fastest kernel that is right."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, starmap

from flagreg.review.results.tune import Choice, Diversion, OpCost, Signature
from flagreg.rules.conditions import Clause, Condition, Flag, dtypes
from flagreg.testing.proposals.vocabulary import in_range

_MARGIN = 0.05
"""The share of their time that a change must save some calls. Less than that is noise."""
_MOST_CLAUSES = 2
_HALF = "float16", "bfloat16"
_CHOICES: tuple[Choice, ...] = "portable", "previous"

_Side = tuple[Clause | None, list[Signature]]


def _cost(signature: Signature, choice: Choice | None = None) -> float:
    """Of all its calls, on a kernel or else as they are. What is wrong or absent never ends."""
    cost = getattr(signature, choice or "now")
    if choice == "portable" and not cost and "portable" not in signature.wrong:
        cost = signature.previous  # which gets the calls that the portable kernel declines
    is_wrong = choice is None and "now" in signature.wrong
    return signature.calls * cost.total if cost and not is_wrong else math.inf


def _edge(below: int, above: int) -> int:
    """The roundest size between two, so that several ops can share an entry."""
    for bits in (4, 2, 1):
        if edges := [n for n in (1 << k for k in range(0, 63, bits)) if below < n <= above]:
            return edges[len(edges) // 2]
    return above


def _splits(signatures: Sequence[Signature], used: Collection[str]) -> Iterator[Sequence[_Side]]:
    """Ways to divide calls by a key that is not used yet. A side with no clause stays as it is."""
    if "contiguous" not in used:
        yield [
            (Flag("contiguous", value), [s for s in signatures if s.contiguous == value])
            for value in (True, False)
        ]
    if not {"dtypes", "all-dtypes"}.intersection(used):
        others = [s for s in signatures if set(_HALF).isdisjoint(s.dtypes)]
        yield [
            (dtypes("dtypes", *_HALF), [s for s in signatures if set(_HALF) & set(s.dtypes)]),
            (dtypes("all-dtypes", "float32"), [s for s in others if s.dtypes == ["float32"]]),
            (None, [s for s in others if s.dtypes != ["float32"]]),
        ]
    sizes = sorted({s.numel for s in signatures if s.numel is not None and "numel" not in used})
    for edge in starmap(_edge, pairwise(sizes)):
        yield [
            (in_range("numel", most=edge - 1), [s for s in signatures if (s.numel or 0) < edge]),
            (in_range("numel", edge), [s for s in signatures if (s.numel or 0) >= edge]),
        ]


def _best(
    signatures: Sequence[Signature], clauses: tuple[Clause, ...], least: float
) -> tuple[float, list[Diversion]]:
    """The least cost of some calls, and its entries. Each further clause must save `least`."""
    best: tuple[float, list[Diversion]] = sum(map(_cost, signatures)), []
    wrong = next((f"in {s.call}, {s.wrong['now']}" for s in signatures if "now" in s.wrong), None)
    before = sum(s.calls * s.now.total for s in signatures if s.now)
    for choice in _CHOICES:
        cost = sum(_cost(each, choice) for each in signatures)
        is_taken = any(getattr(each, choice) for each in signatures)
        if is_taken and cost < best[0] * (1 - _MARGIN):
            when = Condition(*clauses).toml
            best = cost, [Diversion(when=when, to=choice, before=before, after=cost, wrong=wrong)]
    bound = min(best[0] * (1 - _MARGIN), best[0] - least)
    used = [clause.key for clause in clauses]
    for groups in _splits(signatures, used) if len(clauses) < _MOST_CLAUSES else ():
        if sum(bool(some) for _, some in groups) > 1:
            found = [
                _best(some, (*clauses, clause), least) if clause else (sum(map(_cost, some)), [])
                for clause, some in groups
            ]
            if (cost := sum(own for own, _ in found)) < bound:
                best, bound = (cost, [entry for _, own in found for entry in own]), cost
    return best


def advise(key: str, signatures: Sequence[Signature], untimed: int, least: float) -> OpCost:
    """`least` is the microseconds that it is worth writing a clause for."""
    now = sum(each.calls * each.now.total for each in signatures if each.now)
    # A device may have far better code for float32 than for half precision, as for products.
    is_own = any(each.runs_on == "previous" for each in signatures)
    is_half = not any(set(_HALF).isdisjoint(each.dtypes) for each in signatures)
    diversions = _best(signatures, (dtypes("dtypes", *_HALF),) * (is_own and is_half), least)[1]
    saving = sum(each.before - each.after for each in diversions)
    return OpCost(
        op=key,
        signatures=list(signatures),
        untimed=untimed,
        now=now,
        saving=saving,
        diversions=diversions,
    )
