"""Kernels mean on the simulator what they mean to Triton's compiler."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from flagreg.sim.faults import DeviceFault


@pytest.fixture(autouse=True)
def _active(activate):
    activate()


def apply(function, x, dtype=None):
    """Run a function of one block."""
    out = torch.zeros(len(x), dtype=dtype or x.dtype).to("flagos")
    _apply[(1,)](x.to("flagos"), out, function, len(x))
    return out.cpu()


@triton.jit
def _apply(source, target, FUNCTION: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(target + lanes, FUNCTION(tl.load(source + lanes)))


@triton.jit
def _between(x):
    return (x > 1 and x < 4) or not (x > 0)


def test_and_or_and_not_work_lane_by_lane():
    assert apply(_between, torch.arange(8)).tolist() == [1, 0, 1, 1, 0, 0, 0, 0]


@triton.jit
def _square_plus(x):
    return x * x + x


def test_bfloat16_rounds_each_step_to_nearest_even():
    x = torch.randn(256).bfloat16()
    assert torch.equal(apply(_square_plus, x), x * x + x)


@triton.jit
def _special(x):
    return libdevice.pow(libdevice.tanh(x), 2.0) + libdevice.erf(x) + libdevice.fmod(x, 0.5)


def test_libdevice():
    x = torch.randn(16)
    torch.testing.assert_close(apply(_special, x), x.tanh() ** 2 + x.erf() + x.fmod(0.5))


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def _running_maximum(x):
    return tl.associative_scan(x, 0, _larger) + x.argmax(0) + tl.cumprod(x, 0, reverse=True)


def test_reductions_and_scans():
    x = torch.randn(8)
    expected = x.cummax(0).values + x.argmax() + x.flip(0).cumprod(0).flip(0)
    torch.testing.assert_close(apply(_running_maximum, x), expected)


@triton.jit
def _loop(x):
    for step in range(3):
        x += step.to(tl.float32) + min(step, 1)
    return x


def test_a_loop_variable_is_a_tensor():
    assert apply(_loop, torch.zeros(2)).tolist() == [5, 5]


@triton.jit
def _store(target, offset):
    tl.store(target + offset, 1.0)


def test_a_write_outside_the_operands_is_a_fault():
    with pytest.raises(DeviceFault, match="illegal memory access"):
        _store[(1,)](torch.zeros(4).to("flagos"), 4)


def test_a_launch_across_devices_is_refused():
    with pytest.raises(DeviceFault, match="on flagos:0, with an operand on flagos:1"):
        _store[(1,)](torch.zeros(4).to("flagos:1"), 0)
    with pytest.raises(ValueError, match="pointer argument is on cpu"):
        _store[(1,)](torch.zeros(4), 0)


@triton.jit
def _accumulate(total):
    tl.atomic_add(total, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_program_of_a_grid_runs(dtype):
    total = torch.zeros(1, dtype=dtype).to("flagos")
    _accumulate[(2, 3, 4)](total)
    assert total.item() == 12
