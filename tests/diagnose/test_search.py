"""Bisection's search, against verdicts that are known."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flagreg.tools.diagnose.search import Flaky, Oracle, minimal

OPS = [f"op{n}" for n in range(200)]


def counted(fails):
    runs = []
    return runs, lambda ops: runs.append(ops) or fails(set(OPS if ops is None else ops))


@given(st.sets(st.sampled_from(OPS), min_size=1, max_size=3))
def test_each_member_takes_about_log_n_runs(guilty):
    runs, fails = counted(guilty.issubset)
    assert set(minimal(OPS, Oracle(fails, 1))) == guilty
    assert len(runs) <= len(guilty) * (math.ceil(math.log2(len(OPS))) + 2) + 1


@given(st.lists(st.sets(st.sampled_from(OPS[:9]), min_size=1, max_size=3), min_size=1, max_size=4))
def test_among_several_faults_it_finds_one_with_no_innocent_member(faults):
    _, fails = counted(lambda ops: any(fault <= ops for fault in faults))
    found = set(minimal(OPS[:9], Oracle(fails, 2)))
    assert found in faults
    assert not any(fault < found for fault in faults)


def test_an_op_that_hides_another_is_not_blamed():
    _, fails = counted(lambda ops: "op5" in ops and ("op2" not in ops or "op7" in ops))
    assert minimal(OPS[:9], Oracle(fails, 1)) == ["op5"]


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("guilty", [None, "op77"])
def test_a_flaky_verdict_blames_no_innocent_op(rate, guilty):
    chance, flaky = random.Random(0), 0
    for _ in range(300):
        _, fails = counted(lambda ops: (not guilty or guilty in ops) and chance.random() < rate)
        oracle = Oracle(fails, 3)
        try:
            if not oracle.always_fails(()) and oracle.always_fails(None):
                assert minimal(OPS, oracle) == [guilty]
        except Flaky:
            flaky += 1
    assert flaky > 100


def test_a_failure_that_outlasts_its_run_blames_nobody():
    runs, fails = counted(lambda ops: any(ops is None for ops in runs))
    oracle = Oracle(fails, 3)
    assert (oracle.always_fails(()), oracle.always_fails(None)) == (False, True)
    with pytest.raises(Flaky):
        minimal(OPS, oracle)
