"""What `check`, `plan`, `explain`, `diff`, `report` and `export` say of repairs."""

import json

import pytest
from support import REASON, exclude, flagreg

from flagreg import ManifestError
from flagreg.rules.check import check
from flagreg.rules.table import build_table


@pytest.fixture
def over(tmp_path):
    def write(body, extends="gcu300"):
        (path := tmp_path / "my.toml").write_text(f'schema = 1\nextends = "{extends}"\n{body}')
        return path

    return write


def entry(op, instead, when=None):
    return exclude(op, when=when, more=f'id = "mine"\ninstead = {instead}')


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (entry("erf", '["normalize"]'), "did you mean `normalise`"),
        (entry("erf", '"decompose"'), "must be a list"),
        (entry("erf", '[{ kernel = "portable", cast = 1 }]'), "not a remedy"),
        (entry("erf", '[{ kernel = "portible" }]'), "did you mean `portable`"),
        (entry("kron", '[{ kernel = "portable" }]'), "has no form of kron"),
        (entry("mode.default", '["decompose"]'), "torch has no decomposition"),
        (entry("mode", '["normalise"]'), "FlagGems has no kernel"),
        (entry("erf", '["normalise"]', "numel = 3"), "still meets `numel = 3`"),
        (entry("erf", '["decompose", "decompose"]'), "listed twice"),
        (entry("erf", '[{ cast.double = "float32" }]'), "unknown dtype `double`"),
        (entry("erf", '[{ cast.int64 = "float32" }]'), "different kinds"),
        (entry("erf", '[{ cast.float64 = "float64" }]'), "both cast and cast to"),
        (entry("erf", '[{ cast.float64 = "float32" }]', 'dtypes = ["int8"]'), "casts no dtype"),
        (f'[[supply]]\ninstead = ["decompose"]\n{REASON}', "`ops` is missing"),
        (f'[[supply]]\nops = ["mash"]\ninstead = ["decompose"]\n{REASON}', "unknown op `mash`"),
        ('[aten-kernel.x]\nentry = "absent.module:f"', "no vendor/ has"),
        ('[aten-kernel.portable]\nenvelope.dtype = ["int8"]', "did you mean `dtypes`"),
        ('[provider]\nrepairs = "sometimes"', "off-device"),
    ],
)
def test_check_refuses_what_cannot_apply(over, body, message):
    with pytest.raises(ManifestError, match=message):
        check(over(body))


@pytest.mark.parametrize("releases", [">5.0.2", ">=5"])
def test_an_entry_for_other_releases_may_normalise_a_kernel_that_this_one_lacks(over, releases):
    later = entry("mode", '["normalise"]') + f'\nversions = {{ flag_gems = "{releases}" }}'
    assert check(over(later)).problems == ()


def test_an_entry_that_changes_the_remedies_is_not_redundant(over):
    assert check(over(exclude("relu"))).problems == ()
    assert check(over(entry("relu", '["decompose"]'), "sm90")).problems == ()
    assert [p.severity for p in check(over(exclude("elu"), "sm90")).problems] == ["redundant"]


def test_a_stored_id_still_loads_once_a_bundled_entry_has_it_too(over):
    assert check(over(exclude("erf", more='id = "decomposed"'))).problems == ()


def test_only_a_bare_device_is_repaired_by_default(over):
    def repaired(manifest):
        return {key for key, route in check(manifest).table.all_routes.items() if route.repairs}

    # Their entries have `repairs = "always"`.
    assert {"mul.Tensor", "avg_pool2d_backward.default"} <= repaired("sm90")
    assert "cat.default" not in repaired("gfx950")
    # CUDA has no kernel under its own key for `convolution` or `copy_`, and needs none.
    sm90 = check("sm90")
    table = build_table(sm90.manifest, sm90.inventory, on_device=lambda key: False)
    rules = [rule for route in table.all_routes.values() for rule in route.repairs]
    assert {rule.entry.spec.repairs for rule in rules} == {"always"}
    assert not repaired(over('[provider]\nrepairs = "never"', "sm90"))
    assert not repaired(over('[provider]\nrepairs = "never"'))
    for manifest in ("gcu300", over('[provider]\nrepairs = "always"', "sm90")):
        assert {"cat.default", "cat.out", "_foreach_add_.List"} <= repaired(manifest)


def test_the_enflame_ports_exclusions_never_lead_back_to_flag_gems():
    for key, route in check("gcu300").table.all_routes.items():
        for rule in (r for r in route.all_exclusions if r.entry.source.path.name == "gcu300.toml"):
            assert "normalise" not in map(str, rule.entry.spec.instead), key


@pytest.mark.long
def test_every_command_shows_the_remedies(over, tmp_path):
    path = over(entry("erf", '[{ cast.float64 = "float32" }, "decompose"]'))
    shown = "cast float64 to float32, decompose"
    plan = json.loads(flagreg("plan", path, "--json").stdout)
    route = plan["routes"]["erf.default"]
    assert route["status"] == "excluded"
    assert route["exclusions"][0]["instead"] == [{"cast": {"float64": "float32"}}, "decompose"]
    assert plan["supplied"]["asin_.default"][0]["through"] == ["asin.default"]
    text = flagreg("plan", path).stdout
    assert f"mine -> {shown}" in text
    assert "supply foreach (decompose)" in text
    assert "then decompose as erf.default" in " ".join(
        flagreg("explain", path, "erf").stdout.split()
    )
    difference = flagreg("diff", "gcu300", path).stdout
    assert shown in difference
    assert "lossy cast added" in difference
    assert f"instead: {shown}" in flagreg("report", path, "--format", "markdown").stdout
    assert "erf" in flagreg("export", path, "--to", "flaggems").stdout
