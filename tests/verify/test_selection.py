import pytest
from support import exclude, execute, write_overlay

from flagreg.rules.check import check
from flagreg.tools.verify import selection


@pytest.fixture
def repository(tmp_path):
    """`top.toml` extends `base.toml`, and both are committed."""
    write_overlay(tmp_path, exclude("neg.default"), "sm90", "base.toml")
    write_overlay(tmp_path, exclude("abs.default", when="rank = 1"), "base.toml", "top.toml")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add manifests"]):
        assert execute("git", *command, cwd=tmp_path).returncode == 0
    return tmp_path


def changed(folder, revision="HEAD", name="top.toml"):
    checked = check(folder / name)
    return selection.changed(revision, checked.manifest, checked.inventory)


def test_only_a_change_in_effect_counts(repository):
    top = repository / "top.toml"
    top.write_text(
        top.read_text().replace("Gives the wrong result", "Is off by one") + "# A note\n"
    )
    assert changed(repository) == set()
    top.write_text(top.read_text().replace("rank = 1", "rank = 2"))
    assert changed(repository) == {"abs.default"}
    write_overlay(repository, "", "sm90", "base.toml")
    assert changed(repository) == {"abs.default", "neg.default"}


def test_a_new_file_or_a_change_to_the_stack_selects_everything(repository):
    write_overlay(repository, "", "top.toml", "new.toml")
    assert changed(repository, name="new.toml") is None
    write_overlay(repository, '[provider]\non-error = "raise"', "sm90", "base.toml")
    assert changed(repository) is None


def test_the_kernels_that_a_lock_lets_in_are_selected(repository):
    release = '[[release]]\nversion = "9"\nbackend = "nvidia/hopper"\n[release.kernels]\n'
    (lock := repository / "top.lock").write_text(f"format = 1\n{release}")
    assert changed(repository) is None
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["add", "."], [*identity, "commit", "-m", "Add a lock"]):
        assert execute("git", *command, cwd=repository).returncode == 0
    lock.write_text(f'{lock.read_text()}"cos.default" = "{"0" * 16}"\n')
    assert changed(repository) == {"cos.default"}


def test_an_unknown_revision_is_named(repository):
    with pytest.raises(ValueError, match="has no revision `--output=x`"):
        changed(repository, "--output=x")
