"""The compiled route, on the simulator and on a GPU. test_fast_launch.py runs on it too."""

import ctypes
import dataclasses
import gc
import re
import struct
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from replaying import X, bits, cache_of, fast, patch
from support import exclude, python
from targets import BOTH, HARDWARE, on
from torch.utils._python_dispatch import TorchDispatchMode

import flagreg
from flagreg.compat import (
    cuda_launch,
    deferred_launchers,
    ops,
    route,
    triton_hooks,
    triton_ir,
    triton_launch,
)
from flagreg.compat.extensions import Extension
from flagreg.dispatch.replay import tracing
from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import observe
from flagreg.tools.verify.worker import replay_check

PATCH = patch()


def python_calls(work):
    """The functions of the router, of repairs and of replay that run during some work."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    return [code.co_name for code in names if re.search("dispatch/(rou|rep)", code.co_filename)]


@on(*BOTH)
def test_a_diverted_call_asks_python_once_whatever_its_float(target):
    activation, cache = fast(target, more=exclude("sub", when="contiguous = false"))
    (x,) = target.put(X)
    with activation:
        for _ in range(3):  # the simulator's own kernel makes further calls
            (x.t() - 0.5).cpu()
        asked = cache.compiled.counts()["questions"]
        for number in (0.5, 0.25, -3.0):
            assert torch.equal((x.t() - number).cpu(), X.t() - number)
        assert cache.compiled.counts()["questions"] == asked > 0
        with target.launches() as launched:
            assert torch.equal((x - 0.5).cpu(), X - 0.5)
        assert (len(launched), cache.compiled.counts()["questions"] > asked) == (1, True)


@on(*BOTH)
def test_a_condition_on_a_floats_value_is_still_tested(target):
    more = exclude("sub.Tensor", when="args.alpha = 0.5")
    activation, _ = fast(target, more=more)
    (x,) = target.put(X)
    with activation, target.launches() as launched:
        for alpha in (0.5, 0.5, 0.25, 0.5):
            assert torch.equal(x.sub(x, alpha=alpha).cpu(), X.sub(X, alpha=alpha))
    assert len(launched) == 1


@on(*BOTH)
def test_only_the_numbers_that_do_not_fit_leave_the_kernel(target):
    more = exclude("sub", when="inexact-scalar = true")
    more += exclude("mul", when="wide-scalar = true")
    activation, _ = fast(target, more=more)
    (x,) = target.put(values := torch.tensor([0.0, 0.1, 0.5]).half())
    with activation, target.launches() as launched:
        for fits, other in [(0.5, 0.1), (0.25, 0.3)] * 3:
            for number in (other, fits):
                assert torch.allclose((x - number).cpu(), values - number, atol=1e-3)
        for number in (1e5, 0.1, 65536, 3) * 3:
            assert torch.equal((x * number).cpu(), values * number)
    assert len(launched) == 12


@on(*BOTH)
def test_a_condition_on_capture_is_still_tested(target):
    activation, _ = fast(target, more=exclude("neg", when="capturing = true"))
    (x,) = target.put(X)
    with activation, target.launches() as launched:
        for _ in range(2):
            x.neg(), x.neg(), x.neg()
            with target.host.graph(target.host.CUDAGraph()):
                x.neg(), x.neg()
    assert sum("neg" in name for name in launched) == 6  # a capture fills its generator's state


@on(*BOTH)
def test_modes_transforms_and_gradients_see_what_they_would(target):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    (activation, cache), seen = fast(target), []
    x, y = target.put(X, X.flip(0))
    with activation:
        for _ in range(4):
            x.sin(), x.cos(), torch.hstack([x, y])
        before = cache.compiled.replays
        with Noting():
            x.sin(), torch.hstack([x, y])
        assert seen == ["aten.sin.default", "aten.cat.default"]
        assert cache.compiled.replays > before
        with torch.inference_mode():
            assert all(x.sin().is_inference() for _ in range(3))
        with torch.autograd.forward_ad.dual_level():
            dual = torch.hstack([torch.autograd.forward_ad.make_dual(x, y), y])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        assert torch.equal(tangent.cpu(), torch.hstack([X.flip(0), 0 * X]))
        assert torch.hstack([x.clone().requires_grad_(), y]).requires_grad
        torch.testing.assert_close(torch.vmap(torch.sin)(x).cpu(), X.sin())
        versions = [x.neg_()._version for _ in range(4)]
        assert versions == list(range(versions[0], versions[0] + 4))


@on(*BOTH)
def test_its_tables_are_bounded_and_closing_restores_the_dispatcher(target):
    owner = partial(ops.op("neg.default").owner, "PrivateUse1" if target.simulated else "CUDA")
    before, (x,) = owner(), target.put(torch.ones(100))
    activation, cache = fast(target, 8, exclude("abs", when="contiguous = true"))
    with activation:
        for n in range(1, 30):
            x[:n].neg(), x[:n].neg(), x[:n].abs(), x[n:].neg()
        route, sizes = cache.compiled, cache.compiled.counts()
        assert all(0 < sizes[name] <= 8 for name in ("traces", "seen", "families"))
        assert (owner() != before, activation.audit()) == (True, [])
    assert (owner(), route.counts()["traces"], cache_of(activation)) == (before, 0, None)
    assert (x.neg().sum().item(), route.replays) == (-100, sizes["replays"])


@on(*BOTH)
def test_closing_while_threads_make_calls_loses_none(target):
    (x,) = target.put(X)

    def work(_):
        return all(torch.equal(x.neg().cpu(), -X) for _ in range(30 if target.simulated else 3000))

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(work, range(3))
        for _ in range(2):
            with fast(target)[0]:
                x.neg(), x.neg(), x.neg()
        assert all(results)


@on(HARDWARE)
def test_a_replay_on_an_nvidia_gpu_runs_no_python(target):
    activation, _ = fast(target, more=exclude("mul", when="contiguous = false"))
    x, y = target.put(*torch.randn(2, 64, 64))
    calls = (
        lambda: x + y,
        lambda: x @ y,
        x.sum,
        lambda: x.t().softmax(0),
        lambda: x - 2.5,
        lambda: x.t() * 2.5,
    )
    with activation, ThreadPoolExecutor(1) as fresh:
        for call in calls:
            expected, *_ = (bits(call()) for _ in range(20))
            assert not python_calls(call) or torch.version.hip
            assert bits(call()) == bits(fresh.submit(call).result()) == expected
        with torch.cuda.stream(torch.cuda.Stream()), torch.profiler.profile() as profile:
            torch.cuda.synchronize()
            torch.cuda._sleep(50_000_000)
            assert torch.equal((x.clone().zero_() + y).cpu(), y.cpu())
        assert any("add_func" in event.name for event in profile.events())


@on(HARDWARE)
def test_a_new_kernel_is_launched_before_tritons_launcher_is_built(target):
    import triton

    if torch.version.hip:
        pytest.skip("only CUDA's launchers are deferred")
    driver, may_build = triton.runtime.driver.active, threading.Event()
    stock = driver.launcher_cls

    def slow(*arguments):
        assert may_build.wait(30)
        return stock(*arguments)

    expected = torch.arange(2 * 3 * 4 * 5 * 6 * 7, dtype=torch.int16).view(2, 3, 4, 5, 6, 7)
    (x,) = target.put(expected)
    with mock.patch.object(driver, "launcher_cls", slow), fast(target)[0]:
        assert torch.equal((x[..., ::2] - 3).cpu(), expected[..., ::2] - 3)
        may_build.set()
        with target.launches() as launched:  # a hook needs Triton's launcher
            assert torch.equal((x[..., ::2] - 5).cpu(), expected[..., ::2] - 5)
    assert launched


REPAIRED = {
    "a portable kernel": lambda x: x.relu(),
    "a list": lambda x: torch.cat([x, x.flip(0)], 1),
    "normalise": lambda x: x.t().erf(),
    "in place": lambda x: x[:, ::2].clamp_(-1, 1),
    "decompose": lambda x: torch.nn.functional.mish(x),
    "two results": lambda x: x.max(1),
}


def test_a_repair_is_replayed(simulator, tmp_path):
    text = f'schema = 1\nextends = "gcu300"\n{patch()}'
    (path := tmp_path / "fast.toml").write_text(text)
    with flagreg.activate(path, simulate=True, strict=True) as activation:
        cache = cache_of(activation)
        for name, call in REPAIRED.items():
            for _ in range(3):  # one more for an op that the repair calls
                call(torch.randn(8, 12).to("flagos"))
            with cache.paused():
                expected = bits(call(X.to("flagos")))
            x, results = X.to("flagos"), []
            assert "repair" not in python_calls(lambda: results.append(call(x))), name  # noqa: B023
            assert bits(results[0]) == expected, name


def test_what_a_kernel_leaves_to_pytorch_unseen_is_not_replayed(activate, plant):
    import flag_gems

    def kernel(x):
        if x.ndim == 2:
            flag_gems.ops.add(x, x)
            raise ValueError("so the previous kernel has the call")
        return hidden(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), (x.clone(),), {})

    hidden = ops.op("sin.default").previous("PrivateUse1")
    plant("sin", kernel)
    activate(patch(), record=False)
    with pytest.warns(flagreg.FlagregWarning, match="fell back"):  # noqa: PT031
        for values in (*torch.randn(4, 5), *torch.randn(4, 2, 5)):
            torch.testing.assert_close(values.to("flagos").sin().cpu(), values.sin())


def test_a_replay_keeps_a_kernels_assertions(activate, plant):
    import flag_gems

    def kernel(x):
        torch.ops.aten._assert_async.msg(x[0], "the first is zero")
        return flag_gems.ops.neg(x)

    plant("sin", kernel)
    body = f'{patch()}[provider]\non-error = "raise"\n'
    cache = cache_of(activate(body, record=False))
    good, bad, table = (
        torch.ones(3).to("flagos"),
        torch.zeros(3).to("flagos"),
        cache.compiled,
    )
    good.sin(), good.sin()
    before = table.replays
    with pytest.raises(RuntimeError, match="the first is zero"):
        bad.sin()
    assert table.replays > before


def test_an_error_in_a_replay_falls_back_unless_an_operand_may_have_changed(activate, monkeypatch):
    from flagreg.sim.interpreter.launch import Interpreter

    def launch(*args):
        if is_late:
            stock(*args)
        raise error

    cache = cache_of(activate(patch(), record=False))
    x, table = X.to("flagos"), cache.compiled
    x.neg(), x.neg(), x.abs(), x.abs(), x.neg_(), x.neg_()
    stock, error, is_late = Interpreter.launch, ZeroDivisionError, False
    monkeypatch.setattr(Interpreter, "launch", launch)
    with pytest.warns(flagreg.FlagregWarning, match="neg_.default fell back"):
        assert torch.equal(x.neg_().neg_().cpu(), X)
    is_late = True
    with pytest.warns(flagreg.FlagregWarning, match="neg.default fell back"):
        assert torch.equal(x.neg().cpu(), -X)
    with pytest.raises(ZeroDivisionError):
        x.neg_()
    assert torch.equal(x.cpu(), -X)
    error = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        x.abs()
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert (table.replays >= 3, storage()) == (True, None)


def test_counting_calls_keeps_them_in_python(activate):
    activation, x = activate(PATCH), X.to("flagos")
    x.neg(), x.neg(), x.neg(), x.neg()
    assert (cache_of(activation), activation.stats()["neg.default"]["kernel"]) == (None, 4)


def test_verify_holds_it_to_the_stock_path(activate, plant):
    import flag_gems

    error = 0.0
    plant("sin", lambda x: flag_gems.ops.add(x, 2 + error * tracing.is_tracing()))
    cache = cache_of(activate(PATCH, record=False))
    call = Call("sin.default", {"self": X})
    attempt = partial(observe, call, torch.device("flagos", 0))
    with cache.paused():
        stock = attempt()
    assert replay_check.check(cache, call, attempt, stock).identical
    assert cache.compiled.replays

    error = 0.5
    assert "fast-launch" in replay_check.check(cache, call, attempt, stock).mismatch.text


def test_a_packed_launch_reaches_the_driver_with_each_address(activate, monkeypatch):
    """With functions that stand in for CUDA's."""
    void, launched = ctypes.c_void_p, []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.POINTER(void))
    def stream(device, found):
        found[0] = 77
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, void, void)
    def replace_address(tensor_map, address):
        void.from_address(tensor_map).value = address + 1
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, void, *[ctypes.c_uint] * 7, void, ctypes.POINTER(void), void)
    def launch(*arguments):
        *how, parameters, _ = arguments
        launched.append([*how, *(void.from_address(parameters[n]).value for n in range(3))])
        return status

    def pack(seen, locate):
        source, result = map(locate, seen.arguments[:2])
        places = [(0, *source, False), (128, *result, True)]
        data = struct.pack("QQ240x", 0, 96)
        return cuda_launch.PackedLaunch(5, (3, 2, 1), 128, 64, data, [0, 8, 128], places)

    driver = [ctypes.cast(f, void).value for f in (stream, stream, replace_address, launch)]
    monkeypatch.setattr(triton_hooks.hook_owner().launch_enter_hook, "calls", [])
    monkeypatch.setattr(cuda_launch, "driver", lambda device: driver)
    monkeypatch.setattr(cuda_launch, "pack", pack)
    monkeypatch.setattr(deferred_launchers, "install", lambda changes, applies: None)
    activate(PATCH, record=False)
    status, (x, y) = 0, (X.to("flagos"), X.to("flagos"))
    y.neg(), y.neg()
    address = x.neg().data_ptr()
    assert launched == [[5, 3, 2, 1, 128, 1, 1, 64, 77, x.data_ptr(), 96, address + 1]]

    status = 201  # no context: Triton's launcher takes over
    assert (torch.equal(x.neg().cpu(), -X), len(launched)) == (True, 2)
    with triton_hooks.before_each_launch(bool):  # and so it does for a profiler
        assert (torch.equal(x.neg().cpu(), -X), len(launched)) == (True, 2)
    x.neg()
    assert len(launched) == 3


def test_a_packed_launch_gets_each_calls_own_grid_and_numbers(activate, plant, monkeypatch):
    """For a kernel that is compiled for sm90, with functions that stand in for CUDA's."""
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(out, x, count, wide, scale):
        tl.store(out + count, tl.load(x) * scale + wide)

    def launching(x, scale):
        out, count = torch.empty_like(x), x.numel()
        kernel[(-(-count // 4), count)](out[: count - 1], x[4:], -count, count + 2**40, scale / 2)
        return out

    void, launched, number = ctypes.c_void_p, [], ctypes.c_uint
    kinds = void, void, ctypes.c_int32, ctypes.c_int64, ctypes.c_float

    @ctypes.CFUNCTYPE(ctypes.c_int, void, *[number] * 7, void, ctypes.POINTER(void), void)
    def launch(function, x, y, *others):
        values = (kind.from_address(others[-2][n]).value for n, kind in enumerate(kinds))
        launched.append([x, y, *values])
        return 0

    def pack(seen, locate):
        binary = mock.Mock(function=5, src=compiled.src, metadata=compiled.metadata)
        return stock(dataclasses.replace(seen, kernel=binary), locate)

    values = dict(zip(kernel.arg_names, (X, X, -3, 2**40 + 1, 0.5), strict=True))
    compiled, stock = triton_ir.compile_for("sm90", kernel, values, {}), cuda_launch.pack
    stream = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, void)(lambda device, found: 0)
    driver = [ctypes.cast(function, void).value for function in (stream, stream, stream, launch)]
    monkeypatch.setattr(triton_hooks.hook_owner().launch_enter_hook, "calls", [])
    monkeypatch.setattr(cuda_launch, "driver", lambda device: driver)
    monkeypatch.setattr(cuda_launch, "pack", pack)
    monkeypatch.setattr(cuda_launch, "_libcuda", object)
    monkeypatch.setattr(cuda_launch, "_parameter_sizes", lambda function: [8, 8, 4, 8, 4, 8, 8])
    monkeypatch.setattr(deferred_launchers, "install", lambda changes, applies: None)
    monkeypatch.setattr("flagreg.sim.interpreter.launch.Interpreter.launch", lambda *args: None)
    plant("leaky_relu", launching)
    activate(PATCH, record=False)
    for count in range(9, 15):
        x = torch.empty(count, device="flagos")
        out = torch.nn.functional.leaky_relu(x, count / 4)
    assert launched[1:] == [[4, 14, out.data_ptr(), x.data_ptr() + 16, -14, 14 + 2**40, 14 / 8]]


def test_a_launch_is_packed_as_the_compiler_declares_its_parameters(monkeypatch):
    """For a kernel that is compiled for sm90, whose PTX stands in for the driver's account."""
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def kernel(tiles, absent, pair, flag, one, wide, scale, BLOCK: tl.constexpr):
        total = tl.sum(tiles.load([0, 0])) * scale + tl.load(pair[0] + pair[1] + wide) + one + BLOCK
        tl.store(pair[0], total, flag)

    x = torch.zeros(16, 32)
    values = (TensorDescriptor.from_tensor(x, [8, 8]), None, (x[1], -7), True, 1, 2**40, 1e300, 4)
    compiled = triton_ir.compile_for(
        "sm90", kernel, dict(zip(kernel.arg_names, values, strict=True)), {}
    )
    declared = re.findall(
        r"^\s*\.param .*?\.[buf](\d+) .*?(?:\[(\d+)\])?,?$", compiled.asm["ptx"], re.M
    )
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    monkeypatch.setattr(cuda_launch, "_libcuda", object)
    monkeypatch.setattr(cuda_launch, "_tensor_map", lambda *args: b"m" * 128)
    monkeypatch.setattr(cuda_launch, "_parameter_sizes", lambda function: sizes)

    def pack():
        launch = triton_launch.Launch(compiled, (2, 1, 1), 0, values)
        return cuda_launch.pack(launch, lambda pointer: (0, pointer.data_ptr() - x.data_ptr()))

    numbers = struct.pack("@iiqqPi?qf4xPP", 16, 32, 32, 1, 0, -7, True, 2**40, float("inf"), 0, 0)
    assert (pack().data, pack().threads, len(pack().places)) == (b"m" * 128 + numbers, 128, 12)
    assert pack().addresses == [(0, 0, 0, True), (152, 0, 128, False)]
    sizes[1] = 8
    assert pack() is None


def test_with_no_compiler_the_python_route_runs_and_says_so_once(tmp_path, overlay):
    source = """
        import sys, warnings, torch, flagreg
        warnings.simplefilter("always", flagreg.FlagregWarning)
        for _ in range(2):
            with flagreg.activate(sys.argv[1], simulate=True, strict=True) as activation:
                x = torch.ones(3).to("flagos")
                print([x.neg().cpu().tolist() for _ in range(3)][-1])
    """
    env = {"CXX": str(tmp_path / "absent"), "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    done = python(source, overlay(PATCH), env=env)
    assert (done.returncode, done.stdout) == (0, "[-1.0, -1.0, -1.0]\n" * 2), done.stderr
    assert done.stderr.count("calls are routed in Python") == 1
    assert "absent" in done.stderr


def test_eight_builds_at_once_run_the_compiler_once_and_damage_is_mended(tmp_path, monkeypatch):
    compiler, source = tmp_path / "c++", tmp_path / "empty.cpp"
    compiler.write_text(f'#!/bin/sh\necho >>"{tmp_path}/runs"\nsleep 0.2\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    source.write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setenv("CXX", str(compiler))

    def build(retry=False):
        return Extension(source, [], tmp_path / "built").ready(retry=retry)

    def runs():
        return len((tmp_path / "runs").read_text())

    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda _: build(), range(8)))
    path.write_bytes(path.read_bytes()[:100])
    assert (runs(), ctypes.CDLL(str(build())).answer(), runs()) == (1, 42, 2)

    source.write_text("for another torch")
    for retry, total in ((False, 3), (False, 3), (True, 4)):
        with pytest.raises(OSError, match=r"error.*the compiler's output is in"):
            build(retry)
        assert runs() == total


def test_build_prints_where_the_route_is():
    from support import flagreg as command

    done = command("build")
    assert (done.returncode, done.stdout.strip()) == (0, str(route.extension().path)), done.stderr
