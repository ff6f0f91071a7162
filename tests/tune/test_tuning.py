"""`flagreg tune`. On the simulator its steps are tested with planted sleeps."""

import json
import sys

import pytest
from support import ROOT, exclude, flagreg, planting

from flagreg.launch.settings import for_manifest
from flagreg.review.results.tune import Tuning
from flagreg.rules.check import check
from flagreg.testing.program.supervisor import Program
from flagreg.testing.proposals import writing
from flagreg.tools.tune import run, summary

PROGRAM = """
import sys, torch
x = torch.ones(4).to(sys.argv[1])
for _ in range(int(sys.argv[2])):
    x.neg_()
    x.double().abs()
assert x.tolist() == [1] * 4
"""


@pytest.mark.long
def test_survey_propose_and_trial(bare, tmp_path, monkeypatch):
    for name, value in planting(tmp_path, {"neg_.default": "dawdles"}).items():
        monkeypatch.setenv(name, value)
    when = 'when = { dtypes = ["float64"] }'
    bare.write_text(f'{bare.read_text()}[[exclude]]\nops = ["abs"]\n{when}\nreason = "Imprecise."')
    checked, result = check(bare), Tuning(manifest="bare", command=[])
    command = [sys.executable, "-c", PROGRAM, "flagos", "50"]
    program = Program(command, for_manifest(checked.manifest, simulate=True), tmp_path, tmp_path)

    run.profile(program, checked.table, result)
    worst, costs = result.ops[0], {cost.op: cost for cost in result.ops}
    assert (worst.op, worst.calls, worst.advice) == ("neg_.default", 50, "exclude")
    assert worst.signatures[0].kernel.host > 50_000 > worst.signatures[0].previous.host
    assert (costs["abs.default"].diverted, costs["abs.default"].signatures) == (50, [])

    overlay = tmp_path / "fast.toml"
    writing.write(overlay, checked, run.proposals(result))
    entry = next(e.spec for e in check(overlay).manifest.exclusions if "neg_" in e.spec.ops[0])
    assert (entry.symptom, "us on the host" in entry.reason) == ("slow", True)

    result.trial = run.time_proposal(program, overlay, repeats=1)
    assert result.trial.before[0] > result.trial.after[0] + 1
    assert summary.text(result).splitlines()[1].startswith("neg_.default")


@pytest.mark.long
@pytest.mark.parametrize(("rows", "idle"), [(9, ["linear.split-k"]), (1, [])])
def test_a_route_that_takes_no_call_is_turned_off(overlay, tmp_path, rows, idle):
    route = """
        [kernel.linear.split-k.route]
        ops = ["mm"]
        within.dims.M.max = 4
        reason = "It wins."
    """
    checked = check(overlay(exclude("mm") + route, extends="gfx950"))
    source = f"""if 1:
        import torch
        x, y = torch.ones(2, 9, 16).half().to("flagos")
        x[:{rows}] @ y.t(), x @ y.t()
    """
    settings = for_manifest(checked.manifest, simulate=True)
    program = Program([sys.executable, "-c", source], settings, tmp_path, tmp_path)
    result = Tuning(manifest="overlay", command=[])
    run.profile(program, checked.table, result)
    assert result.idle_routes == idle
    writing.write(tmp_path / "fast.toml", checked, run.proposals(result))
    tuned = check(tmp_path / "fast.toml")
    assert list(tuned.table.vendored) == ["mm.default"] * (not idle)


def test_what_cannot_be_timed_is_refused(bare, tmp_path):
    def tune(*options, command=(sys.executable, "-c", "pass")):
        result = flagreg("tune", bare, *options, "--", *command, cwd=tmp_path)
        assert result.stdout == ""
        return result.returncode, result.stderr.splitlines()[-1]

    for (status, message), expected, text in [
        (tune("--simulate"), 2, "needs real hardware"),
        (tune("--propose", bare), 2, "give them an overlay"),
        (tune("--propose", ROOT / "configs/shared/generic.toml"), 2, "give them an overlay"),
        (tune(command=["no-such-program"]), 2, "cannot run"),
        (tune(), 1, "no process imported torch"),
    ]:
        assert (status, text in message) == (expected, True), message


@pytest.mark.hardware("sm90")
def test_on_a_gpu_a_proposal_is_kept_because_it_is_faster(tmp_path):
    command = "--", sys.executable, "-c", PROGRAM, "cuda", "50"
    options = "--propose", "fast.toml", "--repeats", 2, "--json"
    env = planting(tmp_path, {"neg_.default": "dawdles"})
    result = flagreg("tune", "sm90", *options, *command, cwd=tmp_path, env=env)
    assert json.loads(result.stdout)["trial"]["faster"], result.stderr
    assert 'ops = ["neg_.default"]\nsymptom = "slow"' in (tmp_path / "fast.toml").read_text()
