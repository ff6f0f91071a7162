"""`flagreg verify --modules`."""

import json

import pytest
import torch
from support import exclude, flagreg, planting

from flagreg.review.results.verify import load
from flagreg.tools.verify.modules.cases import Case
from flagreg.tools.verify.modules.judging import Reference


def test_each_state_is_found_and_shown(bare, tmp_path):
    plants = {"tanh.default": "is_a_little_off", "sigmoid.default": "always_raises"}
    text = bare.read_text().replace("schema = 1", 'schema = 1\nextends = "generic"')
    bare.write_text(text.replace("fall-back", "raise") + exclude("_ctc_loss", more="instead = []"))
    names = "Tanh,sigmoid,nn.ReLU,CTCLoss,SparseAdam"
    options = "--simulate", "--modules", "--ops", names, "--workers", 1, "-o", tmp_path
    ran = flagreg("verify", bare, *options, env=planting(tmp_path, plants))
    assert (ran.returncode, "WRONG nn.Tanh: result[0] is off" in ran.stdout) == (1, True), ran
    shown = json.loads(flagreg("matrix", tmp_path, "--json").stdout)["modules"]
    assert {row["module"]: row["state"] for row in shown} == {
        "nn.CTCLoss": "cpu",
        "nn.ReLU": "device",
        "nn.Sigmoid": "raises",
        "nn.Tanh": "wrong",
        "optim.SparseAdam": "untested",
    }
    assert "_ctc_loss.default" in load(tmp_path).modules["nn.CTCLoss"].through_cpu
    assert "\nnn.Tanh,wrong,simulated," in flagreg("matrix", tmp_path).stdout
    assert 'failures="2"' in (tmp_path / "junit.xml").read_text()


def test_options_for_single_ops_are_refused():
    refused = flagreg("verify", "gcu300", "--modules", "--accept")
    assert (refused.returncode, "cannot go with --modules" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda y: y * (1 + 1e-6), None),
        (lambda y: y * (1 + 1e-3), "off by"),
        (lambda y: y / 0, "infinite or NaN"),
        (lambda y: y.double(), "not torch.float32"),
    ],
)
def test_only_rounding_is_forgiven(change, found):
    reference = Reference.of(Case("exp", lambda move: {"y": move(torch.arange(4.0)).exp()}))
    mismatch = reference.mismatch({"y": change(torch.arange(4.0).exp())})
    assert mismatch is None if found is None else found in mismatch
