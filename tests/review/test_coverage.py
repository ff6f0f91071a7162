"""The search for a covering condition is exact, and does not compare every pair."""

import random

from flagreg.review.diff.coverage import Coverage
from flagreg.rules.conditions import Condition


def test_it_agrees_with_comparing_every_pair():
    rng = random.Random(0)

    def condition():
        low = rng.randrange(40)
        clauses = [
            f"numel = {{ min = {low}, max = {low + rng.randrange(9)} }}",
            f"rank = {{ {rng.choice(['min', 'max'])} = {rng.randrange(9)} }}",
            f"contiguous = {rng.choice(['true', 'false'])}",
            f"args.dim = {rng.randrange(4)}",
        ]
        return Condition.parse(", ".join(rng.sample(clauses, rng.randint(2, 4))))

    wide, narrow = ([condition() for _ in range(size)] for size in (40, 300))
    expected = [any(each.covers(one) for each in wide) for one in narrow]
    assert list(map(Coverage(wide).covers, narrow)) == expected
    assert 30 < sum(expected) < 270


def test_the_comparisons_grow_with_the_logarithm(monkeypatch):
    ranges = (f"numel = {{ min = {n}, max = {n + 1} }}" for n in range(0, 1024, 2))
    coverage, compared, covers = Coverage(map(Condition.parse, ranges)), [], Condition.covers
    monkeypatch.setattr(Condition, "covers", lambda *pair: compared.append(pair) or covers(*pair))
    assert coverage.covers(Condition.parse("numel = 333"))
    assert len(compared) < 20
