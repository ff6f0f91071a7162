"""The `fast-launch` patch, on the simulator and on a GPU."""

import gc
import inspect
import itertools
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from replaying import CALLS, X, bits, cache_of, fast, patch, replays_like_stock
from targets import BOTH, SIMULATED, on

import flagreg
from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import Outcome
from flagreg.tools.verify.worker import replay_check


@on(*BOTH)
def test_a_trace_gives_the_stock_paths_bits(target):
    activation, cache = fast(target)
    with activation:
        for name, call in CALLS.items():
            assert replays_like_stock(cache, call, lambda: target.put(*torch.randn(2, 8, 12))), name


@on(*BOTH)
def test_a_matrix_product_has_a_trace(target):
    from triton.runtime import Autotuner

    with pytest.MonkeyPatch.context() as changed:
        # Hopper's takes descriptors, and has 200 configurations. No program has this shape.
        changed.setattr(Autotuner, "prune_configs", lambda tuner, kwargs: tuner.configs[:1])
        activation, cache = fast(target)
        with activation:
            assert replays_like_stock(cache, torch.mm, lambda: target.put(*torch.randn(2, 24, 24)))


@on(*BOTH)
def test_calls_that_differ_in_anything_but_values_do_not_share_a_trace(target):
    (x,) = target.put(X)
    flat, negated = x.view(-1), torch._neg_view(x)
    calls = [
        *(lambda n=n: x.long() - n for n in (1, 1.0, 2, 16, 2**40)),
        *(lambda n=n: x * n for n in (0.0, -0.0, math.nan)),
        *(lambda n=n: (x > 0) * n for n in (1, True)),
        *(lambda t=t: t.neg() for t in (x, x.t(), x.view(12, 8), x.half(), flat[:9], flat[1:10])),
        *(lambda t=t: t.resolve_neg() for t in (negated, x)),
        *(lambda y=y: x - y for y in (x, x + 1)),
        *(lambda k=k: x.sum(0, keepdim=k) for k in (False, True)),
    ]
    activation, cache = fast(target)
    with activation:
        with cache.paused():
            expected = [bits(call()) for call in calls]
        for _ in range(4):
            assert [bits(call()) for call in calls] == expected
        assert cache.compiled.replays > len(calls)

        zeros = [torch.zeros(3, device=x.device) for _ in range(3)]
        torch.set_default_dtype(torch.half)
        try:
            assert (zeros[2].dtype, torch.zeros(3, device=x.device).dtype) == (X.dtype, torch.half)
        finally:
            torch.set_default_dtype(torch.float32)


NUMBERS = (0.5, 2.0, 0.0, -0.0, 1e-42, math.inf, math.nan, 1.0, 3, 1, 0, -7, 32)
LARGE = (2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**40, 2**40 + 1, 2**63 - 1)


@on(*BOTH)
def test_a_trace_that_takes_other_numbers_gives_the_stock_paths_bits(target):
    x, y = target.put(X, X.flip(0))
    whole = x.long()
    calls = [
        *(lambda n=n: x - n for n in NUMBERS),
        *(lambda n=n: x.t() / n for n in NUMBERS),
        *(lambda n=n: torch.sub(x, n, alpha=n) for n in NUMBERS),
        *(lambda n=n: torch.sub(x, n, alpha=0.25) for n in NUMBERS),
        *(lambda n=n: y.clone().sub_(x, alpha=n) for n in NUMBERS),
        *(lambda n=n: whole - n for n in (*NUMBERS, *LARGE)),
    ]
    activation, cache = fast(target)
    with activation:
        with cache.paused():
            expected = [bits(call()) for call in calls]
        assert [bits(call()) for call in calls] == expected
        assert cache.compiled.replays > 10


@on(*BOTH)
def test_an_optimisers_changing_numbers_cost_no_further_trace(target):
    def adam(steps):
        weights = [w.requires_grad_() for w in target.put(*X.clone()[:3])]
        for weight, gradient in zip(weights, target.put(*X[3:6]), strict=True):
            weight.grad = gradient
        optimiser = torch.optim.Adam(weights, foreach=False)
        for _ in range(steps):
            optimiser.step()
            known.append(cache.compiled.counts()["questions"])
        return bits([weight.detach() for weight in weights])

    (activation, cache), known = fast(target), []
    with activation:
        with cache.paused():
            expected = adam(12)
        assert adam(12) == expected
    assert known[-1] == known[-5] > 0


@on(*BOTH)
def test_what_depends_on_values_or_state_takes_the_stock_path(target):
    activation, _ = fast(target)
    with activation:
        for n in range(1, 6):
            (mask,) = target.put(torch.arange(8) < n)
            assert mask.nonzero().cpu().flatten().tolist() == list(range(n))
            (x,) = target.put(torch.zeros(4))
            assert x.fill_(torch.tensor(float(n))).cpu().tolist() == [n] * 4
        if not target.simulated:
            assert len({torch.rand(4, device="cuda")[0].item() for _ in range(5)}) == 5


@pytest.mark.parametrize("smuggle", ["a module's buffer", "an address", "a value", "a draw"])
def test_a_kernel_that_does_more_than_launch_has_no_trace(activate, plant, smuggle):
    import flag_gems

    table, calls = X.to("flagos"), []

    def kernel(x):
        calls.append(None)
        if smuggle == "an address":
            return flag_gems.ops.add(x, x.data_ptr())
        if smuggle == "a value":
            return flag_gems.ops.add(x, x[0, 0].item())
        return flag_gems.ops.add(x, table if smuggle == "a module's buffer" else torch.rand_like(x))

    plant("sin", kernel)
    route, x = cache_of(activate(patch(), record=False)).compiled, X.to("flagos")
    for _ in range(4):
        x.sin()
    x.cos(), x.cos()
    before = route.replays
    x.cos()
    assert (len(calls), route.replays - before) == (4, 1)


def checked(weights, reduction=1):
    """Checks a loss whose total weight is 77 at first, and then takes these values in turn."""
    cache, weights = mock.MagicMock(), itertools.chain(weights, itertools.repeat(77.0))
    cache.compiled.replays = 0
    call = Call("nll_loss2d_forward.default", {"reduction": reduction})

    def outcome(weight):
        return Outcome.of(call, (torch.tensor(1.0), torch.tensor(weight)))

    def attempt():
        cache.compiled.replays += 1
        return outcome(next(weights))

    return replay_check.check(cache, call, attempt, outcome(77.0))


EVERY_REPLAY = [5.0] * (1 + replay_check._REPEATS)


@pytest.mark.parametrize(("reduction", "blamed"), [(1, "result[1]"), (2, None)])
def test_verify_ignores_the_bits_of_an_undefined_result(reduction, blamed):
    """Only a mean uses the total weight. For a sum, FlagGems returns uninitialised memory."""
    result = checked(EVERY_REPLAY, reduction)
    assert (result.identical, result.mismatch and result.mismatch.subject) == (not blamed, blamed)


@pytest.mark.parametrize("weights", [[5.0], [5.0] * 40], ids=["one replay", "the first call"])
def test_bits_that_differ_once_are_held_to_the_reference(weights):
    result = checked(weights)
    assert (result.identical, result.mismatch) == (False, None)
    assert [each.values["result[1]"].item() for each in result.unlike_stock] == [5.0]


@on(*BOTH)
def test_nothing_is_traced_where_a_trace_would_be_blind(target):
    activation, cache = fast(target)
    with activation:
        made = [torch.tensor([n], device=target.device) for n in range(3)]
        assert cache.compiled.counts()["traces"] == 0
    assert [tensor.item() for tensor in made] == [0, 1, 2]


def test_a_replay_frees_large_scratch_after_its_last_use(activate, plant, monkeypatch):
    import flag_gems

    from flagreg.dispatch.replay import tracing
    from flagreg.sim.interpreter.launch import Interpreter

    def kernel(x):
        first = flag_gems.ops.neg(x)
        second = flag_gems.ops.abs(first)
        return flag_gems.ops.sub(flag_gems.ops.neg(flag_gems.ops.neg(second)), first)

    def launch(self, function, grid, arguments, options):
        stock(self, function, grid, arguments, options)
        tensors = (each for each in arguments.values() if isinstance(each, torch.Tensor))
        seen.update(each.untyped_storage() for each in tensors)
        alive.append(len(seen))

    plant("sin", kernel)
    monkeypatch.setattr(tracing, "_MOST_BYTES", 0)
    cache, x = cache_of(activate(patch(), record=False)), X.to("flagos")
    x.sin(), x.sin()
    stock, seen, alive = Interpreter.launch, weakref.WeakSet(), []
    monkeypatch.setattr(Interpreter, "launch", launch)
    assert torch.equal(x.sin().cpu(), X.abs() + X)
    assert (cache.compiled.replays, alive) == (1, [2, 3, 4, 4, 4])


@on(*BOTH)
def test_a_trace_keeps_no_tensor_alive_and_autograd_intact(target):
    activation, cache = fast(target)
    with activation:
        for _ in range(4):
            x = target.put(X)[0].requires_grad_()
            y = x.sin()
            y.sum().backward()
            torch.testing.assert_close(x.grad.cpu(), X.cos())
            remains = [weakref.ref(t.untyped_storage()) for t in (x, y)]
            del x, y
            gc.collect()
            assert [storage() for storage in remains] == [None, None]
        assert cache.compiled.replays


@on(*BOTH)
def test_streams_capture_and_profilers_are_respected(target):
    (x,), graph, host = target.put(X), target.host.CUDAGraph(), target.host
    activation, cache = fast(target)
    with activation:
        x.neg(), x.neg()
        with target.launches() as launched:
            x.neg()
        with host.graph(graph):  # which is on another stream
            y = x.neg()
        assert (cache.compiled.replays, len(launched)) == (2, 1)
    for n in (2, 3):
        x.copy_(X * n)
        graph.replay()
        assert torch.equal(y.cpu(), X * -n)


@on(SIMULATED)
def test_each_device_has_its_own_traces(target):
    activation, cache = fast(target)
    with activation:
        for index in (0, 0, 0, 1, 1, 1):
            with target.host.device(index):
                assert X.to(f"flagos:{index}").neg().device.index == index
        assert cache.compiled.replays == 2


@on(*BOTH)
def test_threads_share_a_small_cache(target):
    def work(seed):
        for n in range(20 if target.simulated else 500):
            values = torch.full((1 + (n + seed) // 4 % 6,), float(n + seed))
            assert torch.equal(target.put(values)[0].neg().cpu(), -values)

    activation, cache = fast(target, capacity=4)
    with activation, ThreadPoolExecutor(4) as pool:
        for _ in range(2):  # so that some call is replayed, however the threads take turns
            target.put(torch.ones(1))[0].neg()
        list(pool.map(work, range(4)))
        assert cache.compiled.replays


@on(*BOTH)
def test_every_table_is_bounded_and_closing_undoes_the_patch(target):
    activation, cache = fast(target, capacity=8)
    from flag_gems.utils.libentry import LibEntry

    with activation:
        patched, (x,) = LibEntry.run, target.put(torch.zeros(100))
        for n in list(range(1, 60)) * 2:
            x[:n].tan(), x[:n].tan()
        entries = [e for e in gc.get_objects() if type(e) is LibEntry]
        sizes = [len(e.kernel_cache[0]) for e in entries if "tan_" in e.jit_function.__name__]
        assert 0 < max(*sizes, len(cache.families.known)) <= 9
        bounded = LibEntry.key
    assert LibEntry.run is inspect.unwrap(patched)
    assert LibEntry.key is inspect.unwrap(bounded)


@on(*BOTH)
def test_an_integer_does_not_get_the_kernel_that_was_compiled_for_a_bool(target):
    values = torch.randn(7, 12)
    (x,) = target.put(values)
    activation, _ = fast(target)
    with activation:
        for number in (True, 10, 3, False, 1) * 3:
            assert bits(x * number) == bits(values * number)


def test_an_overlays_patch_replaces_the_one_that_it_inherits(simulator, tmp_path):
    (path := tmp_path / "own.toml").write_text(f'schema = 1\nextends = "gcu300"\n{patch()}')
    for manifest, compiled in (("gcu300", False), (path, True)):
        with flagreg.activate(manifest, simulate=True, strict=True) as activation:
            actions = [name for name, _ in activation._installation.actions]
            assert actions.count("fast-launch") == 1
            assert bool(cache_of(activation)) == compiled
