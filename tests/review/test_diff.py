"""`flagreg diff OLD NEW` reports effects, and nothing else."""

import json
import random
import shutil

import pytest
import tomli
import tomlkit
from support import REASON, ROOT, drop, exclude

from flagreg.rules import inventory

EVIDENCE = 'evidence = { status = "reported", url = "https://example.com/7" }'
GELU = ["gelu.default", "gelu_.default"]
DROPPED, UNPROVEN = "exclusion dropped", "new exclusion with no evidence"


@pytest.fixture
def changes(cli, manifest):
    def changes(old, new, extends="base.toml"):
        files = manifest(old, "old.toml", extends), manifest(new, "new.toml", extends)
        result = cli("diff", *files, "--json")
        assert (result.status, result.err) == (0, "")
        return json.loads(result.out)["comparisons"][0]["changes"]

    return changes


def texts(facts):
    return [fact["text"] for fact in facts]


def gelu(when=None, more=EVIDENCE):
    return exclude("gelu", when=when, more=more)


HALF, DOUBLE = 'dtypes = ["float16"]', 'dtypes = ["float64"]'
BOTH = 'dtypes = ["float16", "float64"]'


@pytest.mark.parametrize(
    ("old", "new", "kind", "callouts"),
    [
        ("", gelu(), "leaves", []),
        ("", gelu(more=""), "leaves", [UNPROVEN]),
        ("", gelu(HALF, more=""), "some-calls-leave", [UNPROVEN]),
        (gelu(HALF), gelu(), "leaves", []),
        (gelu(HALF), gelu(BOTH), "some-calls-leave", []),
        (gelu(HALF + ", rank = 2"), gelu(HALF), "some-calls-leave", []),
        (gelu(), "", "rejoins", [DROPPED]),
        (gelu(HALF), "", "rejoins", [DROPPED]),
        (gelu(more=""), gelu(HALF, more=""), "some-calls-rejoin", [DROPPED]),
        (gelu("numel.min = 8"), gelu("numel.min = 9"), "some-calls-rejoin", [DROPPED]),
        (gelu(HALF), gelu(DOUBLE), "conditions-changed", [DROPPED]),
        (gelu(), gelu(more=EVIDENCE + '\nversions.torch = "<2"'), "rejoins", [DROPPED]),
        (gelu(), gelu(more=EVIDENCE + '\nversions.torch = "<9"'), "no-effect", []),
        (gelu(BOTH), gelu(HALF) + gelu(DOUBLE), "no-effect", []),
        (gelu(), gelu().replace("wrong", "bad"), "rationale-changed", []),
        (gelu(), gelu(more=""), "rationale-changed", ["evidence removed"]),
    ],
)
def test_a_change_to_an_exclusion(changes, old, new, kind, callouts):
    (change,) = changes(old, new)
    assert (change["kind"], change["ops"], change["callouts"]) == (kind, GELU, callouts)


def test_all_dtypes_cannot_be_split_between_entries(changes):
    def add(dtypes):
        return exclude("add.Tensor", when=f"all-{dtypes}")

    (change,) = changes(add(BOTH), add(HALF) + add(DOUBLE))
    assert change["kind"] == "some-calls-rejoin"  # a call with one operand of each


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (exclude("gelu", "abs"), exclude("abs") + exclude("gelu_")),
        (gelu(BOTH), gelu('dtypes = ["float64", "float16"]')),
        (gelu("rank = 2"), gelu("rank = { min = 2, max = 2 }")),
        (gelu(more='id = "a"'), gelu(more='id = "b"') + "# a comment"),
        (gelu(), gelu().replace(REASON, 'reason = """\nGives the\nwrong result."""')),
        ("", '[provider]\non-error = "raise"'),
    ],
)
def test_another_way_to_say_the_same_is_no_change(changes, old, new):
    assert changes(old, new) == []


def shuffled(value, rng):
    if isinstance(value, dict):
        keys, ordered = rng.sample(list(value), len(value)), ("instead", "tiles")
        return {key: value[key] if key in ordered else shuffled(value[key], rng) for key in keys}
    if isinstance(value, list) and not all(isinstance(item, int) for item in value):
        return [shuffled(item, rng) for item in rng.sample(value, len(value))]
    return value


@pytest.mark.parametrize("name", ["gcu300", "sm90"])
def test_reordering_everything_is_no_change(cli, tmp_path, name):
    rng = random.Random(0)
    for path in shutil.copytree(ROOT / "configs", tmp_path / "configs").rglob("*.toml"):
        path.write_text(tomlkit.dumps(shuffled(tomli.loads(path.read_text()), rng)))
    result = cli("diff", name, f"configs/{name}.toml", "--strict")
    assert result.status == 0
    assert result.out.startswith(f"configs/{name}.toml: no change in effect\n")


def test_the_terminal_output(cli, manifest):
    old = manifest(exclude("abs.default", more=f'id = "abs-sign"\n{EVIDENCE}'), "old.toml")
    new = manifest(drop("abs-sign") + gelu(HALF, 'symptom = "hang"'), "new.toml", "old.toml")
    assert cli("diff", old.name, new.name).out.split("\n") == [
        "new.toml: changed; 424 ops on FlagGems, from 423",
        "",
        "  1 op rejoins FlagGems: abs.default",
        "    ! exclusion dropped",
        "    - abs-sign (old.toml:3)",
        "        now: dropped at new.toml:3: To see what happens without it.",
        "        reason: Gives the wrong result.",
        "        evidence: reported, https://example.com/7",
        "",
        "  Some calls to 2 ops leave FlagGems: gelu.default, gelu_.default",
        "    ! new exclusion with no evidence",
        "    + exclusion (new.toml:6)",
        "        when: an operand is float16",
        "        symptom: hang",
        "        reason: Gives the wrong result.",
        "        evidence: none",
        "",
        "2 changes, 2 callouts. This compares new.toml with old.toml.",
        "",
    ]
    assert cli("diff", old, new).status == 0
    assert cli("diff", old, new, "--strict").status == 1
    markdown = cli("diff", old.name, new.name, "--format", "markdown").out
    assert "> - **Exclusion dropped** in `new.toml`: 1 op rejoins FlagGems" in markdown
    assert "  - Evidence: reported, <https://example.com/7>\n" in markdown


def test_what_still_diverts_a_rejoined_op_is_named(changes):
    kept = gelu(HALF, 'id = "half"')
    (change,) = changes(kept + gelu(DOUBLE), kept)
    assert [entry["fate"] for entry in change["removed"]] == ["deleted"]
    assert "still diverted by half when an operand is float16" in change["after"][0]["text"]


def test_a_dormant_exclusion_is_shown_as_having_no_effect(changes):
    effect, dormant = changes("", exclude("gelu", "msort"))
    assert (effect["ops"], dormant["ops"], dormant["kind"]) == (GELU, ["msort"], "no-effect")
    assert changes(exclude("msort"), "")[0]["callouts"] == [DROPPED]


def test_an_exclusion_that_a_direct_call_defeats(changes):
    leaks = [c for c in changes("", exclude("where.self_out")) if c["kind"] == "leak"]
    assert "where.self" in leaks[0]["ops"]


def patch(name, more=""):
    return f'[[patch]]\nname = "{name}"\n{REASON}\n{more}\n'


def test_patches(changes):
    guard, cpu = patch("device-guard"), patch("cpu-arithmetic", 'dtypes = ["int64"]')
    assert changes(guard + cpu, cpu + guard) == []
    gone, edited, new = changes(
        guard + cpu, cpu.replace("int64", "int32") + patch("rebind-sub-ops")
    )
    assert (gone["title"], gone["callouts"]) == ("Patch device-guard is removed", ["patch dropped"])
    assert texts(edited["before"] + edited["after"]) == ['dtypes = ["int64"]', 'dtypes = ["int32"]']
    assert new["added"][0]["reason"] == "Gives the wrong result."
    (lapsed,) = changes(guard, guard + 'versions.torch = "<2"')
    assert lapsed["title"] == "Patch device-guard no longer applies"
    assert lapsed["callouts"] == ["patch dropped"]


def test_device_and_provider(changes):
    device, provider = changes("", '[device]\narch = "sm90"\n[provider]\non-error = "fall-back"')
    assert device["after"] == [
        {"text": 'arch = "sm90"', "origin": "new.toml:4", "inherited": False}
    ]
    assert texts(provider["before"]) == ['on-error = "raise"']


@pytest.mark.parametrize(
    ("line", "verb"),
    [
        ("dims.D.max = 512", "is widened"),
        ("dims.D.max = 128", "is narrowed"),
        ("dims.D = 64", "is narrowed"),
        ("dims.D.multiple-of = 4", "is widened"),
        ("dims.D.multiple-of = 16", "is narrowed"),
        ("dims.D.multiple-of = 12", "is widened in one way, and narrowed in another"),
        ("dims.B.min = 2", "is narrowed"),
        ('dtypes = ["floating"]', "is widened"),
        ('dtypes = ["float16"]', "is narrowed"),
        ("rank = { min = 3 }", "is widened"),
        ('layouts = ["bshd"]', "is narrowed"),
        ('layouts = ["bshd", "bhsd", "sbhd"]', "is widened"),
        ("alignment = 8", "is widened"),
        ("alignment = 32", "is narrowed"),
        ("backward = false", "is narrowed"),
        ("training.dims.D.max = 256", "is widened"),
        ("numel.max = 9_999_999_999", "is widened"),
        ("cases.causal.when.rank = 4", "is widened"),
        ('dims.Sq = { min = 1, max = "Skv" }', "is widened in one way, and narrowed in another"),
        ('dtypes = ["bfloat16", "float16"]', None),
        ("cases.more = { when.args.causal = true, dims.D.max = 300 }", None),
    ],
)
def test_an_envelope(changes, line, verb):
    found = changes("", f"[kernel.attention.gluon.envelope]\n{line}", extends="sm90")
    assert [change["title"] for change in found] == [
        f"The envelope of attention.gluon {verb}"
    ] * bool(verb)
    if verb:
        assert found[0]["callouts"] == ["envelope widened"] * ("widened" in verb)


def test_an_envelopes_limits_have_their_places(changes):
    (change,) = changes("", "[kernel.attention.gluon.envelope]\ndims.D.max = 512", extends="sm90")
    (before,), (after,) = change["before"], change["after"]
    assert (before["text"], before["inherited"]) == ("requires that D is at most 256", True)
    assert (after["text"], after["origin"]) == ("requires that D is at most 512", "new.toml:4")


def route(ops, rows):
    within = f"within.dims.M.max = {rows}"
    return f"[kernel.linear.split-k.route]\nops = {json.dumps(ops)}\n{REASON}\n{within}\n"


@pytest.mark.parametrize(
    ("old", "new", "verb", "is_called_out"),
    [
        ("", route(["mm"], 8), "is added", True),
        (route(["mm"], 8), route(["mm"], 16), "is widened", True),
        (route(["mm"], 8), route(["linear"], 8), "is widened", True),
        (route(["mm"], 8), route(["mm"], 4), "is narrowed", False),
        (route(["mm"], 8), route([], 8), "is removed", False),
    ],
)
def test_a_route(changes, old, new, verb, is_called_out):
    (change,) = changes(old, new, extends="gfx950")
    assert change["title"] == f"The route to linear.split-k {verb}"
    assert change["callouts"] == ["route widened"] * is_called_out
    assert "mm.default" in change["ops"]


def test_kernels_and_workspaces(changes):
    body = 'kernel.attention.gluon.opt-in = false\nworkspace.split-k.capture.policy = "keep-alive"'
    workspace, kernel = changes("", body, extends="sm90")
    assert texts(workspace["after"]) == ['capture.policy = "keep-alive"']
    assert texts(kernel["before"] + kernel["after"]) == ["opt-in = true", "opt-in = false"]


def test_the_order_of_competing_kernels_is_a_change(changes):
    a, b = (
        f'[kernel.attention.{name}]\nentry = "gluon_attention.sm90:forward"\nopt-in = false\n'
        for name in "ab"
    )
    (change,) = changes(a + b, b + a)
    assert texts(change["after"]) == ["attention.b, attention.a"]
    assert changes(*(text.replace("false", "true") for text in (a + b, b + a))) == []


@pytest.fixture
def upgraded(tmp_path):
    data = json.loads(inventory.BUNDLED.read_text())
    data["versions"]["flag_gems"] = "9.0.0"
    table = data["tables"]["nvidia/hopper"]
    table["msort.default"] = {"kernel": "flag_gems.ops.sort:msort"}
    table["frac.default"] = {"kernel": "flag_gems.ops.frac:frac"}
    table["abs.default"] = {"kernel": "hopper.ops.abs:abs", "vendor": True}
    del table["neg.default"]
    data["tables"] = {"nvidia/hopper": table}
    (tmp_path / "new.json").write_text(json.dumps(data))
    return "new.json"


def test_an_upgrade_under_a_manifest(cli, manifest, upgraded):
    path = manifest(exclude("msort") + exclude("gelu", more='versions.flag_gems = "<6"'))
    result = cli("diff", "bundled", upgraded, "--manifest", path, "--json")
    found = {c["kind"]: c for c in json.loads(result.out)["comparisons"][0]["changes"]}
    assert {kind: change["ops"] for kind, change in found.items()} == {
        "rejoins": GELU,
        "newly-registered": ["frac.default"],
        "newly-excluded": ["msort.default"],
        "withdrawn": ["neg.default"],
        "kernel-changed": ["abs.default"],
        "envelope": ["abs.default"],
        "versions": [],
    }
    assert texts(found["kernel-changed"]["after"]) == [
        "abs.default: hopper.ops.abs:abs, in place of flag_gems.ops.abs:abs"
    ]
    assert "needs flag_gems <6, and this is 9.0.0" in found["rejoins"]["removed"][0]["fate"]


def test_an_upgrade_takes_each_vendor_that_both_inventories_have(cli, tmp_path, upgraded):
    found = json.loads(cli("diff", inventory.BUNDLED, upgraded, "--json").out)
    assert [each["name"] for each in found["comparisons"]] == ["sm90", "sm90-bare"]
    for name, path in ("a.json", inventory.BUNDLED), ("b.json", tmp_path / upgraded):
        (tmp_path / name).write_text(path.read_text().replace('"nvidia/hopper"', '"acme"'))
    text = cli("diff", "a.json", "b.json").out
    assert text.startswith("stock FlagGems for acme: changed; 425 ops on FlagGems, from 424")
    assert "FlagGems newly registers 2 ops: frac.default, msort.default" in text
    assert "no vendor in common" in cli("diff", "b.json", upgraded).err
    assert cli("diff", "bundled", upgraded, "--manifest", "gcu300").status == 2


def test_the_old_manifest_may_have_the_mistake_that_the_new_one_mends(changes):
    assert changes(exclude("gleu"), gelu())[0]["kind"] == "leaves"


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("sm90", 2, "give OLD and NEW"),
        ("sm90 gone.toml", 1, "there is no manifest `gone.toml`"),
        ("sm90 bundled", 2, "two manifests, or two inventories"),
        ("bundled gone.json", 1, "cannot read the inventory"),
        ("sm90 sm90 --manifest sm90", 2, "goes with two inventories"),
        ("sm90 sm90 --json --format markdown", 2, "not both"),
        ("--base HEAD", 2, "cannot find a git repository"),
    ],
)
def test_mistakes(cli, args, status, message):
    result = cli("diff", *args.split())
    assert (result.status, result.out) == (status, "")
    assert message in result.err


def test_a_tile_and_an_empty_libdevice_are_changes(changes):
    tiles = "[device.tiles]\nproduct = [{ when = { rows = { max = 16 } }, block = [16, 64, %d] }]"
    (change,) = changes(tiles % 32, "[device]\nlibdevice = []\n" + tiles % 64)
    assert texts(change["after"]) == [
        "libdevice = []",
        "tiles.product.1 = [16, 64, 64], 4 warps, 2 stages, for rows at most 16",
    ]
