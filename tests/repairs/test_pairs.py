"""int64 on a chip with 32-bit lanes, against the CPU, around the values where a word overflows."""

import itertools
import operator
import random
from functools import partial

import pytest
import torch
from support import left_the_device
from templating import DEVICE

from flagreg.sim import DEFECTS

LEAST, MOST = -(2**63), 2**63 - 1
EDGES = sorted(
    {
        min(sign * 2**power + off, MOST)
        for sign, power, off in itertools.product((1, -1), (0, 31, 32, 63), (0, 1))
    }
    | {2**31 - 1, 2**32 - 1, -(2**31) - 1, -(2**32) - 1, 7}
)


def drawn(*shape, seed=0):
    """Integers of every length in bits."""
    rng, count = random.Random(seed), torch.Size(shape).numel()
    values = [rng.randint(LEAST, MOST) >> rng.randrange(64) for _ in range(count)]
    return torch.tensor(values).view(shape)


def operands():
    """Each edge with each other, and as many drawn."""
    pairs = torch.cartesian_prod(torch.tensor(EDGES), torch.tensor(EDGES))
    return torch.cat([pairs, drawn(*pairs.shape)]).T.contiguous()


@pytest.fixture
def exact(repair):
    """Holds a function to the CPU's bits, with no call through the CPU."""
    act = repair(defects=DEFECTS)

    def check(function, *tensors):
        found, right = function(*(x.to(DEVICE) for x in tensors)), function(*tensors)
        named = lambda text: f"{function}: {text}"  # noqa: E731
        torch.testing.assert_close(found, right, check_device=False, rtol=0, atol=0, msg=named)
        assert not left_the_device(act), function

    return check


def test_arithmetic_wraps(exact):
    for name in ("add", "sub", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge"):
        exact(getattr(operator, name), *operands())
    for function in (torch.maximum, torch.minimum, torch.logical_and, partial(torch.add, alpha=-3)):
        exact(function, *operands())
    for function in (torch.neg, torch.abs, torch.sign, torch.bitwise_not, torch.square, torch.relu):
        exact(function, operands()[0])
    exact(lambda x, y: torch.where(x < y, x, y * 2**33 - 2**31), *operands())
    exact(lambda x, y: (x.clamp(-(2**32), 2**31), x.clamp(max=y), x.clone().add_(y)), *operands())
    exact(lambda x, y: (x + y.int(), x * (y > 0), x[1::2] - y[:1]), *operands())


def test_a_range_may_be_given_in_whole_floats(exact):
    exact(lambda x: torch.arange(2.0**33, -1, -(2.0**31), dtype=x.dtype, device=x.device), drawn(1))


def test_division_rounds_as_asked(exact):
    x, y = operands()
    is_defined = (y != 0) & ((x != LEAST) | (y != -1))  # the CPU traps on the others
    small = torch.randint(1, 99, (2, 50)) * torch.tensor([1, -1]).repeat(25)
    for function in (torch.floor_divide, torch.remainder, torch.fmod):
        exact(function, x[is_defined], y[is_defined])
        exact(function, small[0].flip(0), small[1])
    exact(partial(torch.div, rounding_mode="trunc"), x[is_defined], y[is_defined])
    exact(lambda x: (x // 7, x % -(2**40), x / 4), x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_a_division_by_zero_raises_as_on_the_cpu(repair, dtype):
    repair()
    x = torch.arange(5, dtype=dtype).to(DEVICE)
    for divide in (operator.floordiv, operator.mod, partial(torch.div, rounding_mode="trunc")):
        for good in (2, 3, 5, 6, x + 1, x + 2, x + 3):  # so that the call is replayed
            divide(x, good).cpu()
        for bad in (0, x):
            with pytest.raises(RuntimeError, match="divided by 0"):
                divide(x, bad).cpu()
    assert (x[1:] / 0).isinf().all()
    assert (x[:0] // 0).tolist() == []


def test_shifts_cross_the_words(exact):
    x, by = torch.cartesian_prod(
        torch.tensor(EDGES), torch.tensor([0, 1, 31, 32, 33, 62, 63, 64])
    ).T
    exact(lambda x, by: (x << by, x >> by, x << 40, x >> 3), x, by)


def test_conversions_round_once(exact):
    ties = torch.tensor([2**40 + 2**16, 2**40 + 2**16 + 1, 2**62 + 3 * 2**38, 2**33 + 2**9 + 1])
    x = torch.cat([operands()[0], ties, -ties])
    for dtype in (torch.float32, torch.int32, torch.int16, torch.uint8, torch.bool):
        exact(lambda x, dtype=dtype: (x.to(dtype), x.clamp(max=2**62).to(dtype).long()), x)
    exact(torch.Tensor.long, torch.tensor([0.9, -0.9, -1.5, 2.0**31, -(2.0**31) - 256, 3e18]))


def test_ranges_and_draws_pass_32_bits(exact):
    exact(lambda x: torch.arange(-(2**61), 2**61, 2**57 + 1, device=x.device), drawn(1))
    exact(lambda x: torch.arange(2**31 - 5, 2**31 + 5, device=x.device), drawn(1))
    for low, high in ((2**32 - 2, 2**32 + 2), (-(2**62), 2**62), (-3, 3 * 2**33)):
        draws = torch.randint(low, high, (2000,), device=DEVICE).tolist()
        quarters = [(each - low) * 4 // (high - low) for each in draws]
        assert all(400 < quarters.count(n) < 600 for n in range(4))
        assert set(quarters) == set(range(4))
    # The remainder of 64 bits is uneven over so wide a range, and the CPU's is too.
    ours, cpus = (
        torch.randint(3 * 2**61, (8000,), device=on).cpu() >> 61 for on in (DEVICE, "cpu")
    )
    torch.testing.assert_close(ours.bincount(), cpus.bincount(), rtol=0, atol=300)


@pytest.mark.parametrize("shape", [(5, 37), (2, 5000)], ids=str)
def test_totals_and_extremes(exact, shape):
    x = drawn(*shape)
    x[0, : len(EDGES)], x[1, -2:] = torch.tensor(EDGES), MOST
    exact(lambda x: (x.sum(), x.sum(0), x.sum(1), (x > 0).sum(), x.int().sum(1)), x)
    exact(lambda x: (x.cumsum(1), (x > 0).cumsum(1), (x | 1).cumprod(1), (x | 1).prod(1)), x)
    exact(lambda x: (x.amin(), x.amax(1), tuple(x.max(1)), x.argmin(), x.any(1)), x)
    exact(lambda x: (tuple(x.cummax(1)), tuple(x.cummin(1))), x[:, :40])


def test_order_is_by_the_whole_value(exact):
    x = torch.cat([torch.tensor(EDGES * 2), drawn(30)]).view(2, -1)
    exact(lambda x: [tuple(x.sort(stable=True, descending=way)) for way in (False, True)], x)
    exact(lambda x: (x.topk(5).values, x.topk(2, 0, largest=False).values), x)
    exact(torch.searchsorted, torch.tensor(EDGES), x)


def test_scattered_totals_carry(exact):
    index, values = torch.randint(6, (70,)), drawn(70)
    exact(lambda x, index, values: x.index_add(0, index, values), drawn(7), index, values)
    for kind in ("sum", "amax", "amin"):
        exact(lambda x, *rest, kind=kind: x.scatter_reduce(0, *rest, kind), drawn(7), index, values)
