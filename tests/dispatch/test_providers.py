"""A second provider needs a folder and a name, and gets rules, fallback and reports."""

import sys
from pathlib import Path

import pytest
import torch
from support import exclude, forked

import flagreg
from flagreg import providers
from flagreg.manifest import models
from flagreg.providers import snapshot
from flagreg.rules.check import check

PROVIDER = """\
import importlib

from flagreg.providers import Implementation, Provider


class PROVIDER(Provider):
    def kernels(self):
        library = importlib.import_module(self.package)
        return {key: Implementation(kernel) for key, kernel in library.KERNELS.items()}
"""
LIBRARY = """
import torch, triton, triton.language as tl

@triton.jit
def negate(x, out):
    tl.store(out + tl.program_id(0), -tl.load(x + tl.program_id(0)))

def neg(x):
    negate[(x.numel(),)](x, out := torch.empty_like(x))
    return out

def broken(x):
    raise ValueError("not written yet")

KERNELS = {"neg.default": neg, "abs.default": broken, "sin.default": broken}
"""
MANIFEST = """schema = 1
device = { name = "flagos", dispatch-key = "PrivateUse1" }
provider = { name = "tiny", vendor = "any", on-error = "fall-back" }
[[patch]]
name = "fast-launch"
reason = "Small calls are slow."
"""


@forked
def test_a_ten_line_provider(tmp_path):
    folder = Path(tmp_path)
    (folder / "providers").mkdir()
    (folder / "providers" / "tiny.py").write_text(PROVIDER)
    (folder / "tiny.py").write_text(LIBRARY)
    path = folder / "tiny.toml"
    path.write_text(MANIFEST + exclude("sin") + exclude("neg", when="contiguous = false"))
    with pytest.raises(flagreg.ManifestError, match="unknown provider `tiny`"):
        check(path)
    models.PROVIDERS["tiny"] = "Tiny"
    providers.__path__.append(str(folder / "providers"))
    sys.path.insert(0, str(folder))

    x = torch.linspace(-1, 1, 6)
    with flagreg.activate(path, simulate=True, record=True, strict=True) as act:
        for function in (*[torch.neg] * 3, lambda x: x[::2].neg(), torch.sin):
            assert torch.equal(function(x.to(act.device)).cpu(), function(x))
        with pytest.warns(flagreg.FlagregWarning, match="its Tiny kernel raised ValueError"):
            assert torch.equal(x.to(act.device).abs().cpu(), x.abs())
        assert act.audit() == []
    assert act.stats() == {
        "abs.default": {"kernel": 0, "diverted": 0, "fallback": 1},
        "neg.default": {"kernel": 3, "diverted": 1},
    }
    assert "3 calls ran on Tiny" in act.report()

    inventory = folder / "inventory.json"
    inventory.write_text(snapshot.complete(providers.create(check(path).manifest.provider)).dumps())
    statuses = {key: route.status for key, route in check(path, inventory).table.routes.items()}
    assert list(statuses.values()) == ["registered", "conditional", "excluded"]
    assert "flag_gems" not in sys.modules
