"""`F.scaled_dot_product_attention` on the tiled kernels, under gcu300 and its defect models."""

import math
from contextlib import contextmanager

import pytest
import sdpa
import torch
import torch.nn.functional as F
from attending import reference
from replaying import cache_of, patch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flagreg
from flagreg.compat.triton_hooks import before_each_launch
from flagreg.sim.interpreter.builder import Builder

DEVICE = "flagos"
attend = F.scaled_dot_product_attention
SMALL_TILES = "[device.tiles]\n" + "".join(
    f"attention{name} = [{{ block = [16, 16] }}]\n" for name in ("", "-queries", "-keys", "-mask")
)


def on_device(*tensors):
    return [sdpa.moved(x, DEVICE) for x in tensors]


def leaves(**sizes):
    return [x.requires_grad_() for x in on_device(*sdpa.operands(**{"B": 1, "H": 1} | sizes))]


@contextmanager
def launches():
    names = []
    with before_each_launch(lambda launch: names.append(launch.get()["name"])):
        yield names


class TestUnderGcu300:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def active(cls, simulator):
        with flagreg.activate("gcu300", simulate=True, strict=True):
            torch.manual_seed(0)
            yield

    @pytest.mark.parametrize("name", sdpa.CASES)
    def test_results_and_gradients_are_right(self, name):
        with launches() as names:
            sdpa.run_case(name, DEVICE, 2)
        assert names.count("attention_forward") == 2
        assert names.count("attention_query_gradient") == names.count("attention_key_gradient") == 1
        assert ("attention_join" in names) == (name == "divided-keys")

    @pytest.mark.parametrize(
        "change",
        [
            lambda q, k, v: ((q, k[..., :8], v), {}),
            lambda q, k, v: ((q, k, v[:, :, :9]), {}),
            lambda q, k, v: ((q, k.half(), v), {}),
            lambda q, k, v: ((q, k[:, :2], v[:, :2]), {}),
            lambda q, k, v: ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}),
            lambda q, k, v: ((q, k, v, q.new_zeros(5, 4)), {}),
            lambda q, k, v: ((q, k, v, q.new_zeros(3, 1, 5, 10)), {}),
            lambda q, k, v: ((q, k, v, q.new_zeros(5, 10).int()), {}),
            lambda q, k, v: ((q, k, v, q.new_zeros(5, 10)), {"is_causal": True}),
            lambda q, k, v: ((q, k, v), {"dropout_p": 1.5}),
            lambda q, k, v: ((q[0, 0, 0], k, v), {}),
        ],
    )
    def test_a_call_that_pytorch_refuses_raises(self, change):
        args, options = change(*on_device(*sdpa.operands(B=1, H=4, Sq=5, Skv=10)))
        with launches() as names, pytest.raises(RuntimeError):
            attend(*args, **options)
        assert "attention_forward" not in names

    def test_dropout_follows_the_seed_and_its_backward_drops_the_same(self):
        sdpa.check_dropout(DEVICE, 48)

    def test_checkpointing_draws_the_same_again(self):
        tensors, found = leaves(), []
        for run in (lambda f, *args: f(*args), lambda *a: checkpoint(*a, use_reentrant=False)):
            torch.manual_seed(1)
            out = run(lambda *qkv: attend(*qkv, dropout_p=0.5), *tensors)
            found.append([x.cpu() for x in torch.autograd.grad(out, tensors, out.detach())])
        torch.testing.assert_close(*found, rtol=0, atol=0)

    @pytest.mark.parametrize("mode", ["inference", "autocast", "counting"])
    def test_it_is_tiled_under_each_mode(self, mode):
        tensors, counter = leaves(Sq=8, Skv=4), FlopCounterMode(display=False)
        modes = {"inference": torch.inference_mode, "autocast": lambda: torch.autocast(DEVICE)}
        with launches() as names, modes.get(mode, lambda: counter)():
            out = attend(*tensors)
            if mode == "counting":
                out.backward(out.detach())
        assert "attention_forward" in names
        assert out.requires_grad == (mode != "inference")
        assert out.itemsize == (2 if mode == "autocast" else 4)
        assert counter.get_total_flops() == (7 * 2 * 8 * 4 * 16 if mode == "counting" else 0)
        expected = attend(*(x.detach().cpu() for x in tensors))
        torch.testing.assert_close(out.cpu().float(), expected, rtol=0.03, atol=0.03)

    def test_a_captured_call_reads_its_mask_on_each_replay(self, simulator):
        cpu = [*sdpa.operands(B=1, H=1), sdpa.window(37, 50, 5)]
        tensors, graph = on_device(*cpu), simulator.CUDAGraph()
        with simulator.graph(graph):
            out = attend(*tensors)
        tensors[3].copy_(mask := ~cpu[3])
        graph.replay()
        torch.testing.assert_close(out.cpu(), attend(*cpu[:3], mask))

    @pytest.mark.long
    def test_second_derivatives_and_transforms_are_right(self):
        def penalty(q, k, v, bias):
            out = attend(q, k, v, bias, enable_gqa=True)
            slopes = torch.autograd.grad(out, (q, k, v, bias), out, create_graph=True)
            return torch.autograd.grad(slopes, (q, k, v, bias), slopes)

        def mapped(q, k, v, bias):
            slope = torch.func.grad(lambda q: attend(q, k, v, bias).sum())
            return torch.func.vmap(slope)(q.detach())

        cpu = [*sdpa.operands(B=1, Hkv=1, Sq=3, Skv=4, D=4), torch.randn(3, 4)]
        for function in (penalty, mapped):
            found = function(*(x.requires_grad_() for x in on_device(*cpu)))
            right = function(*(x.clone().requires_grad_() for x in cpu))
            torch.testing.assert_close(found, right, check_device=False, rtol=1e-4, atol=1e-4)

    def test_a_second_derivative_of_dropout_is_refused(self):
        out = attend(*(tensors := leaves()), dropout_p=0.5)
        (slope,) = torch.autograd.grad(out, tensors[0], out.detach(), create_graph=True)
        with pytest.raises(RuntimeError, match="only once"):
            slope.backward(slope.detach())

    @pytest.mark.long
    def test_a_compiled_function_keeps_the_kernels(self):
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
        cpu = [*sdpa.operands(Hkv=1), sdpa.left_padded(2, 37, 50)]
        grad, tensors = torch.randn(2, 2, 37, 16), on_device(*cpu)
        with launches() as names:
            out = compiled(*(x.requires_grad_() for x in tensors[:3]), tensors[3], enable_gqa=True)
            found = out, *torch.autograd.grad(out, tensors[:3], grad.to(DEVICE))
        assert {"attention_forward", "attention_key_gradient"} <= set(names)
        right = sdpa.expected(cpu, grad, False, enable_gqa=True)
        torch.testing.assert_close([x.cpu() for x in found], [x.float() for x in right])

    @pytest.mark.parametrize("sizes", [{"B": 3}, {"B": 1, "H": 6, "Hkv": 3}])
    def test_a_call_beyond_32_bits_is_divided(self, portable, monkeypatch, sizes):
        module = portable(".attention.sdpa", "scaled_dot_product_attention").__globals__
        monkeypatch.setitem(module, "MOST", 2000)
        tensors = sdpa.operands(**sizes)
        bias = torch.randn(*tensors[0].shape[:2], 1, 50)
        with launches() as names:
            sdpa.compare(DEVICE, *tensors, bias, learns=True, enable_gqa=True)
        assert names.count("attention_key_gradient") == 3

    @pytest.mark.parametrize("layout", ["bshd", "bhsd"])
    def test_flagreg_attention_aligns_bottom_right_and_has_gradients(self, layout):
        cpu = [x if layout == "bhsd" else x.transpose(1, 2) for x in sdpa.operands(B=1, Hkv=1)]
        tensors = [x.requires_grad_() for x in on_device(*cpu)]
        out = flagreg.attention(*tensors, causal=True, layout=layout, backend="portable")
        right = reference(*(x.requires_grad_() for x in cpu), causal=True, layout=layout).float()
        torch.testing.assert_close(
            (out, *torch.autograd.grad(out, tensors, out.detach())),
            (right, *torch.autograd.grad(right, cpu, right.detach())),
            check_device=False,
        )

    def test_flagreg_attention_reads_no_cell_past_a_length(self):
        q, k, v = sdpa.operands(B=3, Hkv=1, Sq=2)
        lengths = torch.tensor([1, 33, 99], dtype=torch.int32)
        is_past = (torch.arange(50) >= lengths[:, None])[:, None, :, None]
        k, v = (x.masked_fill(is_past, math.nan) for x in (k, v))
        options = {"causal": True, "layout": "bhsd"}
        *tensors, there = on_device(q, k, v, lengths)
        out = flagreg.attention(*tensors, kv_lengths=there, backend="portable", **options)
        right = flagreg.attention(q, k, v, kv_lengths=lengths, backend="torch", **options)
        torch.testing.assert_close(out.cpu(), right)


@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.float32).min])
def test_hidden_tiles_are_skipped(repair, monkeypatch, hidden):
    repair(SMALL_TILES)
    mask, products, stock = sdpa.window(64, 64, 16), [], Builder.create_dot
    monkeypatch.setattr(Builder, "create_dot", lambda *args: products.append(1) or stock(*args))
    tensors = sdpa.operands(B=1, H=1, Sq=64, Skv=64)
    sdpa.compare(DEVICE, *tensors, mask if hidden is None else sdpa.additive(mask, hidden))
    assert len(products) == 7 * (2 + 2 + 3 + 4)  # 7 tiles of 16, in two forwards and a backward


def test_a_tile_that_is_too_small_is_an_error(repair):
    repair("[device.tiles]\nattention = [{ block = [8, 16] }]")
    with pytest.raises(ValueError, match=r"`device\.tiles\.attention`, each size is at least 16"):
        attend(*leaves())


def test_more_tiles_than_the_grid_holds_take_several_launches(repair):
    repair(f"[device]\ngrid-limits = [4, 1, 1]\n{SMALL_TILES}")
    with launches() as names:
        sdpa.compare(DEVICE, *sdpa.operands(B=1), torch.randn(37, 50), learns=True)
    assert names.count("attention_forward") == 2 * 2


@pytest.mark.filterwarnings("error::flagreg.FlagregWarning")
def test_usage_shows_it_and_an_exclusion_takes_it_away(repair):
    cpu = sdpa.operands(B=1, H=1, Sq=4, Skv=4)
    with repair() as act:
        attend(*on_device(*cpu))
    (call,) = act.usage()["calls"]
    assert (call["where"], call["why"]) == ("device", ["tiled-attention"])
    repair('[[exclude]]\nops = ["scaled_dot_product_attention"]\nreason = "A test."')
    with launches() as names:
        torch.testing.assert_close(attend(*on_device(*cpu)).cpu(), attend(*cpu))
    assert "attention_forward" not in names


def test_a_device_with_a_fused_kernel_keeps_it(repair):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_fused_attention_overrideable", print, "PrivateUse1")
        with repair() as act:
            assert "scaled_dot_product_attention.default" not in act._installation.table.all_routes


def test_a_replay_neither_loses_a_gradient_nor_repeats_a_draw(repair):
    act = repair(patch(), record=False)
    tensors, cache = leaves(Sq=4, Skv=8), cache_of(act)
    right = attend(*(x.detach().cpu() for x in tensors))
    with torch.no_grad():
        before = cache.compiled.replays
        found = [attend(*tensors) for _ in range(4)]
        assert cache.compiled.replays - before >= 2
        dropped = {tuple(attend(*tensors, dropout_p=0.5).cpu().flatten().tolist()) for _ in "abcd"}
    torch.testing.assert_close(found[-1].cpu(), right)
    assert len(dropped) == 4
    assert all(attend(*tensors).requires_grad for _ in range(4))
