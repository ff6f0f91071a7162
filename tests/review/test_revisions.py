"""`flagreg diff --base REV`, in real repositories."""

import json
import shutil

import pytest
from support import ROOT, exclude

from flagreg.rules import inventory

BODY = exclude("gelu", more='id = "gelu"') + exclude("abs", more='id = "abs"')
KERNEL = '[kernel.attention.mine]\nentry = "mine.attention:forward"\n'


@pytest.fixture
def since(cli):
    def since(*args, base="HEAD", status=0):
        result = cli("diff", "--base", base, "--json", *args)
        assert (result.status, result.err) == (status, "")
        return {each["name"]: each for each in json.loads(result.out)["comparisons"]}

    return since


def states(found):
    return {name: each["state"] for name, each in found.items()}


def kinds(comparison):
    return [change["kind"] for change in comparison["changes"]]


def test_a_shared_files_edit_reaches_the_manifests_that_extend_it(git, since, tmp_path):
    (tmp_path / "shared").mkdir()
    (shared := tmp_path / "shared" / "generic.toml").write_text("schema = 1\n" + exclude("abs"))
    base = (tmp_path / "base.toml").read_text()
    (tmp_path / "a.toml").write_text('extends = "shared/generic.toml"\n' + base)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "other"\n')
    git.commit()
    assert states(since()) == {"a.toml": "unchanged", "base.toml": "unchanged"}

    shared.write_text(shared.read_text() + exclude("gelu"))
    (change,) = since()["a.toml"]["changes"]
    assert (change["kind"], change["added"][0]["inherited"]) == ("leaves", True)
    assert change["added"][0]["origin"].startswith("generic.toml:")
    assert states(since(shared)) == {"a.toml": "changed"}


def test_changing_extends(git, since, manifest):
    manifest(BODY, "parent.toml")
    manifest(extends="parent.toml")
    git.commit()
    manifest(extends="base.toml")
    fates = {c["removed"][0]["fate"] for c in since("my.toml")["my.toml"]["changes"]}
    assert fates == {"no longer inherited"}


def test_new_deleted_and_renamed_manifests(git, since, manifest, tmp_path, cli):
    manifest(BODY, "before.toml")
    (tmp_path / "gone.toml").write_text((tmp_path / "base.toml").read_text())
    git.commit()
    (tmp_path / "gone.toml").unlink()
    (tmp_path / "before.toml").rename(tmp_path / "after.toml")
    manifest(exclude("frac"), "fresh.toml", extends="after.toml")
    found = since()
    assert states(found) == {
        "after.toml": "unchanged",
        "base.toml": "unchanged",
        "fresh.toml": "added",
        "gone.toml": "deleted",
    }
    assert found["after.toml"]["renamed_from"] == "before.toml"
    assert [change["ops"] for change in found["fresh.toml"]["changes"]] == [["frac"]]
    assert states(since("gone.toml")) == {"gone.toml": "deleted"}
    for form in ("text", "markdown"):
        text = cli("diff", "--base", "HEAD", "--format", form).out.lower()
        assert "renamed from before.toml" in text
        assert "deleted; it had 424 ops on flaggems" in text

    manifest(BODY.replace('"abs"]', '"abs.default"]'), "after.toml")
    assert kinds(since()["after.toml"]) == ["rejoins"]


def test_a_new_manifest_with_no_parent_is_shown_whole(git, since, tmp_path):
    (tmp_path / "acme.toml").write_text((tmp_path / "base.toml").read_text() + exclude("gelu"))
    assert kinds(since()["acme.toml"]) == ["leaves", "device", "provider"]


def test_only_the_branchs_own_changes_count(git, since, manifest, cli):
    git("branch", "topic")
    manifest(exclude("abs"), "on-main.toml")
    git.commit()
    git("switch", "--quiet", "topic")
    manifest(exclude("gelu"))
    git.commit()
    assert states(since(base="main")) == {"base.toml": "unchanged", "my.toml": "added"}
    assert "where this branch left main" in cli("diff", "--base", "main", "--json").out


def test_an_invalid_manifest_fails_and_the_others_are_still_compared(git, since, manifest):
    path = manifest(BODY)
    git.commit()
    for text in (path.read_text().replace("gelu", "gleu"), "past recognising"):
        path.write_text(text)
        found = since(status=1)
        assert states(found) == {"base.toml": "unchanged", "my.toml": "invalid"}
        assert found["my.toml"]["problems"][0].startswith("my.toml:")


def test_mending_a_manifest_that_did_not_load(git, since, manifest):
    manifest(BODY + "[oops")
    git.commit()
    manifest(BODY)
    found = since()["my.toml"]
    assert (found["state"], kinds(found)) == ("changed", ["leaves", "leaves"])
    assert "did not load before" in found["note"]


def test_a_manifests_inventory_is_read_at_the_revision(git, since, manifest, tmp_path):
    shutil.copy(inventory.BUNDLED, path := tmp_path / "ops.json")
    manifest('[provider]\ninventory = "ops.json"')
    git.commit()
    data = json.loads(path.read_text())
    data["tables"]["nvidia/hopper"]["frac.default"] = {"kernel": "flag_gems.ops.frac:frac"}
    path.write_text(json.dumps(data))
    assert kinds(since()["my.toml"]) == ["newly-registered"]


def test_parents_that_git_does_not_hold_are_taken_as_they_are(
    git, since, manifest, tmp_path, tmp_path_factory
):
    outside = tmp_path_factory.mktemp("outside")
    shutil.copy(tmp_path / "base.toml", outside)
    (tmp_path / ".gitignore").write_text("ignored.toml\n")
    manifest(BODY, "ignored.toml")
    manifest(name="a.toml", extends=f"../{outside.name}/base.toml")
    manifest(name="b.toml", extends="ignored.toml")
    (tmp_path / "c.toml").write_text('schema = 1\nextends = "sm90"\n')
    git.commit()
    assert states(since()) == dict.fromkeys(
        ["a.toml", "b.toml", "base.toml", "c.toml"], "unchanged"
    )


def test_it_works_from_a_subfolder_and_with_a_dash_in_front(
    git, since, manifest, tmp_path, monkeypatch
):
    (tmp_path / "sub").mkdir()
    manifest(name="sub/-p é.toml", extends="../base.toml")
    git.commit()
    manifest(BODY, name="sub/-p é.toml", extends="../base.toml")
    monkeypatch.chdir(tmp_path / "sub")
    assert states(since("--", "-p é.toml")) == {"sub/-p é.toml": "changed"}


@pytest.mark.parametrize("revision", ["nothing", "--output=made", "-h", "", "HEAD:base.toml"])
def test_a_revision_that_is_missing_or_looks_like_an_option(git, cli, tmp_path, revision):
    result = cli("diff", f"--base={revision}")
    assert result.status == 2
    assert f"has no revision `{revision}`" in result.err
    assert not list(tmp_path.glob("made*"))


def test_a_shallow_clone_says_what_to_do(git, cli, tmp_path, monkeypatch):
    git.commit()
    git("clone", "--quiet", "--depth=1", tmp_path.as_uri(), "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert "fetch-depth: 0" in cli("diff", "--base", "HEAD~1").err


def test_a_manifest_that_never_was(git, cli):
    result = cli("diff", "--base", "HEAD", "never.toml")
    assert result.status == 2
    assert "never.toml, then or now" in result.err


@pytest.mark.parametrize("name", ["my.toml", "vendor/mine"])
def test_vendored_files(git, since, cli, manifest, tmp_path, name):
    (folder := tmp_path / "vendor" / "mine").mkdir(parents=True)
    (folder / "attention.py").write_text("def forward(): ...\n")
    (folder / "old.py").write_text("")
    assert cli("vendor", "record", "mine", "--origin", "Ours.", "--licence", "MIT").status == 0
    manifest(KERNEL if name == "my.toml" else "")
    git.commit()
    assert "changed" not in states(since()).values()

    (folder / "attention.py").write_text("BLOCK = 64\ndef forward(): ...\n")
    (folder / "old.py").unlink()
    assert since()[name]["changes"][0]["callouts"] == ["vendored file not recorded"]
    record = folder / "provenance.toml"
    record.write_text(record.read_text().replace("MIT", "0BSD"))
    assert cli("vendor", "record", "mine").status == 0
    found = since()
    assert [key for key, state in states(found).items() if state == "changed"] == [name]
    (change,) = found[name]["changes"]
    assert change["callouts"] == []
    assert [fact["text"] for fact in change["before"] + change["after"]] == [
        "licence: MIT",
        "file old.py",
        "licence: 0BSD",
        "file attention.py is edited: 1 line added, 0 removed",
    ]


@pytest.mark.parametrize("named", [(), ("torch-gcu",), ("configs/torch-gcu.toml",)])
def test_an_edit_in_a_checkout_reaches_what_extends_its_bundled_name(cli, git, tmp_path, named):
    (tmp_path / "src" / "flagreg").mkdir(parents=True)
    path = shutil.copytree(ROOT / "configs", tmp_path / "configs") / "gcu300.toml"
    for other in (*path.parent.glob("sm90*"), *path.parent.glob("gfx950*")):
        other.unlink()
    git("add", ".")
    git("commit", "-m", "A checkout")
    path.write_text(path.read_text() + exclude("sin", more='instead = [{ kernel = "portable" }]'))
    found = json.loads(cli("diff", "--base", "main", *named, "--json").out)["comparisons"]
    (changes,) = [each["changes"] for each in found if each["name"] == "configs/torch-gcu.toml"]
    assert any("sin.default" in change["ops"] for change in changes)
