"""Calls that nearly share a signature get the stock path's results, whichever came first."""

import contextlib
import random
import warnings
from unittest import mock

import torch
from replaying import X, bits, cache_of, patch, repairing
from targets import BOTH, on
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

CALLS = {
    "sub": lambda x, y, n, out: torch.sub(x, y, alpha=n),
    "a number": lambda x, y, n, out: x * n,
    "in place": lambda x, y, n, out: x.add_(y),
    "out": lambda x, y, n, out: torch.add(x, n, out=out),
    "a comparison": lambda x, y, n, out: x > n,
    "copy_": lambda x, y, n, out: x.copy_(y),
    "cat": lambda x, y, n, out: torch.cat([x, y]),
    "sum": lambda x, y, n, out: x.sum(0),
    "mv": lambda x, y, n, out: torch.mv(x, y[0], out=out[0] if out.numel() else out),
    "baddbmm": lambda x, y, n, out: torch.baddbmm(x, x[None], y[None], beta=n, out=out[None]),
}
CHOICES = {
    "dtype": (torch.float32, torch.int32, torch.complex64, torch.bfloat16),
    "strides": ((4, 1), (1, 4), (8, 2)),
    "offset": (0, 1, 4),
    "other": ("apart", "the same", "a view of it", "beside it"),
    "number": (2, 2.0, True, 1, 0, -0.0, 16, 2.5),
    "out": ((4, 4), (0,)),
    "lazy": (torch.Tensor.detach, torch._neg_view, torch.conj),
    "mode": (torch.enable_grad, torch.no_grad, torch.inference_mode),
}


def outcome(target, call, dtype, strides, offset, other, number, out, lazy, mode):
    values = torch.randint(-8, 9, (2, 80), generator=torch.Generator().manual_seed(0)).to(dtype)
    memory, apart = target.put(*values * (1 + 2j if dtype.is_complex else 1))
    x, (result,) = memory.as_strided((4, 4), strides, offset), target.put(values.new_zeros(out))
    others = {"apart": apart[:16], "a view of it": x[:], "beside it": memory[64:]}
    x = lazy(x)
    y = others[other].view(4, 4) if other in ("apart", "beside it") else others.get(other, x)
    try:
        with mode():
            returned = call(x, y, number, result)
    except RuntimeError as error:
        return str(error)
    return bits([returned.cpu().resolve_conj().resolve_neg(), memory, result]), returned.stride()


@on(*BOTH)
def test_a_call_that_differs_in_one_thing_gets_its_own_result(target):
    draw = random.Random(1)
    activation, cache = repairing(target)
    with activation, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, call in list(CALLS.items()) * (1 if target.simulated else 2):
            how = {key: choices[0] for key, choices in CHOICES.items()}
            for changed in ("dtype", *draw.sample(list(CHOICES), 3)):
                how[changed] = draw.choice([c for c in CHOICES[changed] if c is not how[changed]])
                with cache.paused():
                    expected = outcome(target, call, **how)
                for _ in range(3):  # it is seen, traced and replayed
                    assert outcome(target, call, **how) == expected, (name, how)
        assert cache.compiled.replays > len(CALLS)


@on(*BOTH)
def test_a_declined_repair_reaches_the_previous_kernel_while_it_is_traced(target):
    cases = [("mv", torch.float32), ("baddbmm", torch.float32), ("sum", torch.int32)]
    usual = {key: choices[0] for key, choices in CHOICES.items()}
    with repairing(target)[0]:
        for name, dtype in (*cases, ("sub", torch.complex64)):
            first, *later = (
                outcome(target, CALLS[name], **usual | {"dtype": dtype}) for _ in "1234"
            )
            assert (type(first), later) == (tuple, [first] * 3), name


@contextlib.contextmanager
def setting(change, new, old):
    change(new)
    try:
        yield
    finally:
        change(old)


def attribute(owner, name, value):
    change = lambda value: setattr(owner, name, value)  # noqa: E731
    old = getattr(owner, name)
    return setting(change, value, old), lambda: getattr(owner, name) != old


def flags():
    """Blocks under which a flag is changed, each with a test of that."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    yield torch.no_grad(), lambda: not torch.is_grad_enabled()
    yield attribute(cuda.matmul, "allow_tf32", True)
    yield attribute(cudnn, "allow_tf32", False)
    yield attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    yield attribute(cuda.matmul, "allow_fp16_accumulation", True)
    yield sdpa_kernel(SDPBackend.MATH), lambda: not cuda.flash_sdp_enabled()
    yield (
        setting(torch.use_deterministic_algorithms, True, False),
        torch.are_deterministic_algorithms_enabled,
    )
    yield (
        setting(torch.set_float32_matmul_precision, "high", "highest"),
        lambda: torch.get_float32_matmul_precision() == "high",
    )
    if hasattr(torch.backends, "fp32_precision"):
        yield attribute(cuda.matmul, "fp32_precision", "tf32")
        cuda.matmul.fp32_precision = "none"  # so that it follows the generic setting
        yield (
            attribute(torch.backends, "fp32_precision", "tf32")[0],
            lambda: cuda.matmul.fp32_precision == "tf32",
        )


def test_a_kernel_that_reads_a_global_flag_is_traced_for_each_setting(activate, plant):
    import flag_gems

    plant("sin", lambda x: flag_gems.ops.add(x, float(is_changed())))
    cache, x = cache_of(activate(patch(), record=False)), X.to("flagos")
    for number, (changed, is_changed) in enumerate(flags()):  # noqa: B007
        cache.clear()
        assert all(torch.equal(x.sin().cpu(), X) for _ in range(3))
        with changed:
            assert torch.equal(x.sin().cpu(), X + 1), number
    assert cache.compiled.replays > number


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@on(*BOTH)
def test_no_dispatch_hides_a_mode_from_every_kind_of_call(target):
    def work():
        return bits([x.neg(), x.polygamma(2), torch.view_as_real(z - 2), x.int().sum(0)])

    x, z = target.put(X, X * 1j)
    with repairing(target)[0]:
        expected, *_ = (work() for _ in range(3))
        with Passing() as mode, mock.patch.object(Passing, "__torch_dispatch__"), no_dispatch():
            assert (work(), mode.__torch_dispatch__.called) == (expected, False)
