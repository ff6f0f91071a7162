"""The portable kernels' own math functions, for a chip with no libdevice, against float64."""

import math

import numpy as np
import pytest
import torch
from support import left_the_device

from flagreg.sim import DEFECTS

BARE = "[device]\nlibdevice = []"
COUNT = 4000
MOST_ULPS = {
    **dict.fromkeys(("ceil", "floor", "trunc", "round", "copysign"), 0),
    **dict.fromkeys(("sqrt", "exp", "exp2", "log", "log2", "log10"), 1),
    **dict.fromkeys(("rsqrt", "expm1", "log1p", "sin", "cos", "atan", "atan2", "hypot"), 2),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "asin", "acos", "erf"), 3),
    **dict.fromkeys(("sigmoid", "tan", "erfinv", "pow", "erfc", "lgamma"), 4),
}
FLOAT = torch.finfo(torch.float32)
EDGES = [0, 2**-149, FLOAT.tiny, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 1.5, 2, 2.5, 3, 88.72, 89.4, 103.9]
EDGES += [2**23 + 1, 2**24, FLOAT.max, math.inf, math.nan]
EDGES += [math.pi, 16367173 * 2**72]  # the last is the float32 nearest to a multiple of pi/2


def samples(seed):
    """Any bits, the ranges in which functions change most, the neighbours of 1, and quarters."""
    source = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, (COUNT,), generator=source, dtype=torch.int32)
    even = torch.rand(COUNT, generator=source) * 2 - 1
    spread = [even, even * 4, even * 12, even * 110, 1 + even**9, (even * 40).round() / 4]
    return torch.cat([bits.view(torch.float32), *spread])


def operands(name, seed=0):
    edges = torch.tensor(EDGES)
    edges = torch.cat([edges, -edges])
    x = samples(seed)
    if name not in ("atan2", "hypot", "pow", "copysign"):
        return [torch.cat([edges, x])]
    y = samples(seed + 1)
    anywhere = y[torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))]
    in_range = y.clamp(-100, 100) / x.abs().log()  # powers that neither overflow nor vanish
    pairs = torch.cartesian_prod(edges, edges)
    return torch.cat([pairs[:, 0], x, x, x]), torch.cat([pairs[:, 1], y, anywhere, in_range])


def ulps(name, found, given):
    exact = getattr(torch, name)(*(x.double() for x in given))
    size = exact.abs().clamp(min=FLOAT.tiny)
    if name == "lgamma":  # see its docstring
        size = size.where((given[0] > -2) | (given[0] < -10), size.clamp(min=8))
    if name == "sigmoid":  # as in PyTorch, it is 0 once e^-x overflows
        size = size.where(given[0] > -88, 2.0**-100)
    error = (found - exact).abs() / size.log2().floor().sub(23).exp2()
    is_same = (found == exact.float()) | (found.isnan() & exact.isnan())
    has_wrong_sign = (found.signbit() != exact.signbit()) & (exact.float() == 0)
    return error.nan_to_num(math.inf).where(~is_same, 0).where(~has_wrong_sign, math.inf)


@pytest.fixture
def compute(portable):
    kernels = portable("", "KERNELS")

    def run(name, *given):
        key = {"pow": "pow.Tensor_Tensor", "copysign": "copysign.Tensor"}.get(name)
        given = [x.to("flagos") for x in given]
        return kernels[key or f"{name}.default"](torch.empty_like(given[0]), *given).cpu()

    return run


def fuse_multiply_adds(monkeypatch):
    """Has the simulator add a product before it is rounded, as a GPU's compiler may."""
    from flagreg.sim.interpreter.builder import Builder, handle_of

    def multiply(builder, x, y):
        product = builder.binary_op(x, y, np.multiply)
        product.attr["exact"] = x.data.astype(np.float64) * y.data
        return product

    def fused(op):
        return lambda builder, x, y: handle_of(
            op(*(each.attr.get("exact", each.data) for each in (x, y))), x.dtype.scalar
        )

    monkeypatch.setattr(Builder, "create_fmul", multiply)
    monkeypatch.setattr(Builder, "create_fadd", fused(np.add))
    monkeypatch.setattr(Builder, "create_fsub", fused(np.subtract))


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.long)])
def test_each_is_right_to_a_few_ulps(repair, compute, portable, monkeypatch, is_fused):
    repair(BARE)
    if is_fused:
        fuse_multiply_adds(monkeypatch)
    assert portable(".functions", "OWN").keys() <= MOST_ULPS.keys()
    wrong = {}
    for name, most in MOST_ULPS.items():
        given = operands(name)
        error, at = ulps(name, compute(name, *given), given).max(0)
        if error > most:
            wrong[name] = error.item(), [x[at].item() for x in given]
    assert wrong == {}


def test_round_numbers_give_round_results(repair, compute):
    repair(BARE)
    n, ten = torch.arange(-149.0, 128), torch.arange(11.0)
    assert compute("exp2", n).equal(n.exp2())
    assert compute("log2", n.exp2()).equal(n)
    assert compute("log10", 10**ten).equal(ten)
    x, y = torch.cartesian_prod(torch.arange(-15.0, 16), torch.arange(7.0)).T.contiguous()
    assert compute("pow", x, y).equal((x.double() ** y).float())


@pytest.mark.filterwarnings("ignore")
def test_half_precision_stays_on_the_device_and_float64_is_declined(repair, compute):
    act, x = repair(BARE, defects=DEFECTS), torch.tensor([0.3, 2.5, 40])
    for dtype in (torch.half, torch.bfloat16):
        torch.testing.assert_close(x.to("flagos", dtype).lgamma().cpu(), x.to(dtype).lgamma())
    assert not left_the_device(act)
    with pytest.raises(NotImplementedError, match=r"libdevice has no lgamma for torch\.float64"):
        compute("lgamma", x.double())
