import codecs
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import exclude

from flagreg.manifest.entries import Evidence
from flagreg.review.results.verify import Platform
from flagreg.rules.check import check
from flagreg.rules.conditions import Condition
from flagreg.testing.proposals import learning, writing
from flagreg.testing.proposals.vocabulary import COSTS
from flagreg.testing.trial import Trial
from flagreg.tools.verify import proposing

FLOAT, STRIDED, EMPTY = 'dtypes = ["floating"]', "contiguous = false", "empty = true"
HALF = 'dtypes = ["float16", "bfloat16"]'
_ids = count()


def trial(verdict, *facts, **more):
    more = {"key": "neg.default", "dtype": "float32", "symptom": "raises"} | more
    return Trial(id=str(next(_ids)), verdict=verdict, facts=frozenset(facts), **more)


def as_toml(conditions):
    return sorted(tuple(clause.toml() for clause in condition) for condition in conditions)


ORDINARY = trial("passed", FLOAT, "rank = 2", ordinary=True)


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        # By kind: neither the failing sample's rank nor the strided pass narrows it.
        (
            [trial("failed", FLOAT, STRIDED, "rank = 3"), trial("passed", FLOAT, STRIDED)],
            [(STRIDED,)],
        ),
        ([trial("failed", FLOAT, STRIDED), trial("failed", FLOAT, EMPTY)], [(STRIDED,), (EMPTY,)]),
        ([trial("failed", FLOAT, HALF, "rank = 1", kinds=("large",))], [(HALF,)]),
        ([trial("failed", FLOAT, "rank = 1", kinds=("nan",))], [(FLOAT,)]),
        ([trial("failed", FLOAT, 'args.padding = "same"')], [('args.padding = "same"',)]),
        ([trial("failed", FLOAT, "rank = 3"), trial("passed", FLOAT, "rank = 3")], [()]),
        ([trial("failed", FLOAT, "mixed-dtypes = true", ordinary=True)], [()]),
        ([trial("failed", FLOAT, "rank = 2", kinds=("out-shape",))], [()]),
        ([trial("failed", FLOAT, "numel = { min = 1025 }", statistical=True)], [(FLOAT,)]),
    ],
)
def test_the_narrowest_condition(trials, expected):
    assert as_toml(learning.learn([ORDINARY, *trials])) == expected


_facts = st.lists(st.sampled_from(list(COSTS)), max_size=5)


@given(st.lists(_facts, min_size=1, max_size=6), st.lists(_facts, max_size=6))
def test_every_failure_is_covered_by_a_valid_condition(failing, passing):
    failures = [trial("failed", *facts) for facts in failing]
    learnt = learning.learn([*failures, *(trial("passed", *facts) for facts in passing)])
    assert all(any(failure.meets(rule) for rule in learnt) for failure in failures)
    assert all(Condition.parse(rule.toml) == rule for rule in learnt)


def test_fresh_samples_widen_a_condition_and_in_the_end_overrule_it():
    platform = Platform(device="a GPU", simulated=False, versions={"torch": "2.11.0"})

    def conditions(*rounds):
        found = iter(rounds)
        first = [ORDINARY, trial("failed", STRIDED)]
        proposals = proposing.propose(first, lambda *asked: next(found, []), platform)
        assert str(proposals[0].evidence).startswith("reproduced on a GPU, torch 2.11.0, 20")
        return as_toml(each.when for each in proposals)

    assert conditions() == [(STRIDED,)]
    assert conditions([trial("failed", EMPTY)]) == [(STRIDED,), (EMPTY,)]
    leaks = ([trial("failed", fact)] for fact in (EMPTY, "rank = 0", "scalar = true"))
    assert conditions(*leaks) == [()]


def entry(*keys, when=STRIDED, reason='Gives "0" for C:\\x\n[[exclude]] é.'):
    evidence = Evidence(status="reproduced", where='a "GPU"')
    return writing.Proposal(
        "strided", keys, Condition.parse(when), "wrong-result", reason, evidence
    )


def test_a_new_overlay_extends_its_base_and_keeps_text_as_text(tmp_path):
    path, entries = (
        tmp_path / "new.toml",
        [entry("neg.default", "neg_.default"), entry("abs.default")],
    )
    assert writing.write(path, check("gfx950"), entries) == (2, [])
    checked = check(path)
    first, second = (e.spec for e in checked.manifest.exclusions[-2:])
    assert (first.ops, second.ops, second.id) == (("neg",), ("abs.default",), "strided-2")
    assert (first.reason, checked.problems) == (entries[0].reason, ())
    assert 'extends = "gfx950"' in path.read_text()


@pytest.mark.parametrize(
    "body",
    [
        exclude("sin.default", more="# kept\n")
        + '# above\n[provider]\non-error = "raise"  # beside',
        'exclude = [\n  { ops = ["sin.default"], reason = "Gives NaN." },  # kept\n]\n',
    ],
    ids=["tables", "inline"],
)
def test_an_existing_manifest_keeps_its_comments_and_its_form(overlay, body):
    path = overlay(body, "gfx950")
    before = path.read_text().splitlines()
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    path.chmod(0o640)
    assert writing.write(path, check(path), [entry("neg.default")]) == (1, [])
    content = path.read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    assert content.count(b"\n") == content.count(b"\r\n")
    assert [line for line in content.decode("utf-8-sig").splitlines() if line in before and line][
        : len(list(filter(None, before)))
    ] == list(filter(None, before))
    assert path.stat().st_mode & 0o777 == 0o640
    assert check(path).manifest.exclusions[-1].spec.ops == ("neg.default",)


def test_what_is_covered_already_is_left_out(overlay):
    path = overlay(exclude("neg"), "gfx950")
    assert writing.write(
        path, check(path), [entry("neg.default", "abs.default"), entry("neg_.default")]
    ) == (1, [])
    assert check(path).manifest.exclusions[-1].spec.ops == ("abs.default",)


def test_a_failed_write_changes_nothing(overlay):
    path = overlay(exclude("sin"), "gfx950")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="placeholder"):
        writing.write(path, check(path), [entry("neg.default", reason="TODO")])
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    with pytest.raises(ValueError, match="another vendor"):
        writing.check_target(path, check("gcu300"))
