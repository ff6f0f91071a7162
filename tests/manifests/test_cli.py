"""The commands that read manifests, as a user runs them."""

import json

import jsonschema
import pytest
import tomli
from support import ROOT, drop, exclude, flagreg, python

from flagreg.manifest.loading import bundled
from flagreg.rules import inventory

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("args", ["check", "plan sm90", "explain gcu300 sort", "schema"])
def test_no_torch_is_needed(args):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "triton", "flag_gems", "numpy"]))
        from flagreg.cli import main
        main()
    """
    result = python(source, *args.split())
    answer = "flagreg: this answers for FlagGems 5.0.2; none is installed\n"
    assert (result.returncode, result.stderr.removeprefix(answer)) == (0, "")
    assert result.stdout


def test_check_goes_through_every_manifest(overlay):
    result = flagreg("check", overlay(exclude("gleu")), "sm90")
    assert result.returncode == 1
    assert 'overlay.toml:4: error: unknown op `gleu`\n    ops = ["gleu"]\n  help:' in result.stdout
    assert result.stdout.endswith("1 problem\nsm90: ok\n")


def test_a_redundant_entry_fails_check_and_a_warning_does_not(overlay):
    assert flagreg("check", overlay(exclude("sort"))).returncode == 1
    assert flagreg("check", overlay(exclude("batch_norm_backward"))).returncode == 0


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("plan nothing", 1, "there is no manifest `nothing`"),
        ("explain gcu300 sort_stable", 2, "write `sort.stable`"),
        ("plan", 2, "Missing argument"),
        ("schema -o /nowhere/schema.json", 2, "cannot write"),
        ("run sm90 --defect int64-fill -- true", 2, "needs --simulate"),
        ("run sm90 --simulate --defect fill -- true", 2, "unknown defect model"),
        ("run sm90 -- no-such-program", 127, "cannot run `no-such-program`"),
    ],
)
def test_a_users_mistake_gives_no_traceback(args, status, message):
    result = flagreg(*args.split())
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_plan_as_json(overlay):
    plan = json.loads(flagreg("plan", overlay(exclude("abs", when="rank = 0")), "--json").stdout)
    keys = ("gelu.default", "abs.default", "sort.stable", "copy_.default")
    statuses = [plan["routes"][key]["status"] for key in keys]
    assert statuses == ["registered", "conditional", "excluded", "skipped"]
    assert all(key.count(".") == 1 for key in plan["routes"])


def test_plan_ends_with_the_counts():
    counts = json.loads(flagreg("plan", "gcu300", "--json").stdout)["counts"]
    expected = "{registered} registered ({vendor} vendor overrides, {generic} generic; "
    expected += "{conditional} conditional), {excluded} excluded, {skipped} skipped\n"
    assert flagreg("plan", "gcu300").stdout.endswith(expected.format(**counts))


def test_explain_shows_every_field_of_an_exclusion(overlay):
    more = """
        id = "tanh"
        symptom = "hang"
        versions = { triton = ">=3" }
        evidence = { status = "reproduced", where = "card 7", url = "https://example.com/1" }
    """
    path = overlay(exclude("gelu", when='args = { approximate = "tanh" }', more=more))
    lines = flagreg("explain", path, "gelu.default").stdout.split("\n")
    assert lines[:2] == [
        "gelu.default: conditional",
        "  runs FlagGems' vendor gcu300.ops.gelu:gelu",
    ]
    assert lines[2].startswith("  its envelope, in a bundled lock: float32, bfloat16")
    assert lines[-9:] == [
        '  diverted by `tanh` at overlay.toml:3 when approximate is "tanh"',
        "    reason: Gives the wrong result.",
        "    about: the chip, so `torch.compile` generates no kernel for it either",
        "    symptom: hang",
        "    versions: triton >=3",
        "    evidence: reproduced on card 7, https://example.com/1",
        "  patch `portable-arithmetic` sends int64 data to the supplies, or else to the CPU",
        "  outside the envelope, it tries normalise",
        "",
    ]


def test_explain_says_why_an_entry_does_not_apply(overlay):
    path = overlay(drop("int64-widening") + exclude("sort", more='versions = { torch = "<2" }'))
    text = flagreg("explain", path, "sort.stable").stdout
    assert "does not apply: it needs torch <2" in text
    assert "`int64-widening` is dropped at overlay.toml:3: To see what happens" in text


def test_explain_an_op_with_no_kernel():
    assert "dormant" in flagreg("explain", "gcu300", "msort").stdout
    assert "`softmax` serves _softmax.default" in flagreg("explain", "gcu300", "softmax").stdout


def test_plan_and_explain_warn_of_leaks(overlay):
    path = overlay(drop("float-modulo") + exclude("floor_divide"))
    warning = "warning: div.Tensor_mode is registered, and reaches the kernel of floor_divide"
    assert warning in flagreg("plan", path).stdout
    assert warning in flagreg("explain", path, "div.Tensor_mode").stdout


def test_the_bundled_manifests_point_to_the_current_schema():
    schema = json.loads(flagreg("schema").stdout)
    assert schema == json.loads((ROOT / "configs" / "manifest.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    for path in bundled().values():
        assert path.read_text().startswith("#:schema ./manifest.schema.json\n")
        # An editor reads a TOML date as a string.
        data = json.loads(json.dumps(tomli.loads(path.read_text()), default=str))
        jsonschema.validate(data, schema)
    jsonschema.validate({"schema": 1, "extends": "sm90", "provider": {"on-error": "raise"}}, schema)
    with pytest.raises(jsonschema.ValidationError, match="reason"):
        jsonschema.validate({"schema": 1, "exclude": [{"ops": ["gelu"]}]}, schema)


@pytest.mark.long
def test_inventory_writes_a_file_and_notices_drift(tmp_path):
    path = tmp_path / "inventory.json"
    assert flagreg("inventory", "gfx950", "-o", path).returncode == 0
    assert inventory.load(path).table("amd")["mm.default"].kernel == "flag_gems.ops.mm:mm"
    assert inventory.load(path).composites == inventory.load().composites
    older = inventory.load(path).model_copy(update={"composites": {}})
    path.write_text(older.dumps().replace("flag_gems.ops.mm:mm", "flag_gems.ops.old:mm"))
    result = flagreg("inventory", "gfx950", "-o", path, "--check")
    assert result.returncode == 1
    assert '+   "mm.default": {"kernel": "flag_gems.ops.mm:mm"' in result.stdout
    assert "composites" not in result.stdout
