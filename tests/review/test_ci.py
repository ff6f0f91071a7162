"""The parts that run in CI: annotations, the workflow and the pre-commit hook."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from support import ROOT, exclude, execute, python

pytestmark = pytest.mark.slow

WORKFLOW = ROOT / ".github" / "workflows" / "review.yml"
WITH_FLAGREG = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def test_no_torch_is_needed(git, tmp_path):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "triton", "flag_gems", "numpy"]))
        from flagreg.cli import app
        for command in sys.argv[1:]:
            assert not app(command.split(), standalone_mode=False), command
            if command.startswith("check"):
                assert {"jinja2", "ruamel.yaml", "tomlkit"}.isdisjoint(sys.modules)
    """
    results = ROOT / "tests" / "verify" / "results-format-1.json"
    (tmp_path / "results.json").write_bytes(results.read_bytes())
    (tmp_path / "list.yaml").write_text("exclude: [mm]")
    result = python(
        source,
        "check --all --format github",
        "diff --base HEAD",
        "report --results results.json",
        "import list.yaml --extends sm90",
        "export sm90 --to vllm",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr


def test_annotations_name_the_file_and_line_once(cli, manifest, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    manifest(exclude("gleu") + exclude("batch_norm_backward"), "sub/parent.toml", "../base.toml")
    manifest(name="sub/child.toml", extends="parent.toml")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.chdir(tmp_path / "sub")
    result = cli("check", "parent.toml", "child.toml", "--format", "github")
    error, warning, *verdicts = result.out.splitlines()
    assert result.status == 1
    assert error == (
        "::error file=sub/parent.toml,line=4,title=flagreg check (error)"
        "::unknown op `gleu`%0Ahelp: did you mean `gelu`?"
    )
    assert warning.startswith("::warning file=sub/parent.toml,line=9,")
    assert verdicts == ["parent.toml: 1 problem, 1 warning", "child.toml: 1 problem, 1 warning"]


def test_all_finds_every_manifest_and_nothing_else(git, cli, manifest, tmp_path):
    base = (tmp_path / "base.toml").read_text()
    files = {
        "shared.toml": "schema = 1\n" + exclude("abs"),
        "vendor.toml": 'extends = "shared.toml"\n' + base,
        "no-schema.toml": 'extends = "sm90"\n' + exclude("abs"),
        "broken.toml": 'schema = 1\nextends = "sm90',
        "ignored.toml": base,
        ".gitignore": "ignored.toml",
        "ruff.toml": 'extend = "other.toml"\nexclude = ["build"]',
        "provenance.toml": 'schema = 1\n[[change]]\npatch = "patches/1.patch"',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    manifest(name="loop.toml", extends="loop.toml")
    (tmp_path / "wide.toml").write_bytes(base.encode("utf-16")[:-1])
    lines = cli("check", "--all").out.splitlines()
    assert [line for line in lines if line.endswith(("ok", "1 problem"))] == [
        "base.toml: ok",
        "broken.toml: 1 problem",
        "loop.toml: 1 problem",
        "no-schema.toml: 1 problem",
        "vendor.toml: ok",
        "wide.toml: 1 problem",
    ]


def test_all_with_nothing_to_check_is_not_a_pass(git, cli, tmp_path):
    (tmp_path / "base.toml").unlink()
    assert cli("check", "--all").status == 2


def test_the_workflow_passes_actionlint(program):
    result = execute(program("actionlint"), WORKFLOW)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_workflows_steps_put_the_diff_in_the_summary(git, manifest, tmp_path):
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    manifest(exclude("gelu"))
    git.commit()
    summary = tmp_path / "summary.md"
    env = {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": summary, "RUNNER_TEMP": tmp_path}
    for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["review"]["steps"]:
        if step.get("run", "").startswith("flagreg"):
            result = execute("bash", "-ec", step["run"], env=WITH_FLAGREG | env, cwd=tmp_path)
            assert result.returncode == 0, result.stderr
    assert "**New exclusion with no evidence** in `my.toml`" in summary.read_text()
    assert "gelu.default" in (tmp_path / "report.html").read_text()


def test_the_review_session(git, manifest, tmp_path):
    for name in ("noxfile.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    git("switch", "--quiet", "--create", "topic")
    manifest(exclude("gelu"))
    git.commit()
    nox = (sys.executable, "-m", "nox", "--no-venv", "--no-install", "-s", "review")
    result = execute(*nox, "--", "--strict", env=WITH_FLAGREG)
    assert "2 ops leave FlagGems" in result.stdout, result.stderr
    assert result.returncode == 1
    assert list(tmp_path.glob(".nox/**/report.html"))


@pytest.mark.parametrize("file", [".pre-commit-hooks.yaml", ".pre-commit-config.yaml"])
def test_the_hook_stops_a_commit_that_breaks_a_manifest(git, manifest, tmp_path, file):
    config = yaml.safe_load((ROOT / file).read_text())
    if isinstance(config, list):  # the published hook, but with the flagreg that is installed
        config = {"repos": [{"repo": "local", "hooks": [config[0] | {"language": "system"}]}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(yaml.safe_dump(config))
    env = WITH_FLAGREG | {"PRE_COMMIT_HOME": tmp_path / ".git" / "pre-commit"}
    assert execute(sys.executable, "-m", "pre_commit", "install", env=env).returncode == 0
    manifest(exclude("gelu"))
    git.commit(env=env)
    (tmp_path / "base.toml").unlink()
    with pytest.raises(AssertionError, match=r"there is no manifest `base\.toml`"):
        git.commit(env=env)


def test_hw_tests_collects_every_hardware_test_with_only_what_it_installs():
    noxfile, tests = runpy.run_path(ROOT / "noxfile.py"), ROOT / "tests"
    ignored = [option.partition("--ignore=")[2] for option in noxfile["HARDWARE_TESTS"]]
    declared = [*noxfile["PROJECT"]["project"]["dependencies"], *noxfile["HARDWARE_TESTS_NEED"]]
    present = {Requirement(text).name.partition(".")[0] for text in declared}
    present |= {"flagreg", "numpy", "torch", "triton", *sys.stdlib_module_names}
    present |= {helper.stem for helper in tests.glob("*.py")}
    for path in tests.rglob("*.py"):
        text = path.read_text("utf-8")
        if path.parent.relative_to(ROOT).as_posix() in ignored:
            assert not re.search(r"mark\.hardware|^from targets", text, re.MULTILINE), path
        else:
            assert set(re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE)) <= present, path
