"""flagreg.linear, the split-K kernels, and aten calls that a manifest routes to them."""

import importlib
import itertools
import re

import pytest
import torch
from targets import BOTH, HARDWARE, SIMULATED, decibels, on
from torch.nn.functional import linear

import flagreg
from flagreg.compat import triton_ir
from flagreg.dispatch import vendored

OURS = {"split_k", "dot_products"}
ROUTE = """
[kernel.linear.split-k.route]
ops = ["linear"]
reason = "To see which calls it takes."
within = { dims = { M = { min = 1, max = 8 }, N = 64, K = 512 } }
"""


def operands(M=5, N=64, K=512, dtype=torch.float16):
    return [torch.randn(shape).to(dtype) for shape in ((M, K), (N, K), (N,))]


def split_k(*tensors):
    return flagreg.linear(*tensors, backend="split-k")


def is_right(result, *tensors):
    """As close as one rounding of the exact result is, so the sums were kept in float32."""
    exact = linear(*(t if t is None else t.cpu().double() for t in tensors))
    assert result.dtype == tensors[0].dtype
    return decibels(result, exact) > decibels(exact.to(result.dtype), exact) - 1


def launcher():
    return importlib.import_module(vendored.active.kernels["linear"]["split-k"].entry.__module__)


def test_the_default_is_pytorchs_own():
    x, weight, bias = operands(6, 3, 4, torch.float32)
    for shaped in (x, x[0], x.view(2, 3, 4), x[:0].view(2, 0, 4)):
        assert torch.allclose(flagreg.linear(shaped, weight, bias), linear(shaped, weight, bias))
    with pytest.raises(flagreg.EnvelopeError, match="no manifest is active"):
        split_k(x, weight)


@on(*BOTH)
@pytest.mark.parametrize(
    ("sizes", "kernel", "dtype"),
    [
        ((1, 9, 7168), "dot_products", "bfloat16"),
        ((3, 11, 2500), "dot_products", "float16"),
        ((2, 515, 77), "dot_products", "float16"),
        ((1, 3, 16500), "split_k", "float16"),
        ((7, 70, 2100), "split_k", "float16"),
        ((16, 64, 7168), "split_k", "bfloat16"),
        ((33, 300, 1027), "split_k", "bfloat16"),
        ((9, 20, 100), "split_k", "float16"),
    ],
    ids=str,
)
def test_values(target, sizes, kernel, dtype):
    x, weight, bias = operands(*sizes, getattr(torch, dtype))
    for tensors in ((x, weight, bias), (x, weight, None)):
        placed = target.put(*tensors)
        with target.activate(), target.launches() as launched:
            result = split_k(*placed)
        assert list(filter(OURS.__contains__, launched)) == [kernel]
        assert is_right(result, *tensors)


@on(HARDWARE)
@pytest.mark.parametrize("N", [384, 1024])
def test_the_same_inputs_give_the_same_bits(target, N):
    for M in (1, 2, 4, 8, 32, 64):
        tensors = operands(M, N, 7168, torch.bfloat16)
        placed, other = target.put(*tensors), target.put(*operands(M, N, 7168, torch.bfloat16))
        with target.activate():
            results = [(split_k(*placed), split_k(*other))[0] for _ in range(500)]
        assert is_right(results[0], *tensors)
        assert (torch.stack(results) == results[0]).all()


@on(SIMULATED)
def test_the_order_of_arrival_changes_no_bit(target):
    from flagreg.sim.interpreter import budget

    placed, run_grid = target.put(*operands(6, 40, 2100)), budget.run_grid

    def backwards(grid, run):
        run_grid(grid, lambda at: run([size - 1 - i for size, i in zip(grid, at, strict=True)]))

    with target.activate(), pytest.MonkeyPatch.context() as patch:
        first = split_k(*placed).cpu()
        patch.setattr(budget, "run_grid", backwards)
        assert torch.equal(split_k(*placed).cpu(), first)


@on(*BOTH)
def test_other_ranks_gaps_and_empty_operands(target):
    x, weight, bias = operands(6, 40, 600)
    with target.activate():
        wide, tall, placed_bias = target.put(x, weight, bias)
        assert is_right(split_k(wide[:, 3:], tall[::2, 3:]), x[:, 3:], weight[::2, 3:])
        assert is_right(split_k(wide.view(2, 3, 600), tall), x.view(2, 3, 600), weight)
        assert is_right(split_k(wide[0], tall), x[0], weight)
        assert split_k(wide[:0], tall).shape == (0, 40)
        for rows in (1, 6):
            result = split_k(wide[:rows, :0], tall[:, :0], placed_bias)
            assert torch.equal(result.cpu(), bias.expand(rows, 40))


@on(*BOTH)
def test_offsets_past_32_bits(target):
    for rows in (2, 5):
        x, weight, _ = operands(rows, 3, 600)
        memory = torch.empty(2**32 + 2000, dtype=x.dtype, device=target.device)
        far_x = memory.as_strided(x.shape, (2**30, 1)).copy_(x)
        far_weight = memory.as_strided(weight.shape, (2**30, 1), 1024).copy_(weight)
        with target.activate():
            assert is_right(split_k(far_x, far_weight), x, weight)


@on(*BOTH)
def test_both_sides_of_every_limit(target):
    def call(change=lambda *tensors: tensors, **sizes):
        return lambda: change(*target.put(*operands(**sizes)))

    (transposed,) = target.put(torch.randn(512, 64).half())
    sides = {
        "every input is float16 or bfloat16": (call(dtype=torch.bfloat16), call(dtype=torch.float)),
        "the operands share one dtype": (
            call(),
            call(lambda x, w, b: (x, w, b.view(torch.bfloat16))),
        ),
        "M is at most 256": (call(M=256), call(M=257)),
        "N is at most 1,048,576": (call(N=2**20, K=16), call(N=2**20 + 1, K=1)),
        "K is at most 1,048,576": (call(N=8, K=2**20), call(N=1, K=2**20 + 1)),
        "every operand is stored as mk or nk or n": (
            call(),
            call(lambda x, w, b: (x, transposed.t(), b)),
        ),
        "no operand needs a gradient": (call(), call(lambda x, w, b: (x, w.requires_grad_(), b))),
    }
    with target.activate():
        kernel = vendored.active.kernels["linear"]["split-k"]
        assert set(map(str, kernel.limits)) == sides.keys()
        for limit, (inside, outside) in sides.items():
            tensors, refused = inside(), outside()
            if target.simulated and "1,048,576" in limit:  # too long to interpret
                assert kernel.check.objections(tuple(tensors)) == ()
            else:
                assert (
                    decibels(split_k(*tensors), linear(*(t.cpu().double() for t in tensors))) > 50
                )
            with target.launches() as launched, pytest.raises(flagreg.EnvelopeError) as caught:
                split_k(*refused)
            assert launched == []
            assert [text.partition(": ")[0] for text in caught.value.broken] == [
                f"it requires that {limit}"
            ]


@on(SIMULATED)
def test_no_shape_needs_more_than_the_bundled_workspace(target):
    with target.activate():
        plan, buffers = launcher().plan, flagreg.workspace("split-k").buffers
    sizes = (1, 5, 16, 17, 64, 256), range(1, 9000, 31), (600, 2**20)
    for m, n, k, is_hopper in itertools.product(*sizes, (False, True)):
        if (launch := plan(m, n, k, k, k, is_hopper)).counters:
            assert launch.counters <= buffers["counters"].size
            assert launch.partials <= buffers["partials"].size


@on(SIMULATED)
@pytest.mark.parametrize("change", ["partials.size = 8", "counters.initial = 1"])
def test_a_workspace_that_does_not_suit_it_is_refused(target, change):
    with (
        target.activate(f"[workspace.split-k]\nbuffers.{change}"),
        pytest.raises(flagreg.WorkspaceError, match="counters` that start at 0"),
    ):
        split_k(*target.put(*operands()))


@on(SIMULATED)
@pytest.mark.parametrize("sizes", [(1, 384), (4, 384), (8, 384), (64, 1024), (256, 8192)], ids=str)
def test_it_compiles_for_gfx950_with_no_spills(target, sizes):
    with target.activate():
        launch = launcher().plan(*sizes, 7168, 7168, 7168, is_hopper=False)
    tensors = [torch.empty(1, dtype=torch.bfloat16)] * 4
    if launch.kernel.__name__ == "split_k":
        tensors += [torch.empty(1), torch.empty(1, dtype=torch.int32)]
    arguments = dict(zip(launch.kernel.arg_names, (*tensors, *launch.arguments), strict=True))
    kernel = triton_ir.compile_for("gfx950", launch.kernel, arguments, launch.options)
    assert re.findall(r"\.[sv]gpr_spill_count: +(\d+)", kernel.asm["amdgcn"]) == ["0", "0"]
    assert kernel.metadata.shared <= 160 * 1024


@on(*BOTH)
def test_the_custom_op(target):
    placed = target.put(*operands())
    backend = "aot_eager" if target.simulated else "inductor"
    compiled = torch.compile(lambda *t: split_k(*t), backend=backend, fullgraph=True, dynamic=True)
    with target.activate('[provider]\nexisting-kernels = "keep"'):
        split_k(*placed)  # the op is defined when `flagreg.linear` is first used
        results = torch.library.opcheck(torch.ops.flagreg.linear, (*placed, "split-k"))
        assert set(results.values()) == {"SUCCESS"}
        for rows in (6, 10):
            x, weight, bias = operands(rows)
            tensors = x.view(2, -1, 512), weight, bias
            with target.launches() as launched:
                assert is_right(compiled(*target.put(*tensors)), *tensors)
            assert launched.count("split_k") == 1


@on(HARDWARE)
def test_it_works_in_the_graphs_that_torch_compile_captures(target):
    compiled = torch.compile(lambda *t: split_k(*t).neg(), mode="reduce-overhead", fullgraph=True)
    with target.activate('[provider]\nexisting-kernels = "keep"'):
        for _ in range(5):
            tensors = operands()
            assert is_right(compiled(*target.put(*tensors)).neg(), *tensors)
        assert flagreg.workspace("split-k").nbytes()["captured"] > 0
        torch.compiler.reset()


@on(*BOTH)
@pytest.mark.parametrize(
    "overlay", ["", '[[exclude]]\nops = ["mm", "addmm"]\nreason = "Gives the wrong result."']
)
def test_a_route_takes_an_unmodified_models_calls_that_are_inside_it(target, overlay):
    x, weight, bias = operands(6)
    rows, matrix, vector = target.put(x, weight, bias)
    with target.activate(ROUTE + overlay, record=True) as act, target.launches() as launched:
        results = [
            linear(rows, matrix, vector),
            linear(rows.view(2, 3, 512), matrix),
            rows @ matrix.t(),
        ]
        assert act.audit() == []
    assert launched.count("split_k") == 3
    assert is_right(results[0], x, weight, bias)
    assert is_right(results[1], x.view(2, 3, 512), weight)
    assert is_right(results[2], x, weight)
    assert act.stats()["mm.default"] == {"kernel": 0, "diverted": 0, "vendored": 2}
    assert "routed to linear.split-k" in act.report()


@on(*BOTH)
def test_a_route_leaves_all_other_calls_alone_and_keeps_gradients(target):
    def calls(x, weight, bias, many):
        yield linear(many, weight)
        yield torch.addmm(bias, x, weight.t(), alpha=2)
        yield torch.addmm(bias[None], x, weight.t())
        yield x @ weight.t().contiguous()
        yield torch.autograd.grad(linear(x, weight.requires_grad_()).sum(), weight)[0]

    tensors = [*operands(), operands(M=9)[0]]
    placed = target.put(*tensors)
    with target.activate(ROUTE + '[provider]\nexisting-kernels = "keep"', record=True) as act:
        results = list(calls(*placed))
        with pytest.raises((RuntimeError, AssertionError)):
            placed[0] @ placed[0]
    for result, expected in zip(results, calls(*(t.double() for t in tensors)), strict=True):
        assert decibels(result.detach(), expected.detach()) > 40
    assert sum(counts.get("vendored", 0) for counts in act.stats().values()) == 1


@on(SIMULATED)
def test_a_route_reaches_linear_when_flaggems_has_taken_it_whole(target):
    import flag_gems

    x, weight, bias = operands(6)
    placed, rows = target.put(x.view(2, 3, 512), weight, bias), flag_gems._FULL_CONFIG
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flag_gems, "_FULL_CONFIG", (*rows, ("linear", lambda x, *rest: x)))
        with target.activate(ROUTE):
            assert is_right(linear(*placed), x.view(2, 3, 512), weight, bias)


@on(SIMULATED)
def test_nothing_is_routed_without_a_route(target):
    placed, off = target.put(*operands()), ROUTE.replace('["linear"]', "[]")
    for overlay, options in (("", {}), (off, {}), (ROUTE, {"exclusions": False})):
        with target.activate(overlay, **options), target.launches() as launched:
            flagreg.linear(*placed)
        assert OURS.isdisjoint(launched)


@pytest.mark.hardware("sm90")
@on("hardware")
def test_sm90_routes_a_captured_model(target):
    model = torch.nn.Linear(7168, 384, device=target.device, dtype=torch.bfloat16)
    (x,), graph = target.put(torch.randn(8, 7168).bfloat16()), torch.cuda.CUDAGraph()
    with target.activate(record=True) as act, torch.no_grad():
        with torch.cuda.graph(graph):
            result = model(x)
        graph.replay()
    assert act.stats()["addmm.default"]["vendored"] == 1
    assert is_right(result, x, model.weight.detach(), model.bias.detach())


@on(*BOTH)
def test_the_compiled_route_replays_a_routed_call_with_each_streams_workspace(target):
    patch = '[[patch]]\nname = "fast-launch"\nreason = "Speed."\ncompiled = true\n'
    with target.activate(ROUTE + patch) as activation:
        route, workspace = (
            activation._installation.replay_cache.compiled,
            flagreg.workspace("split-k"),
        )
        for number, stream in enumerate((target.host.current_stream(), target.host.Stream()), 1):
            with target.host.stream(stream):
                for _ in range(4):
                    placed, before = target.put(*(tensors := operands())), route.replays
                    with target.launches() as launched:
                        result = linear(*placed)
                    is_replayed = route.replays > before
                    assert (launched[-1], is_right(result, *tensors)) == ("split_k", True)
            assert is_replayed
            assert workspace.nbytes()["eager"] // 2**20 == number
