"""Calls to `F.scaled_dot_product_attention`, and their comparison with its definition."""

import math

import torch
import torch.nn.functional as F
from targets import decibels

LEAST_DECIBELS = {torch.float32: 110, torch.float16: 58, torch.bfloat16: 40}


def operands(B=2, H=2, Hkv=None, Sq=37, Skv=50, D=16, Dv=None, dtype=torch.float32):
    """Stored by position and then by head, as a model's projections are."""
    shapes = (B, Sq, H, D), (B, Skv, Hkv or H, D), (B, Skv, Hkv or H, Dv or D)
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def window(queries, keys, width):
    behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    return (behind >= 0) & (behind < width)


def left_padded(batches, queries, keys):
    """Causal, with more padding in each sequence. A padded query sees no key."""
    padding = torch.arange(batches)[:, None, None, None] * (keys // (batches + 1))
    return window(queries, keys, keys) & (torch.arange(keys) >= padding)


def additive(mask, hidden=-math.inf, dtype=torch.float32):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, hidden)


def moved(x, device):
    """A copy with the same strides, which `to` would not keep for an expanded or sliced tensor."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def with_gradients(tensors, grad, learns, **options):
    leaves = [x.requires_grad_() for x in tensors[: 3 + learns]]
    out = F.scaled_dot_product_attention(*tensors, **options)
    return out, *torch.autograd.grad(out, leaves, grad.to(out))


def expected(tensors, grad, learns, **options):
    wide = [x.double() if x.is_floating_point() else x for x in tensors]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return with_gradients(wide, grad, learns, **options)


def compare(device, *tensors, learns=False, **options):
    """Asserts that the result and each gradient are as close to float64 as their dtype allows."""
    with torch.no_grad():
        plain = F.scaled_dot_product_attention(*(moved(x, device) for x in tensors), **options)
    grad = torch.randn(plain.shape).to(plain.dtype)
    found = with_gradients([moved(x, device) for x in tensors], grad, learns, **options)
    wanted = expected(tensors, grad, learns, **options)
    assert torch.equal(plain.cpu(), found[0].cpu())
    for name, ours, right in zip("oqkvm", found, wanted, strict=False):
        ours, right = ours.detach(), right.detach()
        if right.abs().max() < 1e-9:
            assert ours.cpu().abs().max() < 1e-2, name
        else:
            assert decibels(ours, right) > LEAST_DECIBELS[plain.dtype], (
                name,
                decibels(ours, right),
            )


def _holes(*shape):
    return torch.rand(shape) < 0.7


def _cases(n):
    """`n` scales the lengths, so that each call spans several tiles on any device."""
    S, T, half, brain = 37 * n, 50 * n, torch.float16, torch.bfloat16
    least = torch.finfo(torch.float32).min

    def qkv(**sizes):
        return operands(**{"Sq": S, "Skv": T} | sizes)

    def strided():
        q, k, v = qkv(D=32)
        return q[..., ::2], k[:1, :, :, 3:19].expand(2, -1, -1, -1), v[..., 1:12]

    grouped, causal, learns = {"enable_gqa": True}, {"is_causal": True}, {"learns": True}
    return {
        "plain": lambda: (qkv(dtype=half), {}),
        "causal-groups": lambda: (qkv(B=1, H=4, Hkv=2, Sq=T, dtype=brain), causal | grouped),
        "causal-more-keys": lambda: (qkv(B=1, D=24, Dv=40), causal),
        "causal-more-queries": lambda: (qkv(B=1, D=24, Dv=40, Sq=T, Skv=S), causal),
        "left-padding": lambda: ([*qkv(Sq=T), left_padded(2, T, T)], {}),
        "window": lambda: ([*qkv(B=1, Sq=48 * n, Skv=64 * n), window(48 * n, 64 * n, S)], {}),
        "key-padding": lambda: ([*qkv(), left_padded(2, 1, T)], {}),
        "holes-by-head": lambda: ([*qkv(Hkv=1), _holes(2, S, T)], grouped),
        "whole-rows": lambda: ([*qkv(), _holes(2, 1, S, 1)], {}),
        "minus-infinity": lambda: ([*qkv(Sq=T), additive(left_padded(2, T, T))], learns),
        "least-float": lambda: ([*qkv(Sq=T), additive(left_padded(2, T, T), least)], {}),
        "bias-by-head": lambda: ([*qkv(), torch.randn(S, T, 2).permute(2, 0, 1)], learns),
        "bias-by-key": lambda: ([*qkv(dtype=half), torch.randn(2, 1, 1, T)], learns),
        "one-query": lambda: ([*qkv(H=4, Hkv=1, Sq=1), left_padded(2, 1, T)], grouped),
        "divided-keys": lambda: (qkv(B=1, Hkv=1, Sq=3, Skv=530, dtype=half), grouped),
        "divided-queries": lambda: (qkv(B=1, Hkv=1, Sq=530, Skv=5), grouped),
        "one-key": lambda: (qkv(Skv=1), {}),
        "strided": lambda: (strided(), {"scale": -0.3}),
        "no-scale": lambda: (qkv(B=1), causal | {"scale": 0.0}),
        "largest-head": lambda: (qkv(B=1, H=1, D=256, dtype=half), {}),
        "two-axes": lambda: ([x[0, 0] for x in qkv()] + [_holes(T)], {}),
        "five-axes": lambda: (
            [torch.randn(2, 1, 2, S, 16), *(x[:, :1] for x in qkv()[1:]), _holes(2, 1, 1, S, T)],
            {},
        ),
    }


CASES = tuple(_cases(1))


def run_case(name, device, scale):
    torch.manual_seed(0)
    tensors, options = _cases(scale)[name]()
    compare(device, *tensors, **options)


def check_dropout(device, size, dtype=torch.float32):
    """With the identity for values, the result is the weights, and shows which were dropped."""
    q, k, _ = operands(Hkv=1, Sq=size, Skv=size, dtype=dtype)
    cpu = [q, k, torch.eye(size, dtype=dtype).repeat(2, 1, 1, 1), torch.randn(size, size).to(dtype)]
    grad, options = torch.randn(2, 2, size, size), {"dropout_p": 0.25, "enable_gqa": True}

    def run(seed):
        torch.manual_seed(seed)
        return with_gradients([moved(x, device) for x in cpu], grad, True, **options)

    found = run(1)
    kept = found[0].cpu() != 0
    assert torch.equal(kept, run(1)[0].cpu() != 0)
    # Any two draws agree in 5 cases of 8, whether they differ in seed, batch, head, row or column.
    others = run(2)[0].cpu() != 0, *(kept.roll(1, dim) for dim in range(4))
    assert all(abs((kept == other).float().mean() - 0.625) < 0.025 for other in others)
    assert abs(kept.float().mean() - 0.75) < 0.02
    q, k, v, bias = wide = [x.double().requires_grad_() for x in cpu]
    out = ((q @ k.mT / 4 + bias).softmax(3) * kept / 0.75) @ v
    for ours, right in zip(found, (out, *torch.autograd.grad(out, wide, grad)), strict=True):
        assert decibels(ours.detach(), right.detach()) > LEAST_DECIBELS[dtype]
