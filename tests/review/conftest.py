import os
import shutil
import sys
from collections import namedtuple

import pytest
from reported import write_results
from support import execute

from flagreg.cli import main

Result = namedtuple("Result", "status out err")

BASE = """\
schema = 1

[device]
name = "cuda"
dispatch-key = "CUDA"

[provider]
vendor = "nvidia"
arch = "hopper"
"""


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in a folder whose base.toml excludes nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    (tmp_path / "base.toml").write_text(BASE)

    def cli(*args):
        monkeypatch.setattr(sys, "argv", ["flagreg", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(int(stopped.value.code or 0), *capsys.readouterr())

    return cli


@pytest.fixture
def manifest(overlay):
    """Writes an overlay on base.toml."""
    return lambda body="", name="my.toml", extends="base.toml": overlay(body, extends, name)


@pytest.fixture
def results(tmp_path):
    return write_results(tmp_path)


@pytest.fixture
def git(cli, tmp_path, monkeypatch):
    """Runs git in that folder, which is a repository with base.toml committed on main."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def git(*args, **options):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        result = execute("git", *identity, *args, **{"cwd": tmp_path} | options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def commit(**options):
        git("add", ".")
        git("commit", "--quiet", "--allow-empty", "--message=edit", **options)

    git.commit = commit
    git("init", "--quiet", "--initial-branch=main")
    commit()
    return git


@pytest.fixture(scope="session")
def program():
    """Finds a program. Without it a test skips, unless this is CI."""

    def program(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        if found is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]} on PATH")
        return found

    return program
