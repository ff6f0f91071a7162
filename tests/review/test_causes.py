"""The ranking of what left the device, and its advice."""

import pytest
from reported import calls
from support import exclude

from flagreg.review.results.usage import Calls, Usage
from flagreg.review.usage import ranking
from flagreg.review.usage.causes import Causes
from flagreg.rules.check import check


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    body = exclude("tanh", more='id = "whole"')
    body += exclude("sin", when="contiguous = false", more='id = "strided"')
    (path := tmp_path_factory.mktemp("causes") / "my.toml").write_text(
        f'schema = 1\nextends = "gcu300"\n{body}'
    )
    return check(path).table


@pytest.mark.parametrize(
    ("op", "why", "entry", "advice"),
    [
        ("tanh.default", ["whole"], "whole (my.toml:3)", 'instead = [{ kernel = "portable" }]'),
        ("sin.default", ["strided"], "strided (my.toml:8)", 'instead = ["normalise"]'),
        ("exp.default", ["outside-envelope"], "outside-envelope", "a kernel of your own"),
        ("relu.default", ["enflame-nan-dropped"], "enflame-nan", "its repairs decline"),
        (
            "add.Tensor",
            ["decomposed", "portable-arithmetic"],
            "portable-arithmetic (",
            "the data is int64",
        ),
        ("special_entr.out", [], "FlagGems has no kernel", 'ops = ["special_entr"] and'),
        ("geqrf.default", ["decomposed"], "FlagGems has no kernel", "a kernel of your own"),
        ("polygamma.out", [], "FlagGems has no kernel", "a kernel of your own"),
        ("abs.default", [], "its kernel raised", "--ops abs.default"),
        ("abs.default", ["unreviewed"], "unreviewed", "--unreviewed --accept"),
        ("abs.default", ["gone"], "gone", "no longer has the entry"),
        ("no.such", [], "FlagGems has no kernel", "a kernel of your own"),
    ],
)
def test_each_cause_has_its_own_advice(table, op, why, entry, advice):
    cause = Causes(table).of(Calls(**calls(op, 1, *why)))
    assert cause.entry.startswith(entry)
    assert advice in cause.advice


def test_rows_are_ranked_by_time_and_then_by_bytes_and_none_is_lost(table):
    rows = [calls("mode.default", n, source=f"a.py:{n}") for n in range(1, 24)]
    rows += [calls("tanh.default", 1, "whole", seconds=2), calls("abs.default", 9, where="device")]
    head, _, first, second, *_, last = ranking.as_text(Usage(calls=rows), table).splitlines()
    assert "277 of 286 calls, in 2.02 s, with 1.1 MB" in head
    assert first.split()[:7] == ["2.00", "s", "4.0", "kB", "1", "tanh.default", "model.py:7"]
    assert "a.py:23" in second
    assert last.startswith("and 4 more rows, with 10 calls")
    assert ranking.as_text(Usage(calls=rows[-1:]), table) is None
