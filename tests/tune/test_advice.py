"""What tune advises, for timings that are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flagreg.review.results.tune import Cost, Signature, Speedup
from flagreg.rules.conditions import Condition
from flagreg.tools.tune.advice import advise


def timed(numel, calls, kernel, previous):
    costs = [Cost(host=host, device=device) for host, device in (kernel, previous)]
    return Signature(call="", calls=calls, numel=numel, kernel=costs[0], previous=costs[1])


SMALL = timed(100, 1000, (25, 2), (12, 2))
LARGE = timed(10**6, 100, (25, 100), (12, 200))


def advice(*signatures, diverted=0, untimed=0, overhead=4, **more):
    cost = advise(
        "add.Tensor", signatures, diverted=diverted, untimed=untimed, overhead=overhead, **more
    )
    return cost.when or cost.advice, cost.kept


def test_an_op_stays_where_it_wins_and_goes_where_it_loses():
    assert advice(LARGE) == ("keep", 100)
    assert advice(SMALL) == ("exclude", 0)
    assert advice(timed(5, 9, (5, 101), (5, 100))) == ("keep", 9)


def test_a_crossover_gives_a_threshold_between_the_sizes():
    assert advice(SMALL, LARGE) == ("numel = { max = 10000 }", 100)
    slow_when_large = timed(10**6, 100, (5, 300), (12, 200)), timed(100, 100, (5, 2), (90, 2))
    assert advice(*slow_when_large) == ("numel = { min = 10001 }", 100)


def test_the_whole_op_goes_when_diverting_costs_more_than_it_saves():
    assert advice(SMALL, LARGE, overhead=11) == ("exclude", 0)
    assert advice(LARGE, diverted=5000) == ("exclude", 0)
    assert advice(diverted=10) == ("exclude", 0)


def test_an_op_with_every_call_diverted_goes_even_if_noise_hides_the_overhead():
    assert advice(diverted=10, overhead=0) == ("exclude", 0)


def test_an_op_that_stays_registered_saves_no_overhead():
    assert advice(diverted=10, stays_registered=True) == ("keep", 0)
    assert advice(LARGE, diverted=5000, stays_registered=True) == ("keep", 100)


def test_an_op_with_calls_that_could_not_be_timed_is_left_alone():
    assert advice(SMALL, untimed=1) == ("keep", 1001)


COSTS = st.tuples(st.integers(1, 500), st.integers(0, 500))
SIGNATURES = st.builds(timed, st.none() | st.integers(0, 9), st.integers(1, 50), COSTS, COSTS)


@given(st.lists(SIGNATURES, min_size=1, max_size=5))
def test_the_saving_is_what_the_clause_really_diverts(signatures):
    cost = advise("add.Tensor", signatures, diverted=0, untimed=0, overhead=3)
    assert (cost.saving > 0) == (cost.advice != "keep")
    if cost.when:
        low, high = Condition.parse(cost.when).get("numel").bounds
        off = [s for s in signatures if s.numel is not None and low <= s.numel <= high]
        assert cost.saving == sum(s.calls * (s.kernel.total - s.previous.total) for s in off)


@pytest.mark.parametrize(
    ("after", "faster"),
    [
        ([9, 9.1, 9.2], True),
        ([9, 9, 10.1], False),
        ([9.9, 9.9, 9.9], False),
        ([8, 9.5, 9.9], False),
    ],
)
def test_a_gain_must_be_beyond_noise(after, faster):
    assert Speedup(before=[10, 10.1, 10.3], after=after).faster is faster
