"""`flagreg record`, on the simulator."""

import sys

import pytest
from support import exclude, flagreg, planting

from flagreg.testing.samples import call_file, recorded

PROGRAM = """
import os, signal, time, torch
layer = torch.nn.Linear(5, 3).to("flagos")
optimiser = torch.optim.SGD(layer.parameters(), lr=0.1, foreach=False)
for step in range(3):
    layer(torch.randn(2, 7, 5).to("flagos")).tanh().sum().backward()
    optimiser.step()
x = torch.ones(300).to("flagos")
for length in range(1, 300):
    x[:length].erf()
x[:0].neg()
if not os.fork():
    x.double().abs()
    os.abort()
os.wait()
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)
"""


@pytest.mark.long
def test_every_process_is_recorded_despite_a_bad_kernel_a_crash_and_an_interruption(bare, tmp_path):
    bare.write_text(
        bare.read_text() + exclude("tanh") + exclude("abs", when='dtypes = ["float64"]')
    )
    env = planting(tmp_path, {"neg.default": "aborts_when_empty"})
    command = "--simulate", "--per-op=5", "--", sys.executable, "-c", PROGRAM
    result = flagreg("record", bare, *command, cwd=tmp_path, env=env)
    assert result.returncode == 130, result.stderr
    assert "erf.default" in result.stdout.partition("(--per-op): ")[2]

    def calls(key):
        return [str(call) for call in recorded.calls([tmp_path / "calls.jsonl"], key, 0)]

    assert calls("tanh.default") == ["tanh.default(self=float32[2, 7, 3])"]
    assert len(calls("tanh_backward.default")) == 1
    assert "add_.Tensor(self=float32[3], other=float32[3], alpha=-0.1)" in calls("add_.Tensor")
    assert calls("neg.default") == ["neg.default(self=float32[0])"]
    assert calls("abs.default") == ["abs.default(self=float64[300])"]
    assert len(calls("erf.default")) == 5


@pytest.mark.parametrize(
    ("output", "program", "status", "cause"),
    [
        ("train.py", sys.executable, 2, "train.py is not from `flagreg record`"),
        ("absent/calls.jsonl", sys.executable, 2, "cannot write"),
        ("old.jsonl", "no-such-program", 2, "cannot run"),
        ("old.jsonl", sys.executable, 1, "no process imported torch"),
    ],
)
def test_with_nothing_recorded_no_file_changes(bare, tmp_path, output, program, status, cause):
    (tmp_path / "train.py").write_text("pass")
    (old := tmp_path / "old.jsonl").write_text('{"format": 1}\n{"op": "a.b", "args": {}}')
    result = flagreg("record", bare, "-o", output, "--", program, "train.py", cwd=tmp_path)
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
    assert (call_file.keys(old), (tmp_path / "train.py").read_text()) == (["a.b"], "pass")
