"""Refused launches, graph capture and drawn configurations on a real Hopper GPU."""

import os

import pytest
import torch
from support import isolated, write_overlay

import flagreg
from flagreg.device.accelerator import Accelerator
from flagreg.rules.check import check

pytestmark = pytest.mark.hardware("sm90")


def whole_numbers(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).half()


def replayed(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    graph.replay()
    return result.cpu()


@isolated
def test_a_refused_launch_falls_back(tmp_path):
    os.environ["GEMS_VENDOR"] = "nvidia"
    import flag_gems

    flag_gems._FULL_CONFIG = (("abs", lambda x: flag_gems.bmm(x, x)),)
    x = whole_numbers(2**16 + 1, 2, 2)
    flagreg.activate(write_overlay(tmp_path, "", "sm90"), strict=True)
    with pytest.warns(flagreg.FlagregWarning, match="invalid argument"):
        assert torch.equal(x.cuda().abs().cpu(), x.abs())


@isolated
def test_a_signature_may_first_be_seen_under_capture(tmp_path):
    os.environ["FLAGGEMS_CACHE_DIR"] = f"{tmp_path}/cache"
    host = whole_numbers(40, 40)
    a, repeats = host.cuda(), torch.tensor([2, 0, 1]).cuda()
    with flagreg.activate("sm90", record=True, strict=True) as act:
        product = replayed(lambda: torch.addmm(a, a, a))
        repeated = replayed(lambda: torch.repeat_interleave(repeats, output_size=3))
    assert torch.equal(product, torch.addmm(host, host, host))
    assert repeated.tolist() == [0, 0, 2]
    assert act.stats()["addmm.default"] == {"kernel": 1, "diverted": 0}
    assert "would synchronise under capture" in act.report()


@isolated
def test_drawn_configurations_give_the_right_product():
    host, accelerator = whole_numbers(72, 72), Accelerator(check("sm90").manifest)
    a = host.cuda()
    with flagreg.activate("sm90", exclusions=False, record=True, strict=True) as act:
        for seed in range(3):
            accelerator.draw_configs(seed)
            assert torch.equal((a @ a).cpu(), host @ host)
    assert act.stats()["mm.default"]["kernel"] == 3
