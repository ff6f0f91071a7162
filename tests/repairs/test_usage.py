"""`Activation.usage`, and `flagreg run --usage`."""

import json
import re
import sys

import pytest
import torch
from support import CPU_ARITHMETIC, exclude, flagreg, places

from flagreg.dispatch import accounting
from flagreg.sim import backend

DEVICE = "flagos"


def test_each_call_counts_once_where_its_arithmetic_ran(repair):
    act = repair(exclude("tanh", more='id = "mine"') + CPU_ARITHMETIC)
    before = backend.fallback_calls.total()
    x = torch.rand(4, 4).to(DEVICE)
    x.T.unsqueeze(0).half().cpu(), torch.empty_like(x), x[0, 0].item()
    x.exp().relu().tanh().polygamma(2).frexp()
    x.long().neg()
    assert places(act) == {
        ("exp.default", "provider"): 1,
        ("relu.default", "vendored", "enflame-nan-dropped"): 1,
        ("tanh.default", "cpu", "mine"): 1,
        ("polygamma.out", "cpu"): 1,
        ("frexp.Tensor_out", "cpu"): 1,
        ("neg.default", "cpu", "cpu-arithmetic"): 1,
    }
    assert backend.fallback_calls.total() - before == 3  # the patch does not go through it
    assert "1 ran in repairs, 4 left the device" in act.report().splitlines()[0]
    call = next(call for call in act.usage()["calls"] if call["op"] == "tanh.default")
    assert (call["where"], call["bytes"]) == ("host", 2 * 64)
    assert call["source"].startswith("test_usage.py:")
    assert call["seconds"] > 0


def test_counts_stop_at_close_and_need_record(repair):
    x = torch.ones(2).to(DEVICE)
    with repair() as act:
        x.mode()
    x.mode()
    assert places(act).total() == 1
    with pytest.raises(ValueError, match="record=True"):
        repair(record=False).usage()


def test_recording_is_bounded_for_a_program_that_generates_code(repair, monkeypatch):
    monkeypatch.setattr(accounting, "_MOST_SITES", 5)
    act, x = repair(), torch.ones(2).to(DEVICE)
    for number in range(30):
        eval(compile("x.mode()", f"/generated/{number}.py", "eval"), {"x": x})
    assert sorted(call["count"] for call in act.usage()["calls"]) == [1, 1, 1, 1, 1, 25]


@pytest.mark.long
def test_run_adds_up_its_processes_and_gates_on_the_sum(tmp_path):
    (program := tmp_path / "model.py").write_text(
        "import os, torch; x = torch.ones(2).to('flagos'); os.fork() and os.wait()\nx.relu().mode()"
    )

    def run(most):
        options = "--simulate", "--usage", tmp_path / "usage.json", "--max-host-calls", most
        return flagreg("run", "gcu300", *options, "--", sys.executable, program)

    passed, failed = run(2), run(1)
    assert (passed.returncode, passed.stderr, failed.returncode) == (0, "", 1)
    assert re.search(r" 2 +mode.default +model.py:2 +FlagGems has no kernel", failed.stderr)
    usage = json.loads((tmp_path / "usage.json").read_text())
    assert usage["format"] == 1
    assert [(c["op"], c["where"], c["count"]) for c in usage["calls"]] == [
        ("mode.default", "host", 2),
        ("relu.default", "device", 2),
    ]


def test_run_refuses_a_file_that_it_could_not_write_before_it_starts(tmp_path):
    result = flagreg("run", "gcu300", "--usage", tmp_path / "no" / "file", "--", "true")
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
