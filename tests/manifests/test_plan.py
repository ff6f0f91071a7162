"""Names, overlays, version ranges, and what they do to the plan."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REASON, drop, exclude, write_overlay

from flagreg import ManifestError
from flagreg.aten import names
from flagreg.manifest.versions import Versions
from flagreg.rules import inventory
from flagreg.rules.check import check
from flagreg.rules.table import build_table

INVENTORY = inventory.load()
KEYS = sorted(INVENTORY.aten)
AMD = sorted(INVENTORY.table("amd").keys() & INVENTORY.aten.keys())


def plan(reference, host_kernels=()):
    checked = check(reference)
    return build_table(checked.manifest, checked.inventory, host_kernels)


def having(status, built):
    return {key for key, route in built.routes.items() if route.status == status}


def test_a_bare_name_is_the_whole_family():
    assert {"fill_.Scalar", "fill.Tensor_out", "fill.Scalar"} <= set(INVENTORY.resolve("fill"))
    assert "fill_diagonal_.default" not in INVENTORY.resolve("fill")
    assert "__ior__.Tensor" in INVENTORY.resolve("__or__")
    assert INVENTORY.resolve("sort.stable") == ["sort.stable"]


@given(st.sampled_from(KEYS))
def test_every_key_resolves_to_itself_and_is_in_its_names_family(key):
    assert INVENTORY.resolve(key) == [key]
    assert names.to_key(names.qualified(key)) == key
    family = INVENTORY.resolve(key.partition(".")[0])
    assert key in family
    assert all(INVENTORY.resolve(other.partition(".")[0]) == family for other in family)


@given(st.text(max_size=12))
def test_any_other_text_gets_a_message_and_a_suggestion(name):
    assert INVENTORY.resolve(name) or all(INVENTORY.diagnose(name, "amd"))


@settings(max_examples=10)
@given(st.lists(st.sampled_from(AMD), min_size=1, max_size=8, unique=True), st.randoms())
def test_excluding_keys_changes_those_routes_alone_in_any_order(tmp_path_factory, keys, random):
    path = write_overlay(tmp_path_factory.getbasetemp(), "", "gfx950")
    before = {key: route.status for key, route in plan(path).routes.items()}
    for _ in range(2):
        random.shuffle(keys)
        path = write_overlay(tmp_path_factory.getbasetemp(), "".join(map(exclude, keys)), "gfx950")
        after = {key: route.status for key, route in plan(path).routes.items()}
        assert after == before | dict.fromkeys(keys, "excluded")


@pytest.mark.parametrize("name", ["gcu300", "gfx950", "sm90"])
def test_counts_cover_the_table(name):
    counts = plan(name).counts()
    assert counts["registered"] + counts["excluded"] + counts["skipped"] == 433
    assert counts["vendor"] + counts["generic"] == counts["registered"]


def test_keys_that_share_a_function_are_excluded_separately(overlay):
    routes = plan(overlay(exclude("div.Scalar"))).routes
    assert routes["div.Scalar"].row.kernel == routes["div.Tensor"].row.kernel
    assert (routes["div.Scalar"].status, routes["div.Tensor"].status) == ("excluded", "registered")


def test_a_condition_applies_to_the_overloads_that_can_meet_it(overlay):
    built = plan(overlay(exclude("sum", when="args = { keepdim = true }")))
    assert having("conditional", built) == {"sum.dim_IntList", "sum.IntList_out"}


def test_a_valid_op_with_no_kernel_is_dormant(overlay):
    assert "linalg_svd" in plan(overlay(exclude("linalg_svd"))).dormant


def test_a_drop_restores_an_inherited_exclusion_or_patch(overlay):
    built = plan(overlay(drop("int64-widening") + drop("device-guard")))
    assert built.routes["sort.stable"].status == "registered"
    assert "device-guard" not in [entry.label for entry in built.patches]


def test_an_overlay_replaces_single_keys(overlay):
    provider = check(overlay('[provider]\non-error = "raise"')).manifest.provider
    assert (provider.on_error, provider.vendor) == ("raise", "enflame")


@pytest.mark.parametrize("package", ["flag_gems", "torch", "triton"])
def test_versions(overlay, package):
    for wanted, status in ((">=1", "excluded"), ("<1", "registered")):
        body = exclude("gelu", more=f'versions = {{ {package} = "{wanted}" }}')
        assert plan(overlay(body)).routes["gelu.default"].status == status


def test_a_patch_lapses_too(overlay):
    body = f'[[patch]]\nname = "device-guard"\n{REASON}\nversions = {{ torch = "<2" }}'
    built = plan(overlay(drop("libdevice") + body, extends="gfx950"))
    assert (built.patches, next(iter(built.lapsed)).label) == ((), "device-guard")


@pytest.mark.parametrize("installed", ["5.3.4+vendor.1", "5.3.0rc1", "5.3.4.dev2026", "unknown"])
def test_vendor_builds_count_as_their_release(installed):
    assert Versions(flag_gems=">=5.3,<5.4").mismatch({"flag_gems": installed}) is None


def test_existing_kernels(overlay):
    for policy, status in (("keep", "skipped"), ("override", "registered")):
        built = plan(overlay(f'[provider]\nexisting-kernels = "{policy}"'), {"gelu.default"})
        assert built.routes["gelu.default"].status == status


def test_vendor_and_arch_select_the_table():
    kernels = [plan(name).routes["mm.default"].row.kernel for name in ("gcu300", "gfx950", "sm90")]
    assert kernels == ["gcu300.ops.mm:mm", "flag_gems.ops.mm:mm", "hopper.ops.mm:mm"]
    assert "unused" in plan("gfx950").routes["cos.default"].skipped


def test_a_manifest_can_name_its_own_inventory(overlay, tmp_path):
    data = json.loads(INVENTORY.dumps())
    del data["tables"]["enflame/gcu300"]["gelu.default"]
    (tmp_path / "own.json").write_text(json.dumps(data))
    assert "gelu.default" not in plan(overlay('[provider]\ninventory = "own.json"')).routes


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not JSON"), ("[]", "not an inventory"), ('{"format": 2}', "newer than this release")],
)
def test_a_bad_inventory(tmp_path, content, cause):
    (path := tmp_path / "inventory.json").write_text(content)
    with pytest.raises(ManifestError, match=cause):
        check("sm90", path)


def test_gcu300_closes_the_leaks_in_the_upstream_list():
    assert having("excluded", plan("gcu300")) >= {
        *("fill.Scalar_out", "fill.Tensor_out", "zero.default", "zero.out", "sort.stable"),
        *("div.Tensor_mode", "div_.Scalar_mode", "divide.Tensor_mode", "normal.Tensor_float"),
    }
    assert "argsort" in plan("gcu300").dormant


def test_gcu300_keeps_the_forwards_that_are_fine():
    routes = plan("gcu300").routes
    assert all(
        routes[k].routed for k in ("native_layer_norm.default", "embedding.default", "div.Tensor")
    )


def test_a_file_of_generic_defects_spares_a_vendors_own_kernels(tmp_path, overlay):
    (tmp_path / "both.toml").write_text(
        f'schema = 1\nextends = "{overlay("", "sm90")}"\nkernels = "generic"\n{exclude("mul")}'
    )
    routes = plan(tmp_path / "both.toml").routes
    assert (routes["mul.Tensor"].row.vendor, routes["mul.Tensor"].routed) == (True, True)
    assert (routes["mul_.Tensor"].row.vendor, routes["mul_.Tensor"].routed) == (False, False)
    assert check(overlay(exclude("mul_.Tensor"), "both.toml", "top.toml")).problems == ()


@pytest.mark.parametrize("name", ["gcu300", "gfx950", "sm90"])
def test_each_bundled_manifest_extends_the_generic_defects(name):
    assert "generic.toml" in [source.path.name for source in check(name).manifest.sources]


def test_a_manifest_that_is_not_tuned_keeps_most_rows_on_flaggems():
    assert plan("gfx950").counts()["registered"] >= 280


def test_gcu300_claims_nothing_that_we_have_not_seen():
    manifest = check("gcu300").manifest
    entries = (*manifest.exclusions, *manifest.patches)
    claims = {(e.source.path.name, e.spec.evidence.status) for e in entries if e.spec.evidence}
    assert {claim for claim in claims if claim[0] in ("gcu300.toml", "enflame.toml")} == {
        ("gcu300.toml", "reported"),
        ("enflame.toml", "simulated"),
    }
    seen = [e.spec.evidence for e in entries if e.spec.evidence]
    gpus = {each.where[:4] for each in seen if each.status == "reproduced"}
    assert gpus <= {"H100", "H200"}
    own = [entry.spec for entry in entries if entry.source.path.name == "gcu300.toml"]
    own = [spec for spec in own if getattr(spec, "name", None) != "fast-launch"]  # no defect
    assert all(spec.evidence.url and getattr(spec, "symptom", True) for spec in own)


def test_a_direct_call_to_an_excluded_kernel_is_a_leak(overlay):
    routes = plan(overlay(drop("float-modulo") + exclude("floor_divide"))).routes
    assert [leak.reaches for leak in routes["div.Tensor_mode"].leaks] == ["floor_divide.Scalar"]
    assert routes["div.Tensor"].leaks == ()
