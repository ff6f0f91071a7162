"""Launches at the limits of a grid, of a step budget, and of 32-bit offsets."""

import resource

import pytest
import torch
import triton
import triton.language as tl

import flagreg
from flagreg.dispatch import recovery
from flagreg.errors import NotSimulated
from flagreg.sim.faults import DeviceFault
from flagreg.sim.interpreter import budget

LIMITS = '[device]\ngrid-limits = [64, 3, 2]\n[provider]\non-error = "fall-back"\n'


@triton.jit
def _count(total):
    tl.atomic_add(total, 1.0)


@pytest.mark.parametrize("grid", [(65,), (1, 4), (1, 1, 3)])
def test_a_grid_beyond_the_limits_is_refused_before_it_runs(activate, grid):
    activate(LIMITS)
    total = torch.zeros(1).to("flagos")
    with pytest.raises(RuntimeError, match=r"invalid argument.*\(64, 3, 2\)"):
        _count[grid](total)
    _count[(0, 9, 9)](total)
    _count[(2, 3, 2)](total)
    assert total.item() == 12


@pytest.mark.parametrize("limits", ["[1, 2]", "[1, 2, 3, 4]", "[0, 1, 1]", "[1.5, 1, 1]", "7"])
def test_limits_are_three_positive_integers(overlay, limits):
    with pytest.raises(flagreg.ManifestError, match="grid-limits"):
        flagreg.activate(overlay(f"[device]\ngrid-limits = {limits}"), strict=True)


def test_a_diff_keeps_the_axes_apart():
    from flagreg.manifest.models import Device
    from flagreg.review.diff.settings import values

    device = Device.model_validate({"name": "x", "dispatch-key": "XPU", "grid-limits": [9, 2, 2]})
    assert values(device)["grid-limits",] == "[9, 2, 2]"


@pytest.mark.parametrize(
    ("text", "is_fault"),
    [
        ("Triton Error [CUDA]: invalid argument", False),
        ("Triton Error [HIP]:  Code: 9, Messsage: invalid configuration argument", False),
        ("Triton Error [CUDA]: an illegal memory access was encountered", True),
        ("Triton Error [CUDA]: unspecified launch failure", True),
        ("CUDA error: invalid argument", True),
    ],
)
def test_a_refused_launch_is_no_fault_unless_the_manifest_says_so(text, is_fault):
    assert recovery.is_fault(RuntimeError(text), ()) == is_fault
    assert recovery.is_fault(RuntimeError(text), ["error"])


def test_a_refused_launch_falls_back_unless_an_earlier_one_may_have_written(activate, plant):
    def launching(*grids):
        def kernel(x):
            for grid in grids:
                _count[grid](x)

        return kernel

    plant("abs", launching((65,)))
    plant("abs_", launching((65,)))
    plant("neg_", launching((1,), (65,)))
    activate(LIMITS)
    x = torch.tensor([-2.0]).to("flagos")
    with pytest.warns(flagreg.FlagregWarning, match="invalid argument"):
        assert (x.abs().item(), x.abs_().item()) == (2, 2)
    with pytest.raises(RuntimeError, match="invalid argument"):
        x.neg_()
    assert x.item() == 3


@triton.jit
def _mark(target, rounds):
    for _ in range(rounds):
        tl.atomic_add(target + tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), 1.0)


def test_only_the_corners_of_too_large_a_grid_run(activate):
    activate()
    marks = torch.zeros(200, 100).to("flagos")
    with budget.at_most(20_000), pytest.raises(NotSimulated, match="too long"):
        _mark[(100, 200)](marks, 1)
    assert marks.cpu().nonzero().tolist() == [[0, 0], [0, 1], [0, 99], [199, 0], [199, 99]]
    with budget.at_most(20_000), pytest.raises(DeviceFault, match="illegal memory access"):
        _mark[(100, 201)](marks, 1)


def test_a_long_loop_gives_up_early_and_a_short_one_runs(activate):
    activate()
    marks = torch.zeros(1).to("flagos")
    with budget.at_most(20_000), pytest.raises(NotSimulated, match="too long"):
        _mark[(1,)](marks, 10**6)
    with budget.at_most(20_000):
        _mark[(1,)](marks, 100)
    assert marks.item() == 102


@triton.jit
def _rows(source, target, stride, WIDE: tl.constexpr, BACK: tl.constexpr):
    rows = tl.arange(0, 4)
    far = source + (rows.to(tl.int64) if WIDE else rows) * stride
    if BACK:
        tl.store(far, tl.load(target + rows))
    else:
        tl.store(target + rows, tl.load(far))


def test_offsets_wrap_at_32_bits_in_memory_that_is_barely_touched(activate):
    activate()
    before, stride = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 2**30
    far = torch.empty_strided((4,), (stride,), dtype=torch.int8, device="flagos")
    far.copy_(torch.tensor([1, 2, 3, 4]))
    near = torch.zeros(4, dtype=torch.int8).to("flagos")
    _rows[(1,)](far, near, stride, True, False)
    assert near.tolist() == [1, 2, 3, 4]
    _rows[(1,)](far, near, stride, False, False)
    assert near.tolist() == [1, 2, 0, 0]
    with pytest.raises(DeviceFault, match="illegal memory access"):
        _rows[(1,)](far, near, stride, False, True)
    assert far.lcm_(near + 1).tolist() == [2, 6, 3, 4]  # on the CPU
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**18  # KiB
