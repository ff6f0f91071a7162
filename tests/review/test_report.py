"""`flagreg report`: its content, and the page in a real browser."""

import datetime

import pytest
from reported import BODY
from support import exclude

from flagreg.review.report.ages import Age


def test_markdown(cli, manifest, results, tmp_path):
    assert (
        cli("report", "base.toml", manifest(BODY), "--results", results, "-o", "r.md").status == 0
    )
    text = (tmp_path / "r.md").read_text()
    assert "| FlagGems | portable core | other ops | device's own | CPU |" in text
    assert "| `gelu.default` | FlagGems; registered | device's own; excluded (`wobble`) |" in text
    assert (
        "| `erf.default` | FlagGems; registered | FlagGems; registered; verify: **failed** |"
        in text
    )
    assert "reported, 2001-02-03" in text
    assert "years ago<br>Retest on my: no longer fails here." in text
    assert "It ran on the simulator, which proves nothing about hardware." in text
    assert "It left out 419 ops that the manifest puts on FlagGems." in text
    assert "The manifest has changed since, for 1 op." in text


def test_results_must_belong_to_one_manifest(cli, manifest, results):
    for args, message in (
        (["base.toml", "--results", results], "needs one manifest named my"),
        ([manifest(), "--results", results, "--results", "."], "two results are for my"),
        ([manifest(), "--results", "base.toml"], "it is not JSON"),
    ):
        result = cli("report", *args)
        assert (result.status, result.out) == (2, "")
        assert message in result.err


def test_evidence_with_no_date_is_as_old_as_its_line_in_git(
    git, cli, manifest, tmp_path, monkeypatch
):
    def ages():
        text = cli("report", "--format", "markdown", "--", "-my.toml").out
        return [line.rpartition("<br>")[2] for line in text.splitlines() if "| reported" in line]

    first, second = (exclude(op, more='evidence.status = "reported"') for op in ("abs", "neg"))
    manifest(first, "-my.toml")
    assert ages() == ["age unknown |"]
    git.commit(env={"GIT_AUTHOR_DATE": "2001-02-03T12:00:00Z"})
    manifest(first + second, "-my.toml")
    old, new = ages()
    assert (old.endswith("years ago (2001-02-03) |"), new) == (True, "age unknown |")

    git.commit()  # a shallow clone would give every line the day of its one commit
    git("clone", "--quiet", "--depth=1", tmp_path.as_uri(), "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert ages() == ["age unknown |"] * 2


@pytest.mark.parametrize(
    ("days", "words"),
    [(0, "seen today"), (1, "seen 1 day ago"), (95, "3 months"), (800, "2 years"), (-1, "future")],
)
def test_ages(days, words):
    assert words in str(Age(datetime.date(2001, 2, 3), days, is_stated=True))
