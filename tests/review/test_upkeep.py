"""An entry's life: its `versions`, its owner and review date, and drops of some of its ops."""

import datetime
import json

import pytest
from packaging.specifiers import SpecifierSet
from support import REASON, drop, exclude

from flagreg.manifest.versions import Versions, is_within, likely_meant, satisfiable
from flagreg.rules.check import check
from flagreg.rules.table import applicable_patches, build_table

OWNED = 'owner = "<b>Ann</b>"\nreview-by = 2020-01-31\n'
REPAIRING = '[provider]\nrepairs = "always"\n'
SUPPLY = f'[[supply]]\nid = "own"\nops = ["hypot", "frac"]\ninstead = ["decompose"]\n{REASON}\n'
PATCH = f'[[patch]]\nname = "device-guard"\n{REASON}\n'


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version):
        (folder := tmp_path / "site" / "acme_plugin-0.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: Acme.Plugin\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return install


def take_back(*ops, name="bad"):
    return drop(name) + f"ops = {json.dumps(ops)}\n"


def changes(cli, *files):
    return json.loads(cli("diff", *files, "--json").out)["comparisons"][0]["changes"]


@pytest.mark.parametrize("name", ["acme-plugin", "ACME_Plugin", '"acme.plugin"', "acme.plugin"])
def test_a_distribution_makes_any_entry_lapse(cli, manifest, install, name):
    install("2.0+gcu")
    bound = f'versions = {{ {name} = "<2" }}\n'
    checked = check(manifest(exclude("gelu", more=bound) + SUPPLY + bound + PATCH + bound))
    assert (len(checked.table.lapsed), checked.table.patches) == (3, ())
    assert applicable_patches(checked.manifest, {}) == ()


def test_plan_lists_lapsed_entries_by_cause(cli, manifest):
    ranges = {"a": "<1", "b": "<2", "c": "<1"}
    path = manifest(
        "".join(
            exclude("gelu", more=f'id = "{name}"\nversions.torch = "{wanted}"')
            for name, wanted in ranges.items()
        )
    )
    lines = [line.partition(", and")[0] for line in cli("plan", path).out.splitlines()]
    assert {"lapsed a, c: needs torch <1", "lapsed b: needs torch <2"} <= set(lines)


@pytest.mark.parametrize(
    ("wanted", "version", "applies"),
    [
        ("==2.5.1+3.4", "2.5.1+3.4", True),
        ("==2.5.1+3.4", "2.5.1+3.5", False),
        ("==2.5.*", "2.5.1+3.4", True),
        ("<2.0rc2", "2.0rc1", True),
        ("<2", "2.0rc1", False),
        (">=2.1.post3", "2.1.post5", True),
        ("<2.1.post3", "2.1.post5", False),
        (">1rc1,<1rc3", "1rc2", True),
        ("<2", "nightly", True),
    ],
)
def test_builds_and_pre_releases(wanted, version, applies):
    assert (Versions(acme=wanted).mismatch({"acme": version}) is None) == applies
    assert satisfiable("acme", wanted)


def test_spellings_and_slips_of_the_inventoried_packages():
    assert Versions(**{"Flag-Gems": "<5"}).ranges() == {"flag_gems": "<5"}
    meant = {"pytorch": "torch", "trition": "triton", "FlagGems": "flag_gems", "troch": "torch"}
    meant |= dict.fromkeys(["torch_gcu", "torchao", "triton-gcu", "flagtree", "pytorch-triton"])
    assert {name: likely_meant(name) for name in meant} == meant
    assert is_within(SpecifierSet("~=1.2"), SpecifierSet("<2"))
    assert not is_within(SpecifierSet("<2"), SpecifierSet("<2,!=1.5"))


@pytest.mark.parametrize(("version", "said"), [(None, "was not found"), ("x", "cannot be read")])
def test_an_entry_with_no_version_stays_in_force(cli, manifest, install, version, said):
    if version:
        install(version)
    path = manifest(exclude("gelu", more='versions.acme-plugin = "<2"'))
    assert check(path).table.routes["gelu.default"].status == "excluded"
    for command in (["check", path], ["plan", path], ["explain", path, "gelu"]):
        result = cli(*command)
        assert (result.status, said in result.out) == (0, True)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('versions = { a-b = "<1", A_B = ">0" }', "the same distribution"),
        ('versions = { "a b" = "<1" }', "pip list"),
        ('versions = { acme = "1.2" }', "not a version range"),
        ("versions = { acme = 1.2 }", "must be text"),
        ('versions = { torch = "==2.13.0+cpu" }', "leave out the part after +"),
        ("review-by = 20260331", "write 2026-03-31"),
    ],
)
def test_mistakes(cli, manifest, body, said):
    result = cli("check", manifest(exclude("gelu", more=body)))
    assert (result.status, said in result.out) == (1, True)


def test_a_review_does_not_go_by_the_reviewers_machine(cli, manifest, install):
    def ranged(name, wanted, more=""):
        bound = f'versions.acme-plugin = "{wanted}"\n'
        return manifest(exclude("gelu", when="rank = 1", more=bound) + PATCH + bound + more, name)

    wide, narrow = ranged("wide.toml", "<3"), ranged("narrow.toml", "<2")
    masked = ranged("masked.toml", "<2", exclude("gelu", when="rank = 2"))
    for new in (narrow, masked):
        callouts = {c for change in changes(cli, wide, new) for c in change["callouts"]}
        assert callouts >= {"exclusion dropped", "patch dropped"}
    assert not any("dropped" in str(change["callouts"]) for change in changes(cli, narrow, wide))
    install("9")
    assert cli("export", narrow, "--to", "comma").out == "gelu,gelu_\n"


def test_check_alone_warns_of_overdue_entries_and_numbers(cli, manifest):
    manifest(exclude("abs", more='id = "bad"'), "parent.toml")
    dated = 'evidence = { status = "reported", date = 20260331 }'
    body = exclude("gelu", more=OWNED + dated) + SUPPLY + OWNED + PATCH + OWNED
    path = manifest(body + drop("bad") + OWNED, extends="parent.toml")
    result = cli("check", path)
    assert (result.status, result.out.count("is overdue")) == (0, 4)
    assert "write date = 2026-03-31" in result.out
    assert check(path).problems == ()
    assert len(check(path, today=datetime.date(2020, 1, 31)).problems) == 1


def test_the_owner_is_shown(cli, manifest):
    old = manifest(REPAIRING + exclude("gelu") + SUPPLY + PATCH, "old.toml")
    new = manifest(REPAIRING + exclude("gelu", more=OWNED) + SUPPLY + OWNED + PATCH + OWNED)
    assert cli("explain", new, "gelu").out.count("review-by: 2020-01-31 (overdue)") == 1
    assert "owner: <b>Ann</b>" in cli("explain", new, "frac").out
    assert cli("diff", old, new).out.count("owner: <b>Ann</b>") == 3
    assert "Owner: &lt;b&gt;Ann" in cli("report", new).out
    plan = json.loads(cli("plan", new, "--json").out)
    shown = [plan["routes"]["gelu.default"]["exclusions"], plan["supplied"]["frac.default"]]
    assert {each[0]["review_by"] for each in (*shown, plan["patches"])} == {"2020-01-31"}


@pytest.fixture
def child(cli, manifest):
    body = exclude("gelu", "sort.stable", "softmax", "_softmax", "linalg_svd", more='id = "bad"')
    other = exclude("abs", more='id = "other"')
    manifest(REPAIRING + body + other + SUPPLY + PATCH, "parent.toml")
    return lambda body: manifest(body, extends="parent.toml")


def test_a_drop_takes_back_some_ops(cli, child):
    drops = (
        take_back("gelu_.default") + take_back("sort", "linalg_svd") + take_back("frac", name="own")
    )
    checked = check(path := child(drops + exclude("sort.stable", when="rank = 0")))
    statuses = {"gelu.default": "excluded", "gelu_.default": "registered"}
    statuses |= {"sort.stable": "conditional"}
    for table in (checked.table, build_table(checked.manifest, checked.inventory)):
        assert {key: table.routes[key].status for key in statuses} == statuses
        supplied = {key for key, route in table.all_routes.items() if route.supplies}
        assert {"hypot.default", "frac.default"} & supplied == {"hypot.default"}
    assert (checked.problems, "linalg_svd" in checked.table.dormant) == ((), False)
    assert "dropped sort, linalg_svd from bad" in cli("plan", path).out
    assert cli("explain", path, "gelu").out.count("`bad` is dropped for gelu_.default at") == 1
    assert "`own` is dropped for frac" in cli("explain", path, "frac").out
    assert "gelu_" not in cli("export", path, "--to", "comma").out.strip().split(",")
    assert "my drops sort, linalg_svd" in cli("report", path).out
    found = {change["kind"]: change for change in changes(cli, "parent.toml", path)}
    assert found["rejoins"]["ops"] == ["gelu_.default"]
    assert found["rejoins"]["removed"][0]["fate"].startswith("dropped at my.toml:3")
    assert [fact["text"] for fact in found["repair"]["after"]] == ["dropped: frac"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (take_back("gleu"), "did you mean `gelu`?"),
        (take_back("sort_stable"), "write `sort.stable`"),
        (take_back("sort.default"), "it has only sort.stable"),
        (take_back("abs"), "`abs` is in `other`"),
        (take_back("neg"), "it has gelu, sort.stable"),
        (take_back("special_softmax"), "write `_softmax`"),
        (take_back("_softmax"), "drop `softmax` from the entry too"),
        (take_back("gelu") + take_back("gelu.default"), "dropped already"),
        (drop("bad") + take_back("gelu"), "has dropped that one"),
        (take_back("gelu", name="device-guard"), "has no ops"),
        (take_back(), "`ops` is empty"),
    ],
)
def test_a_wrong_drop(child, body, said):
    try:
        (problem,) = check(child(body)).problems
    except ValueError as error:
        (problem,) = error.problems
    assert (problem.path.name, said in str(problem)) == ("my.toml", True)
