"""`flagreg tune`. On the simulator its steps are tested with planted sleeps and faults."""

import json
import sys

import pytest
from support import exclude, flagreg, planting

from flagreg.launch.settings import for_manifest
from flagreg.manifest.tiles import Tile
from flagreg.review.results.tune import Tuning
from flagreg.rules.check import check
from flagreg.testing.program.supervisor import Program
from flagreg.testing.proposals import writing
from flagreg.testing.rehearsal import Settings
from flagreg.tools.record.run import Recording
from flagreg.tools.tune import candidates, proposing, run, summary

PROGRAM = """
import sys, torch
x = torch.arange(1.0, 5.0).to(sys.argv[1])
for _ in range(int(sys.argv[2])):
    x.abs()
    x.neg_()
x.view(1, 1, 2, 2).cummax(3)
"""
CHIP = """schema = 1
extends = "gcu300"
[provider]
unreviewed = "register"
"""


@pytest.mark.long
def test_a_slow_kernel_and_a_wrong_one_give_way_to_portable_ones(tmp_path, monkeypatch):
    faults = {"neg_.default": "dawdles", "abs.default": "wrong_at_four"}
    for name, value in planting(tmp_path, faults).items():
        monkeypatch.setenv(name, value)
    (path := tmp_path / "chip.toml").write_text(CHIP)
    (scratch := tmp_path / "scratch").mkdir()
    checked, result, recording = check(path), Tuning(manifest="chip", command=[]), Recording()
    command = [sys.executable, "-c", PROGRAM, "flagos", "50"]
    program = Program(command, for_manifest(checked.manifest, simulate=True), tmp_path, scratch)

    recording.run(program, reaching := candidates.write_manifest(checked, scratch))
    monkeypatch.setattr(run, "_is_worth_a_search", lambda signature: signature.portable)
    (tuner := run.Tuner(Settings(str(reaching), simulate=True))).tune(
        recording.lines, 1, 60, result
    )
    worst = result.ops[0]
    assert (worst.op, worst.calls, tuner.failures) == ("neg_.default", 50, {})
    assert worst.signatures[0].kernel.host > 50_000 > worst.signatures[0].portable.host
    assert worst.signatures[0].previous is None  # the CPU is no choice
    assert summary.text(result).splitlines()[1].startswith("neg_.default")

    (overlay := tmp_path / "fast.toml").write_text(f"{CHIP}\n# Its own\n{exclude('erf')}")
    writing.write(overlay, checked, proposing.entries(result, checked))
    assert overlay.read_text().index("faster-portable") < overlay.read_text().index("# Its own")
    added = {
        e.spec.ops[0]: e.spec
        for e in check(overlay).manifest.exclusions
        if e.source.path == overlay
    }
    assert (added["neg"].symptom, added["abs.default"].symptom) == ("slow", "wrong-result")
    assert all(spec.instead[0].kernel == "portable" for spec in added.values() if spec.id)
    result.trial = run.time_proposal(program, overlay, repeats=1)
    assert result.trial.before[0] > result.trial.after[0] + 1


@pytest.mark.parametrize(
    "own",
    [
        "",
        'device = { atomics = ["int32"] }',
        "[device.tiles]\nrows = [\n  { block = [64] },  # the first try\n]",
        "[device.tiles]\nrows = [{ block = [64] }]",
        "[[device.tiles.rows]]\nblock = [64]",
    ],
)
def test_new_tiles_go_in_front_of_those_that_the_manifest_has(tmp_path, own):
    (path := tmp_path / "chip.toml").write_text(f'schema = 1\nextends = "sm90"\n{own}')
    before, row = check(path), Tile(when={"rows": {"min": 16, "max": 32}}, block=[8], warps=1)
    writing.write(path, before, [], {"rows": [(row, "3 to 2 ms")]})
    tiles = before.manifest.device.tiles
    assert check(path).manifest.device.tiles == tiles | {"rows": (row, *tiles["rows"])}
    assert ("first try" in path.read_text()) == ("first try" in own)


def test_what_cannot_be_timed_is_refused(bare, tmp_path):
    def tune(*options, command=("--", sys.executable, "-c", "pass")):
        result = flagreg("tune", bare, *options, *command, cwd=tmp_path)
        assert result.stdout == ""
        return result.returncode, result.stderr.splitlines()[-1]

    for (status, message), expected, text in [
        (tune("--simulate"), 2, "needs real hardware"),
        (tune(command=()), 2, "give a command"),
        (tune("--calls", bare), 2, "is not from `flagreg record`"),
        (tune(command=["--", "no-such-program"]), 2, "cannot run"),
        (tune(), 1, "no process imported torch"),
    ]:
        assert (status, text in message) == (expected, True), message


@pytest.mark.hardware("sm90")
def test_on_a_gpu_a_proposal_is_kept_because_it_is_faster(tmp_path):
    (tmp_path / "chip.toml").write_text(CHIP.replace("gcu300", "sm90"))
    command = "--", sys.executable, "-c", PROGRAM, "cuda", "50"
    options = "--propose", "fast.toml", "--repeats", 2, "--json", "--workers", 2
    env = planting(tmp_path, {"neg_.default": "dawdles"})
    result = flagreg("tune", "chip.toml", *options, *command, cwd=tmp_path, env=env)
    assert json.loads(result.stdout)["trial"]["faster"], result.stderr
    assert "neg_ " in (tmp_path / "fast.toml").read_text()
