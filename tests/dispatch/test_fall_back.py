"""`on-error`: a call is tried again only when that cannot do harm."""

import gc
import warnings
import weakref

import pytest
import torch
import triton
import triton.language as tl

from flagreg import FlagregWarning
from flagreg.compat.torch_runtime import AcceleratorError

pytestmark = pytest.mark.filterwarnings("ignore::flagreg.FlagregWarning")


@triton.jit
def add_one(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


def raising(error, before=lambda *args: None):
    def kernel(*args, **kwargs):
        before(*args)
        raise error

    return kernel


def minus_two():
    return torch.tensor([-2.0]).to("flagos")


@pytest.mark.parametrize("record", [True, False])
def test_falls_back_warns_once_and_counts(activate, plant, record):
    plant("abs", raising(ValueError("no such tile")))
    act = activate(record=record)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [abs(minus_two()).item() for _ in range(3)] == [2, 2, 2]
    (warning,) = caught
    assert (warning.category, warning.filename) == (FlagregWarning, __file__)
    assert "abs.default fell back" in str(warning.message)
    assert act.stats()["abs.default"] == {"kernel": 0, "diverted": 0, "fallback": 3}
    assert "ValueError: no such tile" in act.report()


def test_a_python_scalar_falls_back_too(activate, plant):
    plant("mul.Tensor", raising(ValueError()))
    activate()
    assert (minus_two() * 3).item() == -6


def test_on_error_raise(activate, plant):
    plant("abs", raising(ValueError("no such tile")))
    activate('[provider]\non-error = "raise"')
    with pytest.raises(ValueError, match="no such tile"):
        abs(minus_two())


def wrapped(error):
    outer = RuntimeError("autotuning failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("full"),
        MemoryError(),
        AcceleratorError("fault"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("Receive Sip error message"),  # from the manifest's fault-messages
        wrapped(torch.OutOfMemoryError("full")),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_faults_propagate(activate, plant, error):
    plant("abs", raising(error))
    act = activate()
    with pytest.raises(type(error)):
        abs(minus_two())
    assert act.stats() == {}


def test_a_fault_that_the_program_is_handling_is_not_this_calls(activate, plant):
    plant("abs", raising(ValueError()))
    activate()
    try:
        raise torch.OutOfMemoryError("full")
    except torch.OutOfMemoryError:
        assert abs(minus_two()).item() == 2


@pytest.mark.parametrize("before", [lambda x: None, lambda x: x + 1], ids=["at once", "temporary"])
def test_an_in_place_op_falls_back_if_it_has_written_nothing(activate, plant, before):
    plant("abs_", raising(ValueError(), before))
    activate()
    assert minus_two().abs_().item() == 2


@pytest.mark.parametrize(
    "write",
    [lambda x: add_one[(1,)](x), lambda x: x.add_(1), lambda x: x[:1].copy_(x + 1)],
    ids=["launch", "op", "view"],
)
def test_an_in_place_op_that_may_have_written_does_not(activate, plant, write):
    plant("abs_", raising(ValueError("half done"), write))
    activate()
    x = minus_two()
    with pytest.raises(ValueError, match="half done"):
        x.abs_()
    assert x.item() == -1, "it is written once"


def test_batch_norm_counts_as_writing_its_statistics(activate, plant):
    plant("native_batch_norm", raising(ValueError("half done"), lambda *args: args[3].add_(1)))
    activate()
    x, mean, variance = torch.ones(2, 1).to("flagos"), minus_two(), minus_two()
    with pytest.raises(ValueError, match="half done"):
        torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)


def test_a_wrong_call_gets_pytorchs_own_error(activate):
    act, x = activate(), torch.ones(2, 3).to("flagos")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ x
    assert act.stats() == {}


def test_falling_back_leaves_no_cycle_that_holds_operands(activate, plant):
    def kernel(x):
        raise ValueError

    plant("abs", kernel)
    activate()
    gc.disable()
    try:
        x = minus_two()
        reference = weakref.ref(x)
        abs(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def counting(error, attempts):
    return raising(error, lambda x, *rest: attempts.append((x.dtype, len(x))))


def from_the_compiler():
    """An error of no particular type, as a vendor's backend raises inside `triton.compile`."""
    try:
        triton.compile(None, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    except Exception as error:
        return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: triton.CompilationError(None, None, "no such op"),
        lambda: triton.OutOfResources(2**20, 2**16, "shared memory"),
        lambda: wrapped(triton.CompilationError(None, None, "no such op")),
        from_the_compiler,
    ],
)
def test_a_signature_that_does_not_compile_is_tried_once(activate, plant, make):
    plant("mul.Tensor", counting(make(), attempts := []))
    act, x = activate(), torch.ones(16).to("flagos")
    for n in range(3):
        for y in (x[4 * n :][:2], x[:3], x[:2].half()):
            assert (y * (n + 0.5)).tolist() == [n + 0.5] * len(y)
    assert attempts == [(torch.float32, 2), (torch.float32, 3), (torch.float16, 2)]
    assert act.stats()["mul.Tensor"] == {"kernel": 0, "diverted": 0, "fallback": 9}


def test_any_other_error_may_depend_on_values_and_is_not_remembered(activate, plant):
    plant("abs", counting(ValueError(), attempts := []))
    activate()
    abs(minus_two()), abs(minus_two())
    assert len(attempts) == 2


def test_a_compile_error_after_a_write_is_not_remembered(activate, plant):
    plant("abs_", raising(triton.CompilationError(None, None, "second"), lambda x: x.add_(1)))
    activate()
    for _ in range(2):
        with pytest.raises(triton.CompilationError):
            minus_two().abs_()
