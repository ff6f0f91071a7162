"""`flagreg verify` on the simulator, with real workers."""

import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
import tomlkit
from fault_kinds import check_every_kind
from support import ROOT, exclude, execute, flagreg, forked, interruptible, planting, python


@pytest.fixture
def bare(bare):
    """It excludes FlagGems' own faults in the ops used here, so that only planted ones show."""
    stock = [
        (["abs", "neg", "isnan", "isinf", "logical_not", "sin"], 'dtypes = ["complex"]'),
        (["copy"], "lazy-bits = true"),
        (["sin"], 'dtypes = ["float64"]'),
        (["neg"], 'dtypes = ["bool"]'),
    ]
    entries = (exclude(*ops, when=w, more=f'id = "stock-{n}"') for n, (ops, w) in enumerate(stock))
    bare.write_text(bare.read_text() + "".join(entries))
    return bare


def standings(results):
    found = results["exclusions"].items()
    return {label: e["status"] for label, e in found if not label.startswith("stock-")}


def verify(manifest, folder, *options, env=None, workers=1):
    """Each further worker costs seconds to start."""
    where = ("--simulate", "--workers", workers, "-o", folder / "out")
    result = flagreg("verify", manifest, *where, *options, env=env)
    assert "Traceback" not in result.stderr, result.stderr
    return result, json.loads((folder / "out" / "results.json").read_text())


def blamed(results):
    return {(f["op"], f["symptom"], *f["kinds"]) for f in results["findings"]}


@pytest.mark.long
def test_each_planted_fault_is_blamed_on_its_own_op(bare, tmp_path):
    plants = {
        "neg.default": "wrong_when_strided",
        "abs.default": "aborts_when_empty",
        "bitwise_not.default": "hangs_in_int32",
        "isnan.default": "faults_later",
        "isinf.default": "calls_neg",
    }
    env = planting(tmp_path, plants)
    ops = ",".join([*plants, "logical_not.default"])
    result, results = verify(bare, tmp_path, "--ops", ops, "--timeout", 10, env=env, workers=2)

    assert result.returncode == 1
    found = blamed(results)
    assert {finding[:2] for finding in found} == {
        ("neg.default", "wrong-result"),
        ("abs.default", "abort"),
        ("bitwise_not.default", "hang"),
        ("isnan.default", "abort"),
    }
    assert {
        ("neg.default", "wrong-result", "transposed"),
        ("abs.default", "abort", "empty"),
    } <= found
    assert results["ops"]["logical_not.default"]["status"] == "passed"
    assert results["incidents"] == []
    assert "illegal memory access" in result.stdout
    assert "the simulator" in result.stdout.splitlines()[-2] + result.stdout.splitlines()[-1]

    suite = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == (str(6 + len(results["exclusions"])), "4")

    for name, status in (("neg.default-1.py", 1), ("abs.default-1.py", -signal.SIGABRT)):
        assert (
            execute(sys.executable, tmp_path / "out/reproducers" / name, env=env).returncode
            == status
        )
    cured = execute(sys.executable, tmp_path / "out/reproducers/neg.default-1.py")
    assert (cured.returncode, cured.stdout) == (0, "The kernel agrees with the reference.\n")


@pytest.mark.long
def test_an_op_is_tuned_afresh_though_another_has_run_its_kernel(bare, tmp_path):
    plants = dict.fromkeys(["neg.default", "neg_.default"], "shares_a_tuned_kernel")
    _, results = verify(bare, tmp_path, "--ops", ",".join(plants), env=planting(tmp_path, plants))
    assert results["ops"]["neg.default"]["status"] == "passed"
    assert ("neg_.default", "wrong-result") in blamed(results)


@pytest.mark.long
def test_a_death_that_does_not_recur_blames_no_op_and_is_not_clean(bare, tmp_path):
    env = planting(tmp_path, {"neg.default": "aborts_once"})
    result, results = verify(bare, tmp_path, "--ops", "neg.default", env=env)
    assert (result.returncode, results["findings"]) == (1, [])
    assert "but not when it ran again" in results["incidents"][0]


@pytest.mark.long
def test_a_proposal_is_narrow_and_cures_the_findings(bare, tmp_path):
    env = planting(tmp_path, {"neg.default": "wrong_when_strided"})
    proposal = tmp_path / "proposed.toml"
    result, _ = verify(bare, tmp_path, "--ops", "neg", "--propose", proposal, env=env)
    assert "round 1: testing the conditions for 1 op on fresh samples" in result.stderr
    text = proposal.read_text()
    assert 'ops = ["neg.default"]\nwhen = { contiguous = false }' in text
    assert 'instead = ["normalise"]' in text
    assert 'status = "simulated"' in text
    assert flagreg("check", proposal).returncode == 0

    result, results = verify(proposal, tmp_path, "--ops", "neg", "--seed", 7, env=env)
    assert result.returncode == 0
    assert results["ops"]["neg.default"]["ordinary"] == "float32"
    assert results["ops"]["neg.default"]["repaired"] > 0
    assert list(standings(results).values()) == ["still fails"]


def test_accepting_a_kernel_records_what_it_passed_and_keeps_the_rest_from_it(bare, tmp_path):
    bare.write_text(bare.read_text().partition("[[exclude]]")[0])
    env = planting(tmp_path, {"neg.default": "wrong_when_strided"})
    ops = ("--ops", "neg.default", "--no-compile")
    result, results = verify(bare, tmp_path, *ops, "--accept", env=env)
    assert (result.returncode, results["findings"]) == (0, []), result.stdout
    (release,) = tomlkit.loads(bare.with_suffix(".lock").read_text())["release"]
    passed, failed = (release["envelopes"]["neg.default"][k].split() for k in ("passed", "failed"))
    assert ({"float32", "int32", "empty"} <= set(passed), "strided" in failed) == (True, True)

    program = """
        import sys, torch, flagreg
        act, x = flagreg.activate(sys.argv[1], simulate=True, record=True), torch.randn(3, 5)
        assert torch.equal(x.to(act.device).neg().cpu(), -x)
        assert torch.equal(x.to(act.device).t().neg().cpu(), -x.t())
        print(act.stats()["neg.default"]["diverted"])
    """
    ran = python(program, bare, env=env)
    assert ran.stdout == "1\n", ran.stderr


@pytest.mark.long
def test_a_wrong_repair_is_a_finding_with_a_reproducer(bare, tmp_path):
    (folder := tmp_path / "vendor" / "mine").mkdir(parents=True)
    (folder / "fix.py").write_text("def neg(x): return x.clone()")
    entry = exclude("neg.default", more='instead = [{ kernel = "fix" }]')
    bare.write_text(f'{bare.read_text()}{entry}[aten-kernel.fix]\nentry = "mine.fix:neg"\n')
    result, results = verify(bare, tmp_path, "--ops", "neg.default")
    assert (result.returncode, ("neg.default", "wrong-result") in blamed(results)) == (1, True)
    assert "exclusions=True" in results["findings"][0]["reproducer"]


@pytest.mark.long
def test_only_a_simulated_defect_is_retired_on_the_simulator(bare, tmp_path):
    simulated = 'evidence = { status = "simulated", where = "the simulator" }'
    bare.write_text(
        bare.read_text()
        + exclude("neg.default", more=f'id = "stale"\n{simulated}')
        + exclude("abs.default", more='id = "hardware"')
        + exclude("isnan", more=f'id = "slow"\nsymptom = "slow"\n{simulated}')
    )
    result, results = verify(bare, tmp_path, "--ops", "neg.default,abs.default,isnan")
    assert standings(results) == {
        "stale": "no longer fails here",
        "hardware": "cannot be checked here",
        "slow": "cannot be checked here",
    }
    assert {op["status"] for op in results["ops"].values()} == {"excluded"}
    assert result.returncode == 0


def test_untested_is_not_passed(bare, tmp_path):
    result, results = verify(bare, tmp_path, "--ops", "max_pool2d_backward,fmod")
    assert "`fmod` gets no FlagGems kernel here" in result.stderr
    status = results["ops"]["max_pool2d_backward.default"]["status"]
    assert (result.returncode, status) == (1, "untested")
    assert "UNTESTED max_pool2d_backward.default: " in result.stdout


@pytest.mark.long
def test_own_calls_scratch_memory_and_thin_coverage(bare, tmp_path):
    plants = {
        "abs.default": "wrong_at_width_37",
        "neg.default": "overruns_its_scratch",
        "sin.default": "not_simulated_in_float16",
    }
    call = {"op": "abs.default", "args": {"self": {"dtype": "float32", "shape": [2, 37]}}}
    (calls := tmp_path / "calls.jsonl").write_text(f'{{"format": 1}}\n{json.dumps(call)}\n')
    options = "--ops", ",".join(plants), "--calls", calls
    result, results = verify(bare, tmp_path, *options, env=planting(tmp_path, plants))

    assert {f for f in blamed(results) if f[0] != "neg.default"} == {
        ("abs.default", "wrong-result", "program")
    }
    overruns = {f["op"] for f in results["findings"] if "past the end of its own" in f["detail"]}
    assert overruns == {"neg.default"}
    dtypes = results["ops"]["sin.default"]["dtypes"]
    assert [name for name, each in dtypes.items() if each["thin"]] == ["float16"]
    assert "THIN, by calls judged: sin.default (float16 0 of " in result.stdout


@pytest.mark.long
def test_a_revision_with_no_change_says_that_nothing_was_tested(bare, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add a manifest"]):
        assert execute("git", *command, cwd=tmp_path).returncode == 0
    result, results = verify(bare, tmp_path, "--since", "HEAD")
    assert (result.returncode, results["ops"]) == (0, {})
    assert "no op was tested: none is routed differently than at HEAD" in result.stderr


@pytest.mark.long
def test_an_interrupted_run_leaves_no_worker_and_resumes(bare, tmp_path):
    env = planting(tmp_path, {"abs.default": "counted", "neg.default": "waits_to_be_interrupted"})
    options = ["--ops", "abs.default,neg.default", "--workers", "1"]
    command = [
        sys.executable,
        "-m",
        "flagreg",
        "verify",
        bare,
        "--simulate",
        "-o",
        tmp_path / "out",
    ]
    process = subprocess.Popen(
        [*command, *options], env=os.environ | env, stderr=subprocess.PIPE, preexec_fn=interruptible
    )
    waiting, deadline = tmp_path / "waiting", time.monotonic() + 120
    while not (waiting.exists() and waiting.read_text()) and time.monotonic() < deadline:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert b"add --resume" in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert not psutil.pid_exists(int(waiting.read_text()))
    partial = json.loads((tmp_path / "out/results.json").read_text())
    assert (partial["complete"], list(partial["ops"])) == (False, ["abs.default"])

    calls = (tmp_path / "calls").read_text()
    result, results = verify(bare, tmp_path, *options, "--resume", env=env)
    assert (result.returncode, results["complete"], len(results["ops"])) == (0, True, 2)
    assert (tmp_path / "calls").read_text() == calls


@pytest.mark.long
def test_shards_merge_into_the_whole(bare, tmp_path):
    for shard in (1, 2):
        options = ["--ops", "neg,abs.default", "--shard", f"{shard}/2"]
        verify(bare, tmp_path / str(shard), *options)
    merged = flagreg("merge", tmp_path / "1/out", tmp_path / "2/out/results.json", "--json")
    assert merged.returncode == 0
    assert list(json.loads(merged.stdout)["ops"]) == ["abs.default", "neg.default", "neg_.default"]
    alone = flagreg("merge", tmp_path / "1/out")
    assert (alone.returncode, alone.stderr) == (2, "flagreg: shard 2/2 is missing\n")


MODELS = ["--defect", "float-modulo", "--defect", "int64-fill", "--defect", "zero-stride"]
REPORTED = "remainder.Tensor,fill_.Scalar,conv2d.default"


@pytest.mark.long
def test_the_gcu300_defect_models_are_found(tmp_path):
    _, results = verify("gcu300", tmp_path, *MODELS, "--ops", REPORTED, "--no-exclusions")
    findings = results["findings"]
    assert ("remainder.Tensor", "wrong-result", "exact-multiples") in blamed(results)
    assert any((f["op"], f["dtype"], f["kinds"]) == ("fill_.Scalar", "int64", []) for f in findings)
    assert any(f["symptom"] == "abort" and "zero-stride" in f["detail"] for f in findings)
    assert "float-modulo" in results["ops"]["remainder.Tensor"]["asks_for"]
    assert "float-modulo" not in results["ops"]["fill_.Scalar"]["asks_for"]


@pytest.mark.long
def test_gcu300_keeps_clear_of_them_and_its_probes_see_them(tmp_path):
    result, results = verify("gcu300", tmp_path, *MODELS, "--ops", f"{REPORTED},gelu.default")
    assert result.returncode == 0, result.stdout
    standing = standings(results)
    assert standing["float-modulo"] == standing["int64-fill"] == "still fails"


@forked
def test_each_kind_of_fault_gives_the_right_value_on_simulated_sm90():
    check_every_kind("sm90", simulate=True)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--ops", "gelu,sort_stable"], 2, "write `sort.stable`"),
        (["--ops", ","], 2, "names no op"),
        (["--kinds", "nan", "--accept"], 2, "cannot go with --kinds"),
        (["--shard", "3/2"], 2, "--shard takes I/N"),
        (["--defect", "float-modulo"], 2, "--defect needs --simulate"),
        (["--propose", "no/such/folder.toml"], 2, "its folder does not exist"),
        (["--ops", "gelu"], 1, "the Triton plugin is not installed"),
    ],
)
def test_mistakes_are_named(tmp_path, options, status, message):
    result = flagreg("verify", "gcu300", *options, cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert message in result.stderr


def hw_tests(folder, *arguments):
    nox = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "-s", "hw-tests", "--"]
    return execute(*nox, *arguments, cwd=folder)


@pytest.mark.long
def test_hw_tests_says_first_and_last_that_it_is_simulating(tmp_path):
    result = hw_tests(tmp_path, "gcu300", "--ops", "neg.default")
    lines = [
        line for line in result.stderr.splitlines() if "SIMULATOR" in line or "flagreg" in line
    ]
    assert result.returncode == 0, result.stderr
    assert "SIMULATOR" in lines[0]
    assert "SIMULATOR" in lines[-1]


def test_hw_tests_can_require_hardware(tmp_path):
    result = hw_tests(tmp_path, "gcu300", "--require-hardware")
    assert result.returncode == 1
    assert "there is no accelerator: gcu300: the Triton plugin is not" in result.stderr


@pytest.mark.long
def test_the_scan_names_what_the_compiler_lacks(overlay, bare, tmp_path):
    device = '[device]\nlibdevice = ["erf"]\ncompiler-cannot = ["64-bit-arguments"]'
    manifest = overlay(device, extends=str(bare))
    done, results = verify(manifest, tmp_path, "--ops", "tanh.default,erf.default,argmax.default")
    asks_for = {key: result["asks_for"] for key, result in results["ops"].items()}
    assert "libdevice.tanh" in asks_for["tanh.default"]
    assert "libdevice.erf" not in asks_for["erf.default"]
    assert "64-bit-arguments" in asks_for["argmax.default"]
    assert "advisory: the compiler cannot do libdevice.tanh" in done.stdout
