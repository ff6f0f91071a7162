"""The defect models act on what a kernel does, and gcu300's exclusions keep clear of them."""

import signal

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import call_in_new_process, drop
from triton.language.extra import libdevice

import flagreg
from flagreg.sim import DEFECTS

pytestmark = pytest.mark.usefixtures("simulator")
RAISE = '[provider]\non-error = "raise"\n'
MULTIPLES = torch.arange(1.0, 1001.0) * 3


@triton.jit
def _modulo(x, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(x + lanes, tl.load(x + lanes) % 3.0)


@triton.jit
def _widen(x, offset):
    tl.store(x + offset.to(tl.int64), 1.0)


def test_models_are_opt_in_and_named(activate):
    activate(drop("float-modulo"))
    assert not (MULTIPLES.to("flagos") % 3).any()
    assert "modelling float-modulo" in activate(defects=["float-modulo"]).report()
    with pytest.raises(ValueError, match="did you mean `float-modulo`"):
        activate(defects=["float_modulo"])
    with pytest.raises(ValueError, match="simulate=True"):
        flagreg.activate("gcu300", defects=["float-modulo"])


@pytest.mark.parametrize(
    "function",
    [lambda x: x % 3, lambda x: x.div(torch.full_like(x, -3), rounding_mode="floor")],
    ids=["remainder", "floor division"],
)
def test_float_modulo(activate, function):
    with activate(RAISE + drop("float-modulo"), defects=["float-modulo"]):
        wrong = function(MULTIPLES.to("flagos")).cpu() != function(MULTIPLES)
        assert 0.05 < wrong.float().mean() < 0.15
        assert torch.equal(function(MULTIPLES.to("flagos") + 1).cpu(), function(MULTIPLES + 1))
    activate(RAISE, defects=["float-modulo"])
    assert torch.equal(function(MULTIPLES.to("flagos")).cpu(), function(MULTIPLES))


def test_int64_fill(activate, no_envelopes):
    def filled(dtype):
        return torch.empty(4, dtype=dtype, device="flagos").fill_(42).tolist()

    with activate(RAISE + drop("int64-fill") + drop("portable-arithmetic"), defects=["int64-fill"]):
        assert filled(torch.int32) == [42] * 4 != filled(torch.int64)
    activate(RAISE + drop("portable-arithmetic"), defects=["int64-fill"])
    assert filled(torch.int64) == [42] * 4


@pytest.mark.parametrize("function", [lambda x: x.var(1), lambda x: x.sort().values])
def test_int64_widening(activate, function):
    x = torch.randn(4, 8)
    with (
        activate(RAISE + drop("int64-widening"), defects=["int64-widening"]),
        pytest.raises(RuntimeError, match="int64-widening: cannot compile"),
    ):
        function(x.to("flagos"))
    activate(RAISE, defects=["int64-widening"])
    torch.testing.assert_close(function(x.to("flagos")).cpu(), function(x))


def test_a_users_own_kernel_meets_them_too(activate):
    activate(defects=DEFECTS)
    x = MULTIPLES[:512].to("flagos")
    _modulo[(1,)](x, 512)
    assert x.cpu().any()
    with pytest.raises(RuntimeError, match="cannot compile _widen"):
        _widen[(1,)](x, 2)


@triton.jit
def _fill(x, value):
    tl.store(x, value)


@triton.jit
def _fill_from(x, values, CONSTANTS: tl.constexpr):
    tl.store(x, CONSTANTS[0] if values is None else values[0])


@triton.jit
def _apply(x, NAME: tl.constexpr):
    tl.store(x, getattr(libdevice, NAME)(tl.load(x)))


@pytest.mark.parametrize(
    ("name", "kernel", "accepted", "refused"),
    [
        ("64-bit-arguments", _fill, (torch.int32, 2**31 - 1), (torch.int32, 2**31)),
        ("64-bit-arguments", _fill, (torch.int32, 2), (torch.int64, 2)),
        ("64-bit-arguments", _fill, (torch.float32, 0.1), (torch.float64, 0.1)),
        ("tuple-arguments", _fill_from, (torch.int32, None, (2, 3)), (torch.int32, (2, 3), None)),
        ("libdevice", _apply, (torch.float32, "exp"), (torch.float32, "cos")),
    ],
)
def test_the_compiler_refuses_what_it_lacks(activate, name, kernel, accepted, refused):
    def launch(dtype, *rest):
        kernel[(1,)](x := torch.zeros(1, dtype=dtype).to("flagos"), *rest)
        return x.item()

    with activate(defects=[name]):
        assert launch(*accepted)
        with pytest.raises(RuntimeError, match=f"simulated defect {name}: cannot compile"):
            launch(*refused)
    activate(defects=set(DEFECTS) - {name, "int64-widening"})
    assert launch(*refused)


def test_the_manifest_says_which_functions_libdevice_has(activate):
    x = torch.zeros(1).to("flagos")
    activate('[device]\nlibdevice = ["cos"]', defects=["libdevice"])
    _apply[(1,)](x, "cos")
    with pytest.raises(RuntimeError, match=r"calls libdevice\.erf, and the manifest"):
        _apply[(1,)](x, "erf")


def convolve(path):
    flagreg.activate(path, simulate=True, strict=True, defects=["zero-stride"])
    x, weight = (torch.randn(2, 2, 4, 4).to("flagos").requires_grad_() for _ in range(2))
    with torch.no_grad():
        F.conv2d(x, weight)
    print("forward", flush=True)
    import flag_gems

    flag_gems.conv2d(x, weight).sum().backward()


def test_zero_stride_aborts_in_flaggems_own_gradient_of_a_convolution(overlay):
    result = call_in_new_process(convolve, path=overlay(RAISE + drop("zero-stride")))
    assert result.returncode == -signal.SIGABRT
    assert result.stdout == "forward\n"
    assert "simulated defect zero-stride" in result.stderr
