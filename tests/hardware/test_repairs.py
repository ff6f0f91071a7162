"""Repairs and the portable kernels, compiled for a real Hopper GPU."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from portable_calls import MODEL_OPS, check
from support import ROOT, isolated

import flagreg

pytestmark = pytest.mark.hardware("sm90")


def steps(x, index):
    """Sizes that are multiples of 16, for which the compiler loads several elements at once."""
    pooled = F.max_pool2d(x.view(2, 8, 16, 16), 2).relu()
    loss = F.cross_entropy(x, index[0]) + pooled.sum() + x[index[1]].amax(0).sum()
    return *torch.autograd.grad(loss, x), x.argmax(1), x.sort().indices, torch.cat([index, index])


@isolated
def test_repaired_calls_give_natives_results_and_are_counted(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(64, 64, device="cuda", requires_grad=True)
    index = torch.randint(64, (16, 64), device="cuda")
    right = steps(x, index)
    path = Path(tmp_path, "always.toml")
    path.write_text('schema = 1\nextends = "sm90"\n[provider]\nrepairs = "always"')
    with flagreg.activate(path, record=True, strict=True) as act:
        ours = steps(x, index)
    torch.testing.assert_close(ours, right)
    calls = act.usage()["calls"]
    assert {call["via"] for call in calls} == {"provider", "vendored"}, calls


@isolated
def test_the_rarer_ops_give_the_cpus_results():
    """`verify` has no samples for some, such as the fused optimisers and the quantised products."""
    with flagreg.activate(ROOT / "examples" / "acme.toml", record=True, strict=True) as act:
        for name, call in MODEL_OPS.items():
            check(act, name, call)
