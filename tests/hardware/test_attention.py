"""Tiled attention, compiled for a real Hopper GPU, with the tiles that sm90 gives it."""

import pytest
import sdpa
import torch
import torch.nn.functional as F
from targets import HARDWARE, decibels, on

BARE = '[provider]\nrepairs = "always"\n'
pytestmark = pytest.mark.hardware("sm90")


@on(HARDWARE)
@pytest.mark.parametrize("name", sdpa.CASES)
def test_results_and_gradients_are_right(target, name):
    with target.activate(BARE), target.launches() as launched:
        sdpa.run_case(name, target.device, 8)
    assert launched.count("attention_forward") == 2


@on(HARDWARE)
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_tile_has_room_for_the_widest_mask(target, size, dtype):
    tensors = sdpa.operands(B=1, Sq=320, Skv=320, D=size, dtype=getattr(torch, dtype))
    with target.activate(BARE), target.launches() as launched:
        sdpa.compare(target.device, *tensors, torch.randn(320, 320), learns=True)
    assert "attention_mask_gradient" in launched


@on(HARDWARE)
def test_dropout_follows_the_seed_and_its_backward_drops_the_same(target):
    with target.activate(BARE):
        sdpa.check_dropout(target.device, 128, torch.float16)


@on(HARDWARE)
def test_a_growing_cache_compiles_nothing_more(target):
    import triton

    q, k, v = target.put(*sdpa.operands(H=8, Hkv=2, Sq=1, Skv=1100, D=72, dtype=torch.float16))
    (mask,) = target.put(sdpa.left_padded(2, 1, 1100).flip(3))
    lengths = 3, *range(1, 40), *range(500, 530), 1024, 1100
    caches = [[x.contiguous() for x in (k[:, :, :n], v[:, :, :n], mask[..., :n])] for n in lengths]
    compiled, found = [], []
    with target.activate(BARE), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **of: compiled.append(len(found))
        for cache in caches:
            found.append(F.scaled_dot_product_attention(q, *cache, enable_gqa=True))
    assert compiled == [0, 0, 0]  # the mask's spans, the sweep and the join, at the first call
    for cache, out in zip(caches, found, strict=True):
        wide = (x.cpu().float() for x in (q, *cache[:2]))
        right = F.scaled_dot_product_attention(*wide, cache[2].cpu(), enable_gqa=True)
        assert decibels(out, right) > 58


@on(HARDWARE)
def test_memory_is_linear_and_offsets_may_pass_32_bits(target):
    """Each sequence is a window on a cache of 2^31 elements."""
    cache = torch.empty(3, 2**30, dtype=torch.bfloat16, device=target.device)
    x = cache[:, : 2**22].view(3, 1, 2**16, 64).normal_().requires_grad_()
    grad, right = torch.randn_like(x), F.scaled_dot_product_attention(*[x.detach().clone()] * 3)
    with target.activate(BARE), target.launches() as launched:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = F.scaled_dot_product_attention(x, x, x)
        out.backward(grad)
        assert torch.cuda.max_memory_allocated() - before < 16 * grad.nbytes
    assert launched.count("attention_forward") == 2
    assert decibels(out.detach(), right) > 40


@on(HARDWARE)
def test_inductor_keeps_the_kernels_and_sm90_keeps_its_own(target):
    cpu = sdpa.operands(Sq=296, Skv=400, dtype=torch.float16)
    compiled = torch.compile(F.scaled_dot_product_attention, fullgraph=True)
    with target.activate(BARE), target.launches() as launched:
        out = compiled(*(x.requires_grad_() for x in target.put(*cpu)))
        out.backward(out.detach())
    assert {"attention_forward", "attention_key_gradient"} <= set(launched)
    with target.activate(), target.launches() as launched:
        assert decibels(out.detach(), F.scaled_dot_product_attention(*target.put(*cpu))) > 58
    assert "attention_forward" not in launched
