"""`flagreg diagnose` on the simulator, with programs that know nothing of flagreg."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from support import execute, flagreg, interruptible, planting

from flagreg.testing.processes import is_alive

HEAD = 'import torch\nx = torch.linspace(1, 4, 24).view(4, 6).to("flagos")\n'


@pytest.fixture
def command(bare, tmp_path):
    def command(source, *options, head=HEAD):
        (tmp_path / "program.py").write_text(head + textwrap.dedent(source))
        folder = "--output", tmp_path / "out"
        return "diagnose", bare, "--simulate", *folder, *options, "--", sys.executable, "program.py"

    return command


@pytest.fixture
def diagnose(command, tmp_path):
    def diagnose(source, *options, plants=None, **more):
        env = planting(tmp_path, plants or {})
        result = flagreg(*command(source, *options, **more), env=env, cwd=tmp_path, timeout=600)
        assert "Traceback" not in result.stderr, result.stderr
        return result, json.loads((tmp_path / "out" / "diagnosis.json").read_text())

    return diagnose


def blamed(diagnosis):
    return [(each["op"], each["symptom"], *each["when"]) for each in diagnosis["culprits"]]


@pytest.mark.long
def test_one_command_lists_a_wrong_an_aborting_and_a_hanging_op(diagnose, tmp_path):
    source = """
        x.neg(), x.abs(), x.long().bitwise_not()
        assert torch.equal(x.t().neg().cpu(), -x.cpu().t())
        x.t().isinf()
        x[:0].abs()
        x.int().bitwise_not()
    """
    plants = {
        "neg.default": "wrong_when_strided",
        "isinf.default": "calls_neg",
        "abs.default": "aborts_when_empty",
        "bitwise_not.default": "hangs_in_int32",
    }
    options = "--timeout", 6, "--propose", "fix.toml", "--variations", 0
    result, found = diagnose(source, *options, plants=plants)
    assert (result.returncode, found["problems"], found["passes"]) == (1, [], True)
    assert [culprit[:2] for culprit in blamed(found)] == [
        ("neg.default", "wrong-result"),
        ("abs.default", "abort"),
        ("bitwise_not.default", "hang"),
    ]
    assert [c[2] for c in blamed(found)[:2]] == ["{ contiguous = false }", "{ empty = true }"]
    assert [culprit["reproduces"] for culprit in found["culprits"]] == [True, True, None]
    assert [culprit["source"]["line"]["number"] for culprit in found["culprits"]] == [5, 7, 8]
    assert "program.py:7, in <module>" in result.stdout
    assert "when { contiguous = false } (untested)" in result.stdout

    run = "run", "fix.toml", "--simulate", "--strict", "--report", "--", sys.executable
    cured = flagreg(*run, "program.py", env=planting(tmp_path, plants), cwd=tmp_path)
    assert cured.returncode == 0, cured.stderr
    assert re.search(r"^abs\.default +1 +FlagGems", cured.stderr, re.M)
    assert "such as" not in (tmp_path / "fix.toml").read_text()


@pytest.mark.long
def test_a_late_fault_in_a_spawned_worker_is_pinned_on_its_op(diagnose, tmp_path):
    # A pool whose worker has died waits for ever.
    source = """
        def work():
            import torch
            x = torch.ones(3).to("flagos")
            x[0].isnan()
            x.abs()
            torch.flagos.synchronize()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(work)
    """
    plants, head = {"isnan.default": "faults_later"}, "import multiprocessing\n"
    options = "--method", "shadow", "--variations", 10, "--propose", "fix.toml"
    result, found = diagnose(source, *options, plants=plants, head=head)
    assert (blamed(found), found["problems"]) == ([("isnan.default", "abort", "{ rank = 0 }")], [])
    assert "illegal memory access" in found["culprits"][0]["detail"]
    (cause,) = found["culprits"][0]["causes"]
    assert {each["symptom"] for each in cause["inside"]} == {"abort"}
    assert (cause["outside"][0]["steps"][-1], cause["outside"][0]["symptom"]) == ("not-0-dim", None)
    assert re.search(r"outside it +\d+ pass(es)?: not-0-dim", result.stdout)
    assert "that meet the condition fail" in (tmp_path / "fix.toml").read_text()


@pytest.mark.long
def test_a_death_that_does_not_recur_blames_no_op(diagnose):
    result, found = diagnose("x.neg()", "--method=shadow", plants={"neg.default": "aborts_once"})
    assert (result.returncode, found["culprits"]) == (1, [])
    assert "did not happen again" in found["problems"][0]


@pytest.mark.long
def test_two_ops_that_fail_only_together_are_found_by_bisection(diagnose, tmp_path):
    source = """
        exact = [torch.equal(op(x).cpu(), op(x.cpu())) for op in (torch.neg, torch.relu, torch.abs)]
        x.neg()
        assert exact[0] or exact[2], "both are off"
    """
    plants = {"neg.default": "adds_a_hair", "abs.default": "adds_a_hair"}
    options = ("--repeats", 1, "--variations", 0, "--ops", "neg,relu,abs", "--propose", "fix.toml")
    result, found = diagnose(source, *options, plants=plants)
    summary = [(c["op"], c["together_with"], c["set_aside"]) for c in found["culprits"]]
    assert summary == [
        ("abs.default", ["neg.default"], True),
        ("neg.default", ["abs.default"], False),
    ]
    assert (result.returncode, found["passes"]) == (1, True)
    assert "both are off" in found["culprits"][0]["detail"]
    assert 'ops = ["abs.default"]\nsymptom' in (tmp_path / "fix.toml").read_text()
    script = (tmp_path / "out" / found["culprits"][0]["reproducer"]).read_text()
    assert "flagreg diagnose --method bisect --ops abs.default,neg.default " in script


@pytest.mark.long
def test_a_fault_of_values_is_reproduced_from_saved_ones(diagnose, tmp_path):
    options, plants = ("--method=shadow", "--save-values", 0.001), {"neg.default": "wrong_at_four"}
    _, found = diagnose("x.neg()", *options, "--variations=0", plants=plants)
    (culprit,) = found["culprits"]
    assert (culprit["op"], culprit["values_saved"]) == ("neg.default", True)
    assert culprit["reproduces"]


@pytest.mark.long
def test_a_right_program_is_clean(diagnose):
    result, found = diagnose("x.sin().sum()", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (0, found)
    assert (found["runs"], found["passes"], found["checked"]["sin.default"]) == (2, True, 1)


FLAKY = """
import pathlib
with open("runs", "a") as runs:
    runs.write(".")
exit(pathlib.Path("runs").stat().st_size % 2 == 0)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("head", "source", "options", "message"),
    [
        ("", "print('hello')", [], "no process imported torch"),
        ("", "import tochr", [], "No module named 'tochr'"),
        ("import torch\n", "torch.ones(2).neg()", [], "No call reached a FlagGems kernel"),
        (HEAD, "x.neg(); exit('no data')", [], "fails on the reference's results too"),
        (HEAD, "exit(3)", ["--method=bisect", "--repeats=1"], "fails with no op on FlagGems too"),
        (HEAD, "exit(125)", ["--method=bisect"], "cannot be tested"),
        (HEAD, FLAKY, ["--method=bisect"], "flaky, so bisection blames no op"),
    ],
    ids=["no-torch", "typo", "no-op", "own-failure", "always", "125", "flaky"],
)
def test_what_shows_nothing_is_no_clean_bill(diagnose, tmp_path, head, source, options, message):
    result, found = diagnose(source, *options, "--propose", "fix.toml", head=head)
    assert (result.returncode, found["culprits"]) == (1, [])
    assert message in found["problems"][0]
    assert result.stdout.rstrip().endswith("inconclusive")
    assert not (tmp_path / "fix.toml").exists()


@pytest.mark.long
def test_a_missing_command_and_a_missing_device(tmp_path):
    result = flagreg("diagnose", "gcu300", "--", "no-such-program", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot run `no-such-program`" in result.stderr
    result = flagreg("diagnose", "gcu300", "--", sys.executable, "-c", "import torch", cwd=tmp_path)
    assert result.returncode == 1
    assert "plugin is not installed" in " ".join(result.stdout.split())


@pytest.mark.long
def test_ctrl_c_leaves_no_process_and_keeps_what_was_found(command, tmp_path):
    source = """
        import signal, subprocess
        deaf = lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stray = subprocess.Popen(["sleep", "100"], start_new_session=True, preexec_fn=deaf)
        open("stray", "w").write(str(stray.pid))
        x.t().neg()
        x.abs()
    """
    plants = {"neg.default": "wrong_when_strided", "abs.default": "waits_to_be_interrupted"}
    words = [sys.executable, "-m", "flagreg", *map(str, command(source, "--propose", "fix.toml"))]
    env = os.environ | planting(tmp_path, plants)
    options = {"env": env, "cwd": tmp_path, "stdout": subprocess.PIPE, "preexec_fn": interruptible}
    with subprocess.Popen(words, text=True, **options) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / "waiting").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "CULPRIT neg.default" in output) == (130, True)
    assert not any(is_alive(int((tmp_path / name).read_text())) for name in ("waiting", "stray"))
    found = json.loads((tmp_path / "out" / "diagnosis.json").read_text())
    assert blamed(found) == [("neg.default", "wrong-result", "{ contiguous = false }")]
    assert not found["complete"]
    assert "contiguous = false" in (tmp_path / "fix.toml").read_text()
    cured = execute(sys.executable, tmp_path / "out" / found["culprits"][0]["reproducer"])
    assert cured.stdout == "The kernel agrees with the reference.\n"
