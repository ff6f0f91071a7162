"""What `verify` records for the matrix is where a program's calls really run."""

import pytest
import torch
from support import exclude, flagreg

from flagreg import activate
from flagreg.review.matrix.model import DTYPES, Matrix
from flagreg.review.results.verify import load
from flagreg.testing.samples import generator


def test_the_matrix_has_a_column_for_each_dtype_that_is_tested():
    assert sorted(DTYPES) == sorted(generator.DTYPES)


@pytest.mark.long
def test_the_matrix_agrees_with_usage(simulator, tmp_path):
    options = "--simulate", "--workers", 1, "--ops", "tanh.default,tanh.out", "-o", tmp_path / "out"
    portable = exclude(
        "tanh", when='dtypes = ["float16"]', more='instead = [{ kernel = "portable" }]'
    )
    widened = exclude("tanh", when='dtypes = ["bfloat16"]', more='instead = ["normalise"]')
    (path := tmp_path / "my.toml").write_text(
        f'schema = 1\nextends = "gcu300"\n{portable}{widened}'
    )
    assert flagreg("verify", path, *options).returncode == 0
    rows = Matrix(load(tmp_path / "out")).rows
    expected = {"float32": "flaggems", "float16": "vendored"}
    expected |= dict.fromkeys(("float64", "int64", "complex64"), "cpu")
    for dtype, state in expected.items():
        with activate(path, simulate=True, record=True, strict=True) as act:
            torch.ones(3, dtype=getattr(torch, dtype)).to(act.device).tanh()
        ways = {call["via"].replace("provider", "flaggems") for call in act.usage()["calls"]}
        assert ways == {rows["tanh.default"].cells[dtype]} == {state}
    assert rows["tanh.out"].cells["float32"] == "vendored"
    assert rows["tanh.default"].cells["bfloat16"] == "repaired"
    states = [rows[op].cells["float32"] for op in ("mode.default", "view.default", "abs.default")]
    assert states == ["cpu", "native", "untested"]
