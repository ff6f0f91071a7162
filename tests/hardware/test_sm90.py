"""configs/sm90.toml on a real Hopper GPU."""

import os
import sys

import pytest
import support
import torch
from fault_kinds import check_every_kind, rare_classes_are_drawn
from support import exclude, isolated, write_overlay

import flagreg

pytestmark = pytest.mark.hardware("sm90")


def rnd(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@isolated
def test_each_kind_of_fault_gives_the_right_value():
    check_every_kind("sm90")


@isolated
@pytest.mark.parametrize("manifest", ["sm90", "sm90-bare"])
def test_a_rare_first_or_last_class_is_drawn(manifest):
    torch.manual_seed(0)
    with flagreg.activate(manifest, strict=True):
        assert rare_classes_are_drawn("cuda").all()
    with flagreg.activate(manifest, strict=True, exclusions=False):
        assert not rare_classes_are_drawn("cuda").all()


@isolated
def test_diverted_scalars_are_bit_identical_to_native(tmp_path):
    x = rnd(256).half().cuda()
    calls = [lambda: x + 0.1, lambda: x * 0.1, lambda: x / 0.1, lambda: x.clone().mul_(0.1)]
    expected = [call().cpu() for call in calls]
    path = write_overlay(tmp_path, exclude("add", "mul", "div", when="rank = 1"), "sm90")
    with flagreg.activate(path, record=True, strict=True) as act:
        assert all(torch.equal(call().cpu(), y) for call, y in zip(calls, expected, strict=True))
        assert act.audit() == []
    assert act.stats()["mul.Tensor"] == {"kernel": 0, "diverted": 1}


@isolated
def test_a_kernel_of_pytorchs_gets_the_memory_format_that_it_asks_for():
    def gradient(device):
        x = rnd(2, 8, 3, 8).to(device).transpose(1, 2).requires_grad_()
        pooled = torch.nn.functional.adaptive_avg_pool2d(x, (5, 7))
        return torch.autograd.grad(pooled, x, rnd(2, 3, 5, 7).to(device))[0].cpu()

    with flagreg.activate("sm90", strict=True):
        torch.testing.assert_close(gradient("cuda"), gradient("cpu"))


@isolated
def test_capturing(tmp_path):
    x, graph = rnd(8).cuda(), torch.cuda.CUDAGraph()
    path = write_overlay(tmp_path, exclude("sin", when="capturing = true"), "sm90")
    with flagreg.activate(path, record=True, strict=True) as act:
        x.sin()
        with torch.cuda.graph(graph):
            y = x.sin()
    graph.replay()
    torch.testing.assert_close(y, x.sin())
    assert act.stats()["sin.default"] == {"kernel": 1, "diverted": 1}


@isolated
def test_an_in_place_op_falls_back_only_before_its_launch(tmp_path):
    os.environ["GEMS_VENDOR"] = "nvidia"
    import flag_gems

    def early(x):
        raise ValueError("early")

    def late(x):
        flag_gems.neg_(x)
        raise ValueError("late")

    flag_gems._FULL_CONFIG = (("abs_", early), ("neg_", late))
    x = torch.tensor([-2.0], device="cuda")
    with flagreg.activate(write_overlay(tmp_path, "", "sm90"), strict=True):
        with pytest.warns(flagreg.FlagregWarning, match="early"):
            assert x.abs_().item() == 2
        with pytest.raises(ValueError, match="late"):
            x.neg_()
    assert x.item() == -2


def test_run_leaves_cuda_for_the_program_to_start():
    source = (
        "import torch; assert not torch.cuda.is_initialized();"
        "assert torch.ones(2, device='cuda').sin().sum().item() > 1"
    )
    result = support.flagreg(
        "run", "sm90", "--report", "--strict", "--", sys.executable, "-c", source
    )
    assert result.returncode == 0, result.stderr
    assert "generic kernel flag_gems.ops.sin:sin" in result.stderr


@isolated
def test_a_number_that_pytorch_puts_on_the_device_reaches_no_python_kernel():
    x = rnd(8).sort().values.cuda()
    calls = [lambda: 2 ** x.double(), lambda: torch.bucketize(0.1, x)]
    calls += [lambda: torch.isin(1, x.round().repeat(40)), lambda: torch.searchsorted(x, 0.1)]
    expected = [call() for call in calls]
    for record in (False, True):
        with flagreg.activate("sm90", record=record, strict=True):
            assert all(torch.equal(call(), y) for call, y in zip(calls, expected, strict=True))
