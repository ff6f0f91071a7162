"""What a lock keeps off, and the commands that use it. An upgrade here is an edited inventory."""

import json
import sys
from pathlib import Path

import pytest
from support import drop, exclude, on_path, python

import flagreg
from flagreg.cli import main
from flagreg.manifest import loading
from flagreg.rules import inventory
from flagreg.rules.check import check

BACKEND = "enflame/gcu300"
CHANGED = "0123456789abcdef"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def cli(*args):
        monkeypatch.setattr(sys, "argv", ["flagreg", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return int(stopped.value.code or 0), out, " ".join(err.split())

    return cli


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    """Three kernels change, one is new, and the vendor gains its own `vdot`."""
    data = json.loads(inventory.BUNDLED.read_text())
    rows = data["tables"][BACKEND]
    data["tables"] = {BACKEND: rows}
    data["versions"]["flag_gems"], data["source"] = "5.1", CHANGED
    rows["frac.default"] = {"kernel": "flag_gems.ops.frac:frac"}
    rows["vdot.default"]["vendor"] = True
    for name in ("neg", "abs", "sort", "frac", "vdot"):
        rows[f"{name}.default"]["digest"] = CHANGED
    (path := tmp_path_factory.mktemp("upgrade") / "new.json").write_text(json.dumps(data))
    return path


UNREVIEWED = ("abs.default", "frac.default", "neg.default", "vdot.default")


@pytest.fixture
def my(tmp_path):
    def my(body="", name="my.toml", extends="gcu300"):
        (tmp_path / name).write_text(f'schema = 1\nextends = "{extends}"\n{body}')
        return tmp_path / name

    return my


def labels(route):
    return [rule.entry.label for rule in route.exclusions]


@pytest.mark.parametrize("name", loading.bundled())
def test_each_bundled_manifest_is_locked_to_the_bundled_inventory(name):
    table = check(name, inventory.BUNDLED).table
    assert table.manifest.lock
    assert table.unreviewed == ()


@pytest.mark.parametrize("name", ["gcu300", "gfx950", "sm90", "torch-gcu"])
def test_the_bundled_manifests_are_locked_to_5_3_4_too(name):
    checked = check(name, Path("5.3.4"))
    assert (checked.problems, checked.table.unreviewed) == ((), ())


def test_gcu300_has_a_kernel_or_a_repair_for_as_many_ops_as_enflames_port():
    table = check("gcu300", Path("5.3.4")).table
    routes = (table.routes | table.other_routes).values()
    assert sum(route.routed or route.is_repaired for route in routes) >= 666


def test_plan_keeps_off_what_is_new_or_changed(cli, upgrade):
    plan = json.loads(cli("plan", "gcu300", "--json", "--inventory", upgrade)[1])
    marked = {key: route["status"] for key, route in plan["routes"].items() if route["unreviewed"]}
    assert marked == dict.fromkeys(UNREVIEWED, "excluded")  # `sort` is excluded in any case
    assert plan["routes"]["neg.default"]["repairs"][0]["instead"] == [{"kernel": "portable"}]
    assert "unreviewed" in cli("explain", "gcu300", "neg.default", "--inventory", upgrade)[1]


def test_no_repair_leads_to_an_unreviewed_kernel(my, upgrade):
    path = my(exclude("neg", more='instead = ["normalise"]'))
    assert check(path, inventory.BUNDLED).table.routes["neg.default"].reaches_kernel
    table = check(path, upgrade).table
    assert table.unreviewed == UNREVIEWED
    assert not any(table.routes[key].reaches_kernel for key in UNREVIEWED)


def test_a_kernel_that_one_entry_normalises_and_another_bans_needs_no_review(my, upgrade):
    my(exclude("neg"), "parent.toml")
    strided = exclude("neg", when="contiguous = false", more='instead = ["normalise"]')
    assert "neg.default" not in check(my(strided, extends="parent.toml"), upgrade).table.unreviewed
    assert "neg.default" in check(my(strided), upgrade).table.unreviewed


def test_a_generic_exclusion_holds_until_the_vendors_kernel_is_reviewed(cli, my, upgrade):
    path = my('[provider]\nunreviewed = "register"')
    routes = check(path, upgrade).table.routes
    assert routes["frac.default"].routed
    assert "scratch-overrun" in labels(routes["vdot.default"])
    assert cli("lock", path, "--ops", "vdot", "--inventory", upgrade)[0] == 0
    assert labels(check(path, upgrade).table.routes["vdot.default"]) == []


def test_an_overlay_adds_to_its_parents_lock_and_both_releases_hold(cli, my, upgrade):
    path, before = my(), my(name="before.toml")
    assert cli("lock", path, "--inventory", upgrade)[0] == 2
    for name in ("neg.default", "vdot"):
        assert cli("lock", path, "--ops", name, "--inventory", upgrade, "--note", 'a "b"')[0] == 0
    text = path.with_suffix(".lock").read_text()
    assert (text.count("[[release]]"), text.count(CHANGED)) == (1, 5)
    child = my(name="child.toml", extends="my.toml")
    assert check(child, upgrade).table.unreviewed == ("abs.default", "frac.default")
    assert check(child, inventory.BUNDLED).table.unreviewed == ()

    status, out, _ = cli("diff", before, path, "--inventory", upgrade, "--strict")
    assert status == 1
    assert "lets in 2 kernels of FlagGems 5.1: neg.default, vdot.default" in out
    assert 'accepted by a "b"' in out
    assert "so scratch-overrun no longer applies" in out
    assert "lets in 2 kernels" in cli("diff", before, path)[1]  # whichever is installed
    assert "2 ops leave FlagGems until" in cli("diff", path, before, "--inventory", upgrade)[1]


def test_a_release_is_written_against_the_nearest_one_and_read_back_whole(cli, my, upgrade):
    assert cli("lock", my(), "--ops", "abs", "--inventory", upgrade)[0] == 0
    (oldest, _), *_, (added, digests) = check(my(), upgrade).manifest.lock.builds()
    assert (added.base, list(added.kernels)) == (oldest.seal, ["abs.default"])
    rows = inventory.load(upgrade).table(BACKEND)
    assert digests == {key: row.digest for key, row in rows.items()}


def test_dropping_an_exclusion_lets_in_only_the_kernel_that_was_reviewed(my, upgrade):
    path = my(drop("int64-widening"))
    assert "sort.default" not in check(path, inventory.BUNDLED).table.unreviewed
    assert "sort.default" in check(path, upgrade).table.unreviewed


def test_a_manifest_with_no_lock_trusts_an_upgrade_and_check_suggests_one(cli, overlay, upgrade):
    path = overlay()
    assert check(path, upgrade).table.routes["frac.default"].routed
    status, _, err = cli("check", path.name)
    assert (status, err.endswith(f"run: flagreg lock {path.name}")) == (0, True)
    assert cli("lock", path, "--inventory", "5.0.2")[0] == 0
    assert check(path, upgrade).table.unreviewed == UNREVIEWED
    assert "lock removed" in cli("diff", path, overlay(name="other.toml"))[1]


def test_another_vendor_does_not_inherit_the_lock(my):
    assert check(my('[provider]\nvendor = "metax"', extends="gfx950")).manifest.lock is None


def test_an_inventory_with_no_digests_is_judged_by_its_version(tmp_path):
    data = json.loads(inventory.BUNDLED.read_text())
    for row in data["tables"][BACKEND].values():
        del row["digest"]
    for version, is_trusted in (("5.0.2", True), ("5.0.3", False)):
        data["versions"]["flag_gems"] = version
        (tmp_path / "old.json").write_text(json.dumps(data))
        routes = check("gcu300", tmp_path / "old.json").table.routes
        assert routes["neg.default"].routed == is_trusted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("format = 3", "format 3 is newer"),
        ("format = 1\n<<<<<<< HEAD", "my.lock:2: error: invalid TOML"),
        ("[[package]]\nname = 'numpy'", "this is not a lock"),
        ("format = 1\n[[release]]\nversion = '1'\nbackend = 'a'\nkernels.x = 'abc'", "my.lock:5"),
    ],
)
def test_a_lock_that_cannot_be_read_is_an_error(my, text, message):
    (path := my()).with_suffix(".lock").write_text(text)
    with pytest.raises(flagreg.ManifestError, match=message):
        flagreg.activate(path)


def test_a_lock_survives_a_windows_checkout(my):
    own = loading.bundled()["gcu300"].with_suffix(".lock").read_text()
    (path := my()).with_suffix(".lock").write_bytes(own.replace("\n", "\r\n").encode("utf-8-sig"))
    assert check(path).manifest.lock.releases == check("gcu300").manifest.lock.releases * 2


def test_export_has_a_releases_own_names_and_leaves_out_what_is_unreviewed(cli, upgrade):
    def exported(release):
        _, out, err = cli("export", "gcu300", "--to", "comma", "--inventory", release)
        assert "VLLM_FL_FLAGOS_BLACKLIST_APPEND" in err
        return set(out.strip().split(",")), err

    (old, _), (new, err) = exported("5.0.2"), exported("5.3.4")
    rows = inventory.load(Path("5.3.4")).table(BACKEND)
    assert "FlagGems 5.3.4's function names" in err
    assert rows["randint.default"].function in new - old
    assert exported(upgrade)[0] - old == {"frac"}
    assert "use 5.0.2 or 5.3.4" in cli("plan", "gcu300", "--inventory", "9.9")[2]


def test_a_manifest_may_name_a_bundled_release(my):
    assert check(my('[provider]\ninventory = "5.3.4"')).inventory.versions["flag_gems"] == "5.3.4"


def test_commands_answer_for_the_installed_release_without_importing_it(tmp_path):
    (package := tmp_path / "flag_gems").mkdir()
    (package / "__init__.py").write_text("raise SystemExit('imported')")
    (package / "_version.py").write_text("__version__ = version = '5.3.9'")
    source = """
        import sys
        from flagreg.cli import app
        for command in ("plan sm90", "explain sm90 neg", "check sm90"):
            app(command.split(), standalone_mode=False)
        assert "torch" not in sys.modules
    """
    result = python(source, env=on_path(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("answers for FlagGems 5.3.4, but 5.3.9 is installed") == 3
