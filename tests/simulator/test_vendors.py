"""`flagreg init`, and FlagGems' vendors on a machine with none of their software."""

import json
import sys
from pathlib import Path

import pytest
import support
import torch
from support import forked

import flagreg
from flagreg.compat import modules
from flagreg.errors import NotSimulated
from flagreg.providers.flag_gems import vendors
from flagreg.rules.check import check

VENDORS = vendors.installed(Path(modules.find("flag_gems").origin).parent)
MTHREADS = """schema = 1
extends = "generic"
device = { name = "musa", dispatch-key = "PrivateUse1" }
provider = { vendor = "mthreads" }
"""


@pytest.mark.long
@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendor_starts_as_the_docs_say(tmp_path, vendor):
    assert support.flagreg("init", vendor, cwd=tmp_path).returncode == 0
    checked = check(tmp_path / f"{vendor}.toml")
    assert [problem for problem in checked.problems if problem.severity != "warning"] == []
    row = f"| `{vendor}` | `{checked.manifest.device.name}` | {checked.table.counts()['vendor']} |"
    assert row in (support.ROOT / "docs" / "adding-a-vendor.md").read_text()


@pytest.mark.long
def test_verify_names_the_extension_that_is_missing(tmp_path):
    support.flagreg("init", "ascend", cwd=tmp_path)
    options = ("--simulate", "--workers=1", "--json", "--ops=sum.dim_IntList")
    results = json.loads(support.flagreg("verify", "ascend.toml", *options, cwd=tmp_path).stdout)
    assert "extension for blocks whose size" in json.dumps(results["ops"])
    assert not any("power of" in finding["detail"] for finding in results["findings"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["acsend"], "did you mean `ascend`"),
        (["Ascend"], "ascend.toml exists already"),
        (["metax", "-o", "metax.json"], "must end in .toml"),
    ],
)
def test_init_overwrites_nothing_and_names_a_mistake(tmp_path, arguments, message):
    (mine := tmp_path / "ascend.toml").write_text("mine")
    result = support.flagreg("init", *arguments, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")


def test_generic_kernels_never_stand_for_a_vendors_in_silence(tmp_path, monkeypatch):
    (ops := tmp_path / "_acme" / "ops").mkdir(parents=True)
    (ops / "__init__.py").write_text("import torch_acme")
    monkeypatch.syspath_prepend(tmp_path)
    (ops.parent / "__init__.py").touch()
    acme = vendors.Vendor(ops.parent)
    assert acme.imports == ["torch_acme"]
    with pytest.raises(flagreg.ActivationError, match=r"acme's own kernels: .* 'torch_acme'"):
        acme.require_its_kernels()


@pytest.mark.long
@forked
def test_a_vendors_plain_kernels_run_and_the_rest_name_their_extension(tmp_path):
    (path := Path(tmp_path, "mine.toml")).write_text(MTHREADS)
    x = torch.randn(4, 8)
    with flagreg.activate(path, simulate=True, record=True, strict=True) as act:
        torch.testing.assert_close(x.to("musa").log().cpu(), x.log(), equal_nan=True)
        with pytest.raises(NotSimulated, match=r"extension .*musa\.libdevice\.fast_gelu"):
            torch.nn.functional.gelu(x.to("musa"))
    assert "vendor kernel _mthreads.ops.log" in act.report()
    assert sys.modules["torch_musa"].current_device() == 0
