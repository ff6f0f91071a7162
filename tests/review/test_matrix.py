"""`flagreg matrix`, and `flagreg diff` on results and usage."""

import csv
import json

import pytest
from reported import calls, covered, write_run, write_usage
from support import ROOT

from flagreg.review.results.verify import Finding, OpResult

RELEASED = ROOT / "tests" / "released" / "stored" / "results.json"
OPS = {
    "abs.default": covered(float32="flaggems", float64="vendored", int64="cpu", bool="untested"),
    "add.Tensor": covered(float32="flaggems", int64="cpu", int32="failing"),
    "erf.default": covered(float32="repaired", float16="native"),
}


def finding(op, dtype, detail):
    fields = {"symptom": "raises", "call": "", "kinds": (), "samples": 1, "reproducer": ""}
    return Finding(op=op, dtype=dtype, detail=detail, **fields)


def table(result):
    assert result.status == 0, result.err
    return {row["op"]: row for row in csv.DictReader(result.out.splitlines())}


def test_a_cell_says_where_an_op_runs_in_a_dtype(cli, tmp_path):
    result = cli("matrix", write_run(tmp_path / "results.json", OPS).parent)
    rows = table(result)

    def states(op):
        return [rows[op][name] for name in ("core", "float32", "float64", "int64", "int32", "bool")]

    assert result.out.startswith("op,core,float32,")
    assert states("abs.default") == ["yes", "flaggems", "vendored", "cpu", "", "untested"]
    assert states("add.Tensor") == ["yes", "flaggems", "", "cpu", "failing", ""]
    assert states("add.Scalar") == ["yes", "repaired", "", "cpu", "failing", ""]
    assert rows["add.Scalar"]["note"] == "inferred from its parts: add.Tensor"
    assert states("mode.default") == ["", *["cpu"] * 5]
    assert states("view.default") == ["yes", *["native"] * 5]
    assert states("neg.default") == states("_fft_r2c.default") == ["yes", *["untested"] * 5]
    assert {row["run"] for row in rows.values()} == {"simulated"}
    assert "proves nothing about hardware" in result.err


def test_the_formats_agree_on_the_totals(cli, tmp_path):
    path = write_run(tmp_path / "run.json", OPS, simulated=False)
    rows, data = table(cli("matrix", path)), json.loads(cli("matrix", path, "--json").out)
    assert (data["format"], data["simulated"]) == (1, False)
    for name, ops in (
        ("total", data["ops"]),
        ("total core", [o for o in data["ops"] if o["core"]]),
    ):
        totals = data["totals" if name == "total" else "core_totals"]["int64"]
        for state, number in totals.items():
            assert number == sum(op["dtypes"].get("int64") == state for op in ops)
            assert rows[f"{name}: {state}"]["int64"] == str(number)
    assert cli("matrix", path, "-o", "matrix.md").status == 0
    page = (tmp_path / "matrix.md").read_text()
    assert "Verified on hardware" in page
    assert f"| cpu | {data['totals']['float32']['cpu']} |" in page


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "1e5", "2026-03-31"])
def test_text_stays_text_in_a_spreadsheet(cli, tmp_path, text):
    ops = {text: OpResult(status="untested", note=f'{text},"a"\nb')}
    rows = table(cli("matrix", write_run(tmp_path / "run.json", ops)))
    assert rows[f"'{text.strip()}"]["note"] == f'\'{text.strip()},"a" b'


def test_a_released_file_gives_a_matrix_and_no_change(cli):
    rows, stored = table(cli("matrix", RELEASED)), json.loads(RELEASED.read_text())
    assert stored["findings"]
    assert all(rows[each["op"]][each["dtype"]] == "failing" for each in stored["findings"])
    assert (rows["mode.default"]["float32"], rows["add.Tensor"]["core"]) == ("untested", "yes")
    assert json.loads(cli("diff", RELEASED, RELEASED, "--json").out)["changes"] == []


def test_matrix_refuses_other_files_and_keeps_its_input(cli, tmp_path):
    path = write_run(tmp_path / "results.json", OPS)
    before = path.read_text()
    assert cli("matrix", tmp_path, "-o", path).status == 2
    assert path.read_text() == before
    result = cli("matrix", write_usage(tmp_path / "usage.json"))
    assert (result.status, "it is not from `flagreg verify`" in result.err) == (2, True)


def changes(cli, old, new):
    result = cli("diff", old, new, "--strict", "--json")
    found = json.loads(result.out)["changes"]
    return result.status, {(c["kind"], c["op"], *c["dtypes"]) for c in found}


def test_a_trend_of_results(cli, tmp_path):
    old = write_run(tmp_path / "old.json", OPS)
    later = {
        "abs.default": covered(float32="cpu", float64="untested", int64="vendored", bool="cpu"),
        "add.Tensor": covered(float32="repaired", int64="cpu", int32="flaggems"),
        "erf.default": covered(float32="failing", float16="native"),
    }
    found = [finding("erf.default", "float32", "::error::<b>off</b>")]
    new = write_run(tmp_path / "new.json", later, findings=found)
    assert changes(cli, old, new) == (
        1,
        {
            ("left", "abs.default", "float32"),
            ("untested", "abs.default", "float64"),
            ("returned", "abs.default", "int64"),
            ("moved", "add.Tensor", "float32"),
            ("mended", "add.Tensor", "int32"),
            ("broke", "erf.default", "float32"),
        },
    )
    shown = cli("diff", old, new)
    assert (shown.status, shown.out.splitlines()[0]) == (0, "Broke")
    assert "6 changes, 3 regressions" in shown.out
    assert "<b>" not in cli("diff", old, new, "--format", "markdown").out.replace("\\<", "")


def test_an_op_that_a_run_left_out_is_neither_mended_nor_a_regression(cli, tmp_path):
    old = write_run(tmp_path / "old.json", OPS)
    new = write_run(tmp_path / "new.json", {"erf.default": OPS["erf.default"]})
    assert changes(cli, old, new) == (0, set())
    assert "left out 2 ops" in cli("diff", old, new).out


def test_a_trend_of_files_that_have_no_dtypes(cli, tmp_path):
    passed, failed = OpResult(status="passed", ordinary="float32"), OpResult(status="failed")
    before = {"abs.default": passed, "neg.default": passed, "erf.default": failed}
    after = {
        "abs.default": failed,
        "neg.default": OpResult(status="excluded"),
        "erf.default": passed,
    }
    found = [finding("erf.default", "int32", "")]
    old = write_run(tmp_path / "old.json", before, aten={}, findings=found)
    assert changes(cli, old, write_run(tmp_path / "new.json", after, aten={}))[1] == {
        ("broke", "abs.default", "float32"),
        ("left", "neg.default", "float32"),
        ("mended", "erf.default", "int32"),
    }


def test_a_trend_of_usage_goes_by_op_and_not_by_line(cli, tmp_path):
    old = write_usage(tmp_path / "old", calls("mode.default", 3), calls("erf.default", 2))
    moved = calls("mode.default", 3, source="model.py:9")
    new = write_usage(tmp_path / "new", moved, calls("abs.default", 5, "mine"))
    assert changes(cli, old, new) == (1, {("left", "abs.default"), ("returned", "erf.default")})
    assert "0 -> 5 calls through the CPU  mine, at model.py:7" in cli("diff", old, new).out
    assert changes(cli, new, write_usage(tmp_path / "best", moved))[0] == 0


def test_diff_names_what_it_cannot_compare(cli, tmp_path):
    results, usage = write_run(tmp_path / "run.json", OPS), write_usage(tmp_path / "usage.json")
    (tmp_path / "cut.json").write_text(results.read_text()[:50])
    (tmp_path / "later.json").write_text('{"format": 2, "calls": []}')
    for arguments, cause in (
        ((results, usage), "two results of verify, or two usage files"),
        ((results,), "two results of verify"),
        ((results, "cut.json"), "cut.json: it is not JSON"),
        ((usage, "later.json"), "newer than this release"),
        ((usage, "missing.json"), "No such file"),
    ):
        result = cli("diff", *arguments)
        assert (result.status, cause in result.err) == (2, True), result.err
