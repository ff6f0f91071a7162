from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import flagreg

from flagreg.review.results import verify as results
from flagreg.review.results.verify import ExclusionResult, Retest
from flagreg.tools.verify import output, summary

FORMAT_1 = Path(__file__).with_name("results-format-1.json")


def test_format_1_opens_whole():
    stored = results.load(FORMAT_1).model_dump_json(indent=1, exclude_unset=True)
    assert stored + "\n" == FORMAT_1.read_text()
    shown = flagreg("merge", FORMAT_1)
    assert shown.returncode == 1
    assert "FAILED sum.out" in shown.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "format 2 is newer"),
        ("[1", "not JSON"),
        ("{}", "not from `flagreg verify`"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        results.load(tmp_path / "results.json")


def test_shards_of_different_runs_do_not_merge():
    first = results.load(FORMAT_1).model_copy(update={"of_shards": 2})
    with pytest.raises(ValueError, match="1/2 is given twice"):
        results.merge([first, first])
    with pytest.raises(ValueError, match="not shards of one run"):
        results.merge([first, first.model_copy(update={"shards": (2,), "fingerprint": "other"})])


def test_an_exclusion_is_stale_only_if_all_of_its_ops_are():
    def status(*each):
        ops = {str(n): Retest(status=s, detail="") for n, s in enumerate(each)}
        return ExclusionResult(origin="", ops=ops).status

    fails, stale, unknown = "still fails", "no longer fails here", "cannot be checked here"
    assert [status(stale, fails), status(stale, stale)] == [fails, stale]
    assert status(stale, unknown) == status() == unknown


def test_text_stays_text():
    loaded = results.load(FORMAT_1)
    loaded.findings[0].detail = "<b>&\x1b[31m\x00\ufffe"
    assert "<b>&\\x1b[31m" in summary.text(loaded)
    failure = ElementTree.fromstring(output.junit(loaded)).find(".//failure")
    assert failure.get("message").startswith("<b>&\\x1b[31m\\x00")
