"""The sort template gives the CPU's stable order, however its rows fall into blocks."""

import pytest
import torch
from support import left_the_device
from templating import DEFECTS, DEVICE, PORTABLE, both, on_both

SMALL = PORTABLE + "[device.tiles]\nsort = [{ block = [64, 32] }]\nmerge = [{ block = [16, 8] }]"


def with_ties(*shape, dtype=torch.float32):
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 3).round()
    if dtype.is_floating_point:
        x[x == 4], x[x == -4], x[x == 5], x[x == 6] = torch.nan, -torch.nan, torch.inf, -torch.inf
    return x.to(dtype)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((), 0, torch.float32),
        ((5, 3), 1, torch.bool),
        ((33, 2), 0, torch.bfloat16),
        ((2, 150), 1, torch.float32),
        ((70,), 0, torch.float16),
        ((97,), 0, torch.int8),
    ],
)
def test_a_sort_is_stable(repair, shape, dim, dtype, descending):
    act, x = repair(SMALL, defects=DEFECTS), with_ties(*shape, dtype=dtype)
    values, _ = both(
        lambda x: tuple(x.sort(dim=dim, descending=descending, stable=True)), *on_both(x)
    )
    assert (
        values.cpu()
        .signbit()
        .equal(x.sort(dim=dim, descending=descending, stable=True)[0].signbit())
    )
    assert not left_the_device(act)


def test_the_extremes_of_an_integer_dtype_come_before_the_padding(repair):
    repair(SMALL)
    x = torch.tensor([2**31 - 1, -(2**31), 0] * 15, dtype=torch.int32)
    for descending in (False, True):
        both(lambda x, d=descending: tuple(x.sort(descending=d, stable=True)), *on_both(x))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [0, 1, 5, 40])
def test_topk_is_the_start_of_a_stable_sort(repair, launched, k, largest):
    repair(SMALL, defects=DEFECTS)
    x = with_ties(2, 333)
    x[0, :300] = torch.nan
    right = [each[:, :k] for each in x.sort(dim=1, descending=largest, stable=True)]
    ours = list(x.to(DEVICE).topk(k, largest=largest))
    torch.testing.assert_close(ours, right, check_device=False, equal_nan=True)
    assert ("least_keys" in [each["name"] for each in launched]) == (k in (1, 5))
