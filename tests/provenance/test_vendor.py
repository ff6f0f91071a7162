"""`flagreg vendor` on a local repository, and what `flagreg check` says of vendor/."""

import shutil

import pytest
import tomli
from support import ROOT, execute
from typer.testing import CliRunner

from flagreg.cli import app
from flagreg.provenance import audit
from flagreg.provenance import record as records
from flagreg.rules.check import check

LINES = "".join(f"line_{n} = {n}\n" for n in range(12))
IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")


class Upstream:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "--quiet")

    def git(self, *args):
        result = execute("git", *IDENTITY, *args, cwd=self.path)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_bytes(text.encode())
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository = Upstream(tmp_path / "upstream")
    repository.first = repository.commit(
        {
            "LICENSE": "Terms.\n",
            "README.md": "Not wanted.\n",
            "src/ops/add.py": LINES,
            "src/ops/naïve name.py": "x = 1\r\n",
            "src/ops_old/add.py": "",
        }
    )
    return repository


@pytest.fixture
def folder(upstream, tmp_path):
    assert add(upstream, upstream.first, "--subdir", "src", "ops").exit_code == 0
    return tmp_path / "vendor" / "theirs"


def vendor(*args):
    return CliRunner().invoke(app, ["vendor", *map(str, args)], catch_exceptions=False)


def add(upstream, commit, *more, name="theirs"):
    origin = ("--url", upstream.path, "--commit", commit, "--licence", "Apache-2.0")
    return vendor("add", name, *origin, *more)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}


def complaints(folder):
    return [problem.message for problem in audit.root(folder.parent)]


def test_add_takes_the_files_at_that_commit_with_the_licence(upstream, tmp_path):
    upstream.commit({"src/ops/add.py": "later = 1\n"})
    assert add(upstream, upstream.first, "--subdir", "src/", "./ops").exit_code == 0
    folder = tmp_path / "vendor" / "theirs"
    record, _ = records.read(folder)
    assert list(record.files) == ["LICENSE", "ops/add.py", "ops/naïve name.py"]
    assert (record.licence, record.origin.commit) == ("Apache-2.0", upstream.first)
    assert (folder / "ops/add.py").read_text() == LINES
    assert (folder / "ops/naïve name.py").read_bytes() == b"x = 1\r\n"
    assert complaints(folder) == []
    assert "exists" in add(upstream, upstream.first).output


def test_local_changes_become_patches_and_survive_an_update(upstream, folder):
    edit(folder / "ops/add.py", "line_5 = 5", "line_5 = 'ours'")
    assert "say why with --reason" in vendor("record", "theirs").output
    assert vendor("record", "theirs", "--reason", 'Fix "five".').exit_code == 0
    (folder / "table.bin").write_bytes(bytes(range(256)))
    (folder / "ops/naïve name.py").unlink()
    assert vendor("record", "theirs", "--reason", "A table.").exit_code == 0
    edit(folder / "provenance.toml", "schema = 1", "# Reviewed.\nschema = 1")
    assert complaints(folder) == []

    # This change is inside the first patch's context, so only a three-way merge applies it.
    second = upstream.commit({"src/ops/add.py": LINES.replace("= 3", "= 33"), "src/ops/new.py": ""})
    assert vendor("update", "theirs", "--commit", second).exit_code == 0
    record, source = records.read(folder)
    assert (folder / "ops/add.py").read_text() == LINES.replace("= 3", "= 33").replace(
        "= 5", "= 'ours'"
    )
    assert (folder / "table.bin").read_bytes() == bytes(range(256))
    assert {"ops/new.py", "ops/naïve name.py"} & record.files.keys() == {"ops/new.py"}
    assert [(change.patch, change.reason) for change in record.change] == [
        ("patches/0001-fix-five.patch", 'Fix "five".'),
        ("patches/0002-a-table.patch", "A table."),
    ]
    assert (record.origin.commit, source.text[:11]) == (second, "# Reviewed.")
    before = snapshot(folder)
    assert vendor("record", "theirs").exit_code == 0
    assert (snapshot(folder), complaints(folder)) == (before, [])


def test_a_patch_that_upstream_has_taken_is_removed(upstream, folder):
    edit(folder / "ops/add.py", "= 5", "= 55")
    vendor("record", "theirs", "--reason", "Fix five.")
    taken = upstream.commit({"src/ops/add.py": LINES.replace("= 5", "= 55")})
    assert (
        "0001-fix-five.patch is upstream now"
        in vendor("update", "theirs", "--commit", taken).output
    )
    assert (records.read(folder)[0].change, complaints(folder)) == ((), [])


def test_an_update_never_loses_work(upstream, folder):
    clashing = upstream.commit({"src/ops/add.py": LINES.replace("= 5", "= 'theirs'")})
    edit(folder / "ops/add.py", "= 5", "= 'ours'")
    for complaint in ("would lose work", "does not apply"):
        before, result = snapshot(folder), vendor("update", "theirs", "--commit", clashing)
        assert (result.exit_code, snapshot(folder)) == (1, before)
        assert complaint in result.output
        vendor("record", "theirs", "--reason", "Ours.")
    assert "has no patch" in vendor("update", "theirs", "--commit", clashing, "--drop", "x").output
    vendor("update", "theirs", "--commit", clashing, "--drop", "patches/0001-ours.patch")
    assert "'theirs'" in (folder / "ops/add.py").read_text()
    assert complaints(folder) == []


def test_an_edit_that_was_hashed_by_hand_is_not_lost_either(upstream, folder):
    path = folder / "ops/add.py"
    old = records.digest(path.read_bytes())
    path.write_text("ours = 1\n")
    edit(folder / "provenance.toml", old, records.digest(path.read_bytes()))
    assert "not its origin plus" in vendor("update", "theirs", "--commit", upstream.first).output


@pytest.mark.parametrize(
    ("change", "status", "complaint"),
    [
        ({"name": "../out"}, 2, "cannot be a folder"),
        ({"name": "/tmp"}, 2, "cannot be a folder"),
        ({"more": ["../upstream"]}, 2, "not a path inside"),
        ({"more": ["--subdir", "/etc"]}, 2, "not a path inside"),
        ({"more": ["src/nothing"]}, 1, "no files under `src/nothing`"),
        ({"commit": "main"}, 2, "not a full commit"),
        ({"commit": "abcdef1"}, 2, "not a full commit"),
        ({"commit": "1" * 40}, 1, "has no commit"),
        ({"more": ["--url", "no-such-repository"]}, 1, "cannot fetch"),
        ({"more": ["--url=--upload-pack=touch ran"]}, 1, "cannot fetch"),
        ({"more": ["--url", "https://me:secret@example.invalid/x"]}, 2, "credentials"),
        ({"more": ["--licence", " "]}, 2, "cannot be empty"),
    ],
    ids=str,
)
def test_bad_input_writes_nothing(upstream, tmp_path, change, status, complaint):
    commit, name = change.get("commit", upstream.first), change.get("name", "theirs")
    result = add(upstream, commit, *change.get("more", ()), name=name)
    assert (result.exit_code, complaint in result.output) == (status, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["upstream"]


def test_upstream_cannot_write_outside_the_folder(upstream, tmp_path):
    (upstream.path / "link").symlink_to("../../outside")
    assert "is a link" in add(upstream, upstream.commit({})).output
    assert (
        "record's place" in add(upstream, upstream.commit({"link": None, "patches/a": ""})).output
    )

    def make_tree(line):
        command = 'printf "%s\\n" "$1" | git mktree'
        return execute("sh", "-c", command, "-", line, cwd=upstream.path).stdout.strip()

    tree = make_tree(f"040000 tree {upstream.git('rev-parse', 'HEAD:src')}\t..")
    upstream.git("branch", "crafted", commit := upstream.git("commit-tree", tree, "-m", "up"))
    assert "stays inside vendor/" in add(upstream, commit).output
    assert [path.name for path in tmp_path.iterdir()] == ["upstream"]


DAMAGE = {
    "`ops/add.py` has changed since": lambda at: edit(at / "ops/add.py", "= 5", "= 6"),
    "changed its line endings": lambda at: (at / "LICENSE").write_bytes(b"Terms.\r\n"),
    "`ops/add.py` is missing": lambda at: (at / "ops/add.py").unlink(),
    "`ops/.extra` is not listed": lambda at: (at / "ops/.extra").touch(),
    "`ops/up` is not a plain file": lambda at: (at / "ops/up").symlink_to(at.parents[1]),
    "has no provenance.toml": lambda at: (at.parent / "other").mkdir(),
    "no record covers": lambda at: (at.parent / "loose.py").touch(),
    "not a path inside": lambda at: edit(at / "provenance.toml", "LICENSE =", '"../LICENSE" ='),
    "unknown key `license`": lambda at: edit(at / "provenance.toml", "licence", "license"),
    "schema 2 is newer": lambda at: edit(at / "provenance.toml", "schema = 1", "schema = 2"),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_check_fails_on_damage(folder, overlay, complaint):
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__" / "add.cpython-311.pyc").touch()
    path = overlay()
    assert check(path).problems == ()
    DAMAGE[complaint](folder)
    for args in (["check"], ["check", str(path)]):
        result = CliRunner().invoke(app, args)
        assert (result.exit_code, complaint in result.output) == (1, True), result.output


def test_another_tools_vendor_folder_is_left_alone(tmp_path, overlay):
    (tmp_path / "vendor" / "golang.org").mkdir(parents=True)
    assert check(overlay()).problems == ()


def test_files_written_in_place_are_recorded_and_hashed_again(upstream, tmp_path):
    (folder := tmp_path / "vendor" / "mine").mkdir(parents=True)
    (folder / "kernel.py").write_text("x = 1\n")
    assert "--origin is needed" in vendor("record", "mine").output
    assert vendor("record", "mine", "--origin", "Ours.", "--license", "MIT").exit_code == 0
    (folder / "kernel.py").write_text("x = 2\n")
    assert complaints(folder) == ["`kernel.py` has changed since it was recorded"]
    assert vendor("record", "mine").exit_code == 0
    assert complaints(folder) == []
    assert "no upstream" in vendor("update", "mine", "--commit", upstream.first).output


@pytest.mark.slow
def test_an_unrecorded_change_warns_at_activation(activate, tmp_path):
    shutil.copytree(ROOT / "vendor" / "split_k", tmp_path / "vendor" / "split_k")
    edit(tmp_path / "vendor/split_k/launch.py", "_MOST_SPLITS = 8", "_MOST_SPLITS = 4")
    with pytest.warns(UserWarning, match="`launch.py` has changed"):
        assert activate().active


@pytest.mark.parametrize("name", ["gluon_attention", "split_k"])
def test_ours_say_who_wrote_them_and_cite_the_algorithm(name):
    origin = tomli.loads((ROOT / "vendor" / name / records.NAME).read_text())["origin"]
    assert origin["statement"].startswith("Written for flagreg")
    assert origin["cites"]


def test_format_1_opens():
    record, _ = records.read(ROOT / "tests" / "provenance" / "format-1")
    assert (record.origin.subdir, record.origin.paths, len(record.files)) == ("src", ("ops",), 2)
    assert record.change[0].reason == "Mask the last block."
