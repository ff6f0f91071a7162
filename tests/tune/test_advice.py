"""What tune advises, for timings that are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flagreg.review.results.tune import Cost, Signature, Speedup
from flagreg.rules.conditions import Condition
from flagreg.tools.tune import tiles
from flagreg.tools.tune.advice import advise
from flagreg.tools.tune.tasks import Problem


def timed(numel, now, portable=None, previous=None, **more):
    times = {"now": now, "portable": portable, "previous": previous}
    costs = {name: Cost(host=1, device=time) for name, time in times.items() if time}
    return Signature(call="add", calls=10, numel=numel, **costs, **more)


def advice(*signatures, least=0):
    return [(each.when, each.to) for each in advise("add.Tensor", signatures, 0, least).diversions]


def test_the_fastest_kernel_is_chosen_and_noise_changes_nothing():
    assert advice(timed(9, 100, 50, 80)) == [("", "portable")]
    assert advice(timed(9, 100, 80, 50)) == [("", "previous")]
    assert advice(timed(9, 100, 99, 98)) == []


def test_triton_keeps_a_call_that_the_devices_own_kernel_barely_wins():
    assert advice(timed(9, 100, 50, 49)) == [("", "portable")]


def test_a_crossover_gives_ranges_with_a_round_edge():
    assert advice(timed(100, 20, 30, 10), timed(10**5, 300, 100, 200), least=1) == [
        ("numel = { max = 4095 }", "previous"),
        ("numel = { min = 4096 }", "portable"),
    ]


def test_layouts_and_dtypes_are_told_apart():
    strided = timed(9, 900, 100, contiguous=False)
    assert advice(timed(9, 100, 200), strided) == [("contiguous = false", "portable")]
    half, single = timed(9, 200, 100, dtypes=["bfloat16"]), timed(9, 100, 200, dtypes=["float32"])
    assert advice(half, single) == [('dtypes = ["float16", "bfloat16"]', "portable")]


def test_the_devices_own_kernel_keeps_float32_if_only_half_precision_was_timed():
    half = timed(9, 200, 100, dtypes=["bfloat16"], runs_on="previous")
    assert advice(half) == [('dtypes = ["float16", "bfloat16"]', "portable")]
    assert advice(half.model_copy(update={"runs_on": "kernel"})) == [("", "portable")]


def test_a_clause_must_be_worth_writing():
    assert advice(timed(100, 20, 30), timed(10**5, 300, 100), least=1000) == [("", "portable")]


def test_a_wrong_kernel_gets_no_call_however_fast():
    assert advice(timed(9, 100, None, 200, wrong={"portable": "it is off"})) == []
    found = advise("add.Tensor", [timed(9, 1, 50, 80, wrong={"now": "it is off"})], 0, 0)
    assert [(each.to, each.wrong) for each in found.diversions] == [
        ("portable", "in add, it is off")
    ]


def test_calls_that_the_portable_kernel_declines_are_never_sent_to_the_cpu():
    assert advice(timed(9, 100, 10), timed(9, 100)) == []


TIMES = st.integers(2, 500)
SIGNATURES = st.builds(timed, st.integers(0, 9), TIMES, TIMES, TIMES, contiguous=st.booleans())


@given(st.lists(SIGNATURES, min_size=1, max_size=5))
def test_the_ranges_are_apart_and_save_what_they_say(signatures):
    def holds(text, signature):
        when = Condition.parse(text)
        low, high = when.get("numel").bounds if "numel" in text else (0, 9)
        return low <= signature.numel <= high and when.get("contiguous") in (
            None,
            signature.contiguous,
        )

    cost, saving = advise("add.Tensor", signatures, 0, 0), 0
    for each in signatures:
        taken = [d.to for d in cost.diversions if holds(d.when, each)]
        assert len(taken) < 2
        saving += sum(each.calls * (each.now.total - getattr(each, to).total) for to in taken)
    assert cost.saving == saving


OWN, OTHER = ((64,), 4, 2), ((128,), 4, 2)


def measured(**by_rows):
    found = {}
    for name, other in by_rows.items():
        found[Problem("rows", (("rows", int(name[1:])), ("itemsize", 2)))] = times = tiles.Times(
            OWN
        )
        times.by_tile[OWN]["call"] = 100
        if other:
            times.by_tile[OTHER]["call"] = other
    return [(row.tile.when["rows"].bounds, row.after) for row in tiles.rows(found, 1)]


def test_a_row_of_tiles_spans_the_problems_that_gain_and_no_other():
    assert measured(n100=50, n1000=60, n5000=200) == [((64, 1024), 110)]
    assert measured(n100=50, n300=None, n1000=60) == [((64, 128), 50), ((512, 1024), 60)]
    assert measured(n100=99) == []


def test_a_search_goes_one_step_from_a_tile():
    found = set(tiles.neighbours(((64, 1), 32, 1)))
    assert {((128, 1), 32, 1), ((32, 1), 16, 1), ((64, 1), 32, 2)} <= found
    assert all(all(block) and warps <= 32 and stages for block, warps, stages in found)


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
