"""Inside a checkout, a bundled name says so if the installed copy differs."""

import shutil

import pytest
from support import ROOT, flagreg

from flagreg import FlagregWarning, ManifestError, activate
from flagreg.rules.check import check


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """Those of a second checkout, with the working directory below its root."""
    (below := tmp_path / "src" / "flagreg").mkdir(parents=True)
    monkeypatch.chdir(below)
    return shutil.copytree(ROOT / "configs", tmp_path / "configs")


def edit(path):
    path.write_text(path.read_text() + "# An edit.\n")


def test_equal_files_say_nothing_whatever_their_line_endings(configs):
    path = configs / "gcu300.toml"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    edit(configs / "sm90.toml")
    assert check("gcu300").problems == ()


@pytest.mark.parametrize("change", [edit, lambda path: path.unlink()])
@pytest.mark.parametrize("file", ["gcu300.toml", "shared/generic.toml"])
def test_each_file_of_the_chain_counts(configs, file, change):
    change(configs / file)
    (problem,) = check("gcu300").problems
    assert (problem.severity, problem.path) == ("warning", configs / file)
    assert problem.message.endswith(f"differs from it in configs/{file}")
    assert str(configs / "gcu300.toml") in problem.suggestion


def test_a_name_in_extends_counts_and_a_path_does_not(configs):
    edit(configs / "gcu300.toml")
    (configs / "my.toml").write_text('schema = 1\nextends = "gcu300"\n')
    (problem,) = check(configs / "my.toml").problems
    assert "`gcu300` is the installed copy" in problem.message
    assert check(configs / "gcu300.toml").problems == ()


def test_another_projects_configs_are_not_a_checkout(configs, monkeypatch):
    edit(configs / "gcu300.toml")
    monkeypatch.chdir(configs)
    shutil.rmtree(configs.parent / "src")
    assert check("gcu300").problems == ()


def test_a_name_that_only_the_checkout_has(configs):
    shutil.copy(configs / "sm90.toml", configs / "acme.toml")
    with pytest.raises(ManifestError, match=r"name this checkout's .*configs/acme\.toml"):
        check("acme")


def test_activation_warns(configs):
    edit(configs / "gcu300.toml")
    with pytest.warns(FlagregWarning, match="is the installed copy"):
        activate("gcu300").close()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run gcu300 -- true", "diff gcu300 gcu300"])
def test_commands_say_it_once(configs, command):
    edit(configs / "gcu300.toml")
    assert flagreg(*command.split()).stderr.count("is the installed copy") == 1
