"""`flagreg run`, on programs that know nothing of flagreg."""

import re
import signal
import subprocess
import sys
import textwrap

import pytest
from support import exclude, flagreg, interruptible, on_path, python

WORK = """
import torch

def work(calls=1, *rest):
    for _ in range(calls):
        assert torch.tensor([-1.0]).to("flagos").abs().item() == 1
"""


@pytest.fixture
def script(tmp_path):
    def script(source, head=WORK):
        (path := tmp_path / "program.py").write_text(head + textwrap.dedent(source))
        return path

    return script


def simulate(*command, manifest="gfx950", options=(), **more):
    return flagreg("run", manifest, "--simulate", "--report", *options, "--", *command, **more)


def calls(result):
    """The calls to `abs` in each table of the report."""
    assert result.returncode == 0, result.stderr
    return sorted(map(int, re.findall(r"^abs\.default +(\d+) +FlagGems", result.stderr, re.M)))


def test_a_program_keeps_its_arguments_output_and_status(script):
    program = script("import sys; work(); print(sys.argv[1:]); exit(7)")
    result = simulate(sys.executable, program, "-x", manifest="gcu300")
    assert (result.returncode, result.stdout) == (7, "['-x']\n")
    assert re.search(r"process \d+: gcu300 on the simulator .*1 call ran", result.stderr)


@pytest.mark.long
def test_a_program_may_reach_torch_through_flagreg(script):
    program = script("work()", head=f"from flagreg import attention\n{WORK}")
    assert calls(simulate(sys.executable, program)) == [1]


@pytest.mark.long
def test_workers_make_one_report(script):
    source = """
        import multiprocessing
        if __name__ == "__main__":
            work(1)
            for calls, method in ((2, "spawn"), (3, "fork")):
                process = multiprocessing.get_context(method).Process(target=work, args=(calls,))
                process.start()
                process.join()
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # it ends by SIGTERM
                pool.apply(work, (4,))
    """
    result = simulate(sys.executable, script(source))
    assert calls(result) == [10]
    each = sorted(map(int, re.findall(r"^process \d+: (\d+) on FlagGems", result.stderr, re.M)))
    assert each == [each[0] * turns for turns in (1, 2, 3, 4)]


@pytest.mark.long
def test_torchrun(script):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    options = ("--master-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    result = simulate(*launcher, *options, script("import os; work(int(os.environ['RANK']) + 1)"))
    assert calls(result) == [3]
    assert sorted(re.findall(r"process \d+( \(rank \d\))?", result.stderr)) == [
        " (rank 0)",
        " (rank 1)",
    ]


@pytest.mark.long
@pytest.mark.parametrize("first", ["flag_gems", "triton", "torch.nn.functional"])
def test_whichever_is_imported_first(script, first):
    program = script("work()", head=f"import {first}\n{WORK}")
    assert calls(simulate(sys.executable, program, manifest="gcu300")) == [1]


@pytest.mark.long
def test_a_relative_manifest_survives_a_change_of_folder(script, overlay, tmp_path):
    path = overlay(exclude("abs"))
    program = script("work()", head=f"import os; os.chdir('/')\n{WORK}")
    assert calls(simulate(sys.executable, program, manifest=path.name, cwd=tmp_path)) == []
    stock = simulate(sys.executable, program, manifest=path, options=["--no-exclusions"])
    assert calls(stock) == [1]


def test_sitecustomize_still_runs_and_torch_is_not_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    source = "import sys, sitecustomize as s; print(s.mark, {'torch', 'flagreg'} & {*sys.modules})"
    result = simulate(sys.executable, "-c", source, env=on_path(tmp_path))
    assert (result.returncode, result.stdout) == (1, "theirs set()\n")
    assert "never applied: no process imported torch" in result.stderr


@pytest.mark.long
def test_without_the_stack_the_program_runs_only_with_no_strict():
    command = ("--", sys.executable, "-c", "import torch; print('ran')")
    result = flagreg("run", "gcu300", "--no-strict", *command)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "gcu300 is inactive: the Triton plugin is not installed" in result.stderr
    result = flagreg("run", "gcu300", *command)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    assert "--no-strict" in result.stderr


@pytest.mark.parametrize(("options", "status"), [((), 1), (["--strict"], 1), (["--no-strict"], 0)])
def test_a_command_that_never_applies_the_manifest_fails(options, status):
    result = flagreg("run", "gcu300", *options, "--", "true")
    assert (result.returncode, "never applied" in result.stderr) == (status, True)


def test_a_program_cannot_hide_that_activation_failed():
    source = "try: import torch\nexcept SystemExit: pass"
    result = flagreg("run", "gcu300", "--", sys.executable, "-c", source)
    assert result.returncode == 1
    assert re.search(r"process \d+: cannot activate gcu300: the Triton plugin", result.stderr)


def test_an_invalid_manifest_stops_the_command(overlay):
    result = flagreg("run", overlay(exclude("gleu")), "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")


def test_a_process_that_dies_gets_no_clean_report_and_passes_no_gate(script):
    program = script("import os; os._exit(0)")
    result = simulate(sys.executable, program, options=["--max-host-calls", 9])
    assert result.returncode == 1
    assert "ended before it could report" in result.stderr


def test_a_program_that_never_reaches_the_device_passes_no_gate():
    result = flagreg("run", "gcu300", "--max-host-calls", 9, "--", "true")
    assert (result.returncode, "were not counted" in result.stderr) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(number):
    source = "import time; print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "flagreg", "run", "sm90", "--", sys.executable, "-c", source]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, start_new_session=True, preexec_fn=interruptible, **pipes
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 128 + number


@pytest.mark.long
def test_activating_while_cuda_starts_does_not_wait_for_its_own_lock():
    source = """
        import json, os, runpy, torch
        from flagreg.rules.check import check
        from flagreg.launch import parent, settings

        wanted = settings.for_manifest(check("gcu300").manifest, simulate=True)
        os.environ[settings.VARIABLE] = json.dumps(wanted | {"wait_for_cuda": True})
        torch.cuda.device_count, earlier = lambda: 1, len(torch.cuda._queued_calls)
        runpy.run_path(str(parent.BOOTSTRAP / "sitecustomize.py"), run_name="sitecustomize")
        import flagreg.review

        ((activate, _),) = torch.cuda._queued_calls[earlier:]
        with torch.cuda._initialization_lock:  # as PyTorch holds it
            activate()
        print(torch.ones(1).to("flagos").item())
    """
    assert python(source, timeout=120).stdout == "1.0\n"
