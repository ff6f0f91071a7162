"""`flagreg export` writes names that work, and never excludes less than the manifest."""

from pathlib import Path

import pytest
import yaml
from support import exclude, forked

from flagreg import activate
from flagreg.aten.names import to_key
from flagreg.cli import app
from flagreg.review.lists.writing import Target
from flagreg.rules.check import check

BODY = (
    exclude("_log_softmax", "sort.stable", "msort")
    + exclude("abs.default", when="rank = 0", more='id = "scalars"')
    + exclude("div.Scalar")
    + exclude("neg.default", more='id = "old"\nversions.torch = "<2"')
)
FUNCTIONS = ["abs", "log_softmax", "neg", "sort_stable", "true_divide"]


def routes(reference):
    checked = check(reference)
    return checked.table.routes


def test_each_format_is_what_its_runtime_reads(cli, manifest):
    def read(target):
        return yaml.safe_load(cli("export", manifest(BODY), "--to", target).out)

    assert sorted(read("flaggems")["exclude"]) == FUNCTIONS
    assert sorted(read("vllm")["flagos_blacklist"]) == FUNCTIONS
    assert sorted(read("sglang")["flagos_blacklist"]) == FUNCTIONS
    assert sorted(read("flagscale")["model"]["flag_gems_unused"]) == FUNCTIONS
    assert read("comma") == ",".join(FUNCTIONS)
    assert sorted(read("flaggems-blacklist")["unsupported_operators"], key=str) == [
        {"name": name, "reason": "Gives the wrong result."} for name in FUNCTIONS
    ]
    included = read("flaggems-include")["include"]
    assert "sort" in included
    assert set(FUNCTIONS).isdisjoint(included)


def test_it_says_what_was_widened(cli, manifest):
    said = " ".join(cli("export", manifest(BODY), "--to", "vllm").err.split())
    assert "abs.default: scalars diverts only the calls where an input's rank is 0." in said
    assert (
        "div.Tensor, divide.Scalar, divide.Tensor, true_divide.Scalar, true_divide.Tensor: " in said
    )
    assert "neg.default: a list has no versions, though old needs torch <2" in said
    assert "export again after an upgrade: msort." in said
    assert "leaves 414 ops on FlagGems, where the manifest leaves 421." in said
    assert "Widened" not in cli("export", manifest(exclude("abs")), "--to", "vllm").err
    assert "Patches: environment" in cli("export", "gcu300", "--to", "vllm").err


def test_torch_fl_gets_overloads_and_the_devices_backend(cli, manifest):
    result = cli("export", manifest(BODY), "--to", "torch-fl")
    lines = [line for line in result.out.splitlines() if line and not line.startswith("#")]
    names = "_log_softmax _log_softmax.out msort msort.out sort.stable abs div.Scalar neg"
    assert lines == [f"{name} = cuda" for name in names.split()]
    assert "div.Tensor" not in result.err
    assert "\nstack = gcu\n" in cli("export", "gcu300", "--to", "torch-fl").out

    other = manifest('[device]\ndispatch-key = "XPU"\n[provider]\nvendor = "acme"\n' + BODY)
    assert cli("export", other, "--to", "torch-fl").status == 2
    assert cli("export", other, "--to", "torch-fl", "--backend", "acme").status == 2
    assert "abs = musa" in cli("export", other, "--to", "torch-fl", "--backend", "musa").out


@pytest.mark.parametrize("target", [target.value for target in Target])
def test_importing_an_export_excludes_no_less(cli, tmp_path, target):
    assert cli("export", "sm90", "--to", target, "-o", "list").status == 0
    result = cli("import", "list", "--extends", "base.toml", "-o", "back.toml")
    assert "stayed registered" not in result.err
    back = routes("back.toml")
    held = [key for key, route in routes("sm90").items() if route.exclusions]
    assert {back[key].status for key in held} == {"excluded"}
    assert any(route.status == "registered" for route in back.values())
    if target not in ("comma", "flaggems-include"):
        assert check("back.toml").problems == ()  # so every reason came back


def test_a_manifest_that_excludes_nothing_gives_an_empty_list(cli):
    assert yaml.safe_load(cli("export", "base.toml", "--to", "vllm").out) == {
        "flagos_blacklist": []
    }


def test_it_replaces_only_its_own_output(cli, tmp_path):
    (tmp_path / "plugin.yaml").write_text("prefer: flagos\n")
    assert cli("export", "sm90", "--to", "vllm", "-o", "plugin.yaml").status == 2
    assert (tmp_path / "plugin.yaml").read_text() == "prefer: flagos\n"
    for target in ("comma", "vllm", "vllm"):
        assert cli("export", "sm90", "--to", target, "-o", "mine.yaml").status == 0


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcu300", "sm90"])
@forked
def test_flaggems_itself_registers_nothing_that_the_manifest_excludes(name, tmp_path):
    import torch

    activate(name, simulate=True, strict=True).close()  # imports FlagGems for this vendor
    import flag_gems

    def export(target):
        path = f"{tmp_path}/{target}"
        app(["export", name, "--to", target, "-o", path], standalone_mode=False)
        return path

    def registered(enable, **options):
        library = torch.library.Library("aten", "IMPL")
        enable(lib=library, **options)
        library._destroy()
        return set(map(to_key, flag_gems.all_registered_keys()))

    held = {key for key, route in routes(name).items() if route.exclusions}
    assert len(held & registered(flag_gems.enable, unused=[])) > 300
    # aten's names are what a list must not have.
    assert held & registered(flag_gems.enable, unused=[key.partition(".")[0] for key in held])

    names = Path(export("comma")).read_text().strip().split(",")
    for keys in (
        registered(flag_gems.enable, unused=names),
        registered(flag_gems.enable, unused=export("flaggems")),
        registered(flag_gems.only_enable, include=export("flaggems-include")),
    ):
        assert keys.isdisjoint(held)
        assert "bitwise_not.default" in keys
