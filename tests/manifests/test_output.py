"""A full disk or a closed pipe gives one line, and leaves an existing file whole."""

import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import ROOT

from flagreg import files
from flagreg.cli import main

RESULTS = ROOT / "tests" / "verify" / "results-format-1.json"


def run(*args, **options):
    command = [sys.executable, "-u", "-m", "flagreg", *map(str, args)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_closed_pipe_costs_no_file(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = run("merge", RESULTS, "-o", tmp_path, stdout=writer)
    os.close(writer)
    assert result.stderr.splitlines()[1:] == ["flagreg: cannot write to stdout: Broken pipe"]
    assert result.returncode
    assert (tmp_path / "results.json").exists()


def test_output_that_is_cut_short_fails(tmp_path):
    with (tmp_path / "help").open("w") as file, room_for(100):
        result = run("--help", stdout=file, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert result.stderr == "flagreg: cannot write to stdout: File too large\n"
    assert result.returncode == 2


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("schema -o out", "out"),
        ("export my.toml --to vllm -o out", "out"),
        (f"merge {RESULTS} -o .", "results.json"),
    ],
)
def test_a_full_disk_leaves_the_file_whole(overlay, tmp_path, monkeypatch, capsys, command, name):
    overlay(name="my.toml")
    (tmp_path / name).write_text("earlier")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["flagreg", *command.split()])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with room_for(20), pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.endswith(f"flagreg: cannot write {name}: File too large\n")
    assert (tmp_path / name).read_text() == "earlier"
    assert not list(tmp_path.glob("*.tmp"))


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    files.replace(pipe, b"text")
    assert (os.read(reader, 9), stat.S_ISFIFO(pipe.stat().st_mode)) == (b"text", True)
    os.close(reader)


def test_a_descriptor_keeps_its_file(tmp_path):
    with (tmp_path / "log").open("w+") as file:
        files.replace(Path(f"/dev/fd/{file.fileno()}"), b"text")
        assert file.read() == "text"


def test_a_link_a_mode_and_a_long_name_are_kept(tmp_path):
    (target := tmp_path / ("x" * 255)).touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    files.replace(link, b"text")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("text", 0o600)


@pytest.mark.parametrize(("protected", "why"), [(".", "its folder is"), ("my.lock", "it is")])
def test_a_read_only_place_is_refused(overlay, tmp_path, monkeypatch, capsys, protected, why):
    def lock(*options):
        monkeypatch.setattr(sys, "argv", ["flagreg", "lock", str(manifest), *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code

    manifest, access = overlay(name="my.toml"), os.access
    assert not lock("--ops", "abs")
    before = (tmp_path / "my.lock").read_bytes()
    # Root may write anywhere, so a mode would not do.
    monkeypatch.setattr(os, "access", lambda p, how: p != tmp_path / protected and access(p, how))
    assert lock("--all") == 2
    assert f"{why} read-only" in capsys.readouterr().err
    assert (tmp_path / "my.lock").read_bytes() == before
