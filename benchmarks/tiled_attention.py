"""`F.scaled_dot_product_attention` under sm90-bare, beside native's default backend, on an H100.

    python benchmarks/tiled_attention.py [CALL...]

The device's times are those of captured graphs. "Error" is the worst over the first sequence's
result and gradients, against float32. The host's times are those of short calls, back to back.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import Captured, error, in_turns, launches, machine, spread
from torch import Tensor

import flagreg


class Call(NamedTuple):
    batches: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    mask: str = ""
    dropout: float = 0.0
    dtype: torch.dtype = torch.bfloat16


CALLS = {
    "llama-train": Call(4, 16, 4, 2048, 2048, 128, "causal"),
    "llama-prefill": Call(1, 32, 8, 6144, 6144, 128, "causal"),
    "llama-float32": Call(2, 16, 16, 1024, 1024, 128, "causal", dtype=torch.float32),
    "padded-prompt": Call(16, 32, 32, 1024, 1024, 128, "left padding"),
    "padded-token": Call(16, 32, 32, 1, 1037, 128, "left padding"),
    "long-token": Call(1, 32, 8, 1, 32768, 128),
    "bert": Call(32, 12, 12, 512, 512, 64, "right padding"),
    "bert-dropout": Call(32, 12, 12, 500, 500, 64, "right padding", dropout=0.1),
    "bert-float32": Call(8, 12, 12, 512, 512, 64, "right padding", dtype=torch.float32),
    "vit": Call(96, 12, 12, 197, 197, 64),
    "whisper": Call(8, 16, 16, 1500, 1500, 64),
    "gpt2": Call(16, 12, 12, 1024, 1024, 64, "causal"),
    "bias": Call(16, 12, 12, 512, 512, 64, "learned bias"),
    "t5": Call(16, 12, 12, 512, 512, 64, "permuted bias"),
    "window": Call(2, 16, 16, 4096, 4096, 128, "window"),
    "phi": Call(4, 32, 32, 2048, 2048, 96, "causal"),
    "gemma": Call(2, 16, 4, 2048, 2048, 256, "causal"),
    "unet-cross": Call(4, 8, 8, 4096, 77, 40),
}


def operands(call: Call) -> list[Tensor]:
    """The result's gradient, q, k, v and any mask, stored as a Hugging Face model has them."""
    normal = partial(torch.randn, device="cuda", dtype=call.dtype)
    sizes = [(call.queries, call.heads)] * 2 + [(call.keys, call.key_heads)] * 2
    found = [normal(call.batches, *each, call.size).transpose(1, 2) for each in sizes]
    if call.queries == 1:
        found = [x.contiguous() for x in found]
    key, batch = torch.arange(call.keys), torch.arange(call.batches)[:, None, None, None]
    query = torch.arange(call.keys - call.queries, call.keys)[:, None]
    masks = {
        "left padding": lambda: (key <= query) & ((key >= 8 * batch) | (key == query)),
        "right padding": lambda: (key < call.keys - 7 * batch) & (query >= 0),
        "window": lambda: (key <= query) & (key > query - 1024) & (batch >= 0),
        "learned bias": lambda: normal(1, call.heads, call.queries, call.keys),
        "permuted bias": lambda: normal(1, call.queries, call.keys, call.heads).permute(0, 3, 1, 2),
    }
    return [*found, masks[call.mask]().cuda()] if call.mask in masks else found


def forward(call: Call, *tensors: Tensor) -> Tensor:
    options = {"is_causal": call.mask == "causal", "enable_gqa": call.heads != call.key_heads}
    return F.scaled_dot_product_attention(*tensors, dropout_p=call.dropout, **options)


def both(call: Call, grad: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    out = forward(call, *tensors)
    return out.detach(), *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], grad)


def graphs(call: Call, tensors: list[Tensor]) -> list[Captured]:
    works = [partial(forward, call, *tensors[1:]), partial(both, call, *tensors)]
    return [Captured([work] * 4) for work in works[: 1 + (call.queries > 1)]]


def worst_error(call: Call, tensors: list[Tensor], found: list[Captured]) -> str:
    if call.dropout:
        return "-"
    wide = torch.float64 if call.dtype is torch.float32 else torch.float32
    right = both(call, *(x[:1].to(wide) if x.is_floating_point() else x[:1] for x in tensors))
    results = found[1].results[0][:4] if found[1:] else found[0].results[:1]
    return f"{max(error(x[:1], y) for x, y in zip(results, right, strict=False)):.1e}"


def device_times(names: list[str]) -> None:
    given = {name: operands(CALLS[name]) for name in names}
    native = {name: graphs(CALLS[name], given[name]) for name in names}
    with flagreg.activate("sm90-bare", strict=True):
        ours = {name: graphs(CALLS[name], given[name]) for name in names}
    print("| Call | B | Hq/Hkv | Sq | Skv | D | Mask | Forward | With backward | Error |")
    shares = [], []
    for name in names:
        call, cells = CALLS[name], ["-", "-"]
        for at, pair in enumerate(zip(ours[name], native[name], strict=True)):
            own, peer = in_turns(dict(enumerate(pair))).values()
            shares[at].append(peer / own)
            cells[at] = f"{own:.0f} / {peer:.0f}, {peer / own:.0%}"
        errors = " / ".join(worst_error(call, given[name], each[name]) for each in (ours, native))
        sizes = call.batches, f"{call.heads}/{call.key_heads}", *call[3:7]
        print(f"| {' | '.join(map(str, (name, *sizes, *cells, errors)))} |", flush=True)
    for label, found in zip(("Forward", "With backward"), shares, strict=True):
        if found:
            print(spread(f"{label}, as a share of native's speed", found))
    ran = {kernel for name in names for kernel in launches(ours[name][-1].graph.replay)}
    print("Kernels under sm90-bare:", ", ".join(sorted(kernel[:60] for kernel in ran)))


def host_microseconds(rounds: list[list[Callable[[], object]]]) -> float:
    """The host's time for one call, in the quickest round. The first two are not timed."""
    times = []
    for calls in rounds:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - began) * 1e6 / len(calls))
    return min(times[2:])


def host_times() -> None:
    short, token = (
        Call(1, 8, 8, 128, 128, 128, "causal"),
        Call(2, 8, 8, 1, 512, 128, "left padding"),
    )
    grad, *qkv = operands(short)
    _, q, k, v, mask = operands(token)

    def same(work: Callable[..., object], *args: object, **options: object) -> float:
        return host_microseconds([[partial(work, *args, **options)] * 100] * 6)

    def growing() -> float:
        cut = [(k[:, :, :n], v[:, :, :n], mask[..., :n].clone()) for n in range(20, 500)]
        calls = [partial(forward, token, q, *each) for each in cut]
        return host_microseconds([calls[at : at + 80] for at in range(0, 480, 80)])

    def pinned(backend: str) -> dict[str, float]:
        attend = partial(flagreg.attention, layout="bhsd", backend=backend)
        return {
            "flagreg.attention, 128 queries": same(attend, *qkv, causal=True),
            "flagreg.attention, one query": same(attend, q, k, v),
        }

    def unpinned() -> dict[str, float]:
        return {
            "128 queries": same(forward, short, *qkv),
            "one query with a mask": same(forward, token, q, k, v, mask),
            "the same, and a new length at each call": growing(),
            "128 queries, with the backward": same(both, short, grad, *qkv),
        }

    def show(label: str, times: dict[str, float]) -> None:
        print(f"{label}:", "; ".join(f"{name} {t:.1f}" for name, t in times.items()), flush=True)

    with flagreg.activate("sm90-bare", strict=True):
        show("sm90-bare", unpinned())
        show("portable", pinned("portable"))
    with flagreg.activate("sm90", strict=True):
        show("gluon", pinned("gluon"))
    show("torch", pinned("torch"))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        show("native without cuDNN, which plans again for each length", unpinned())


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{machine()}; times are in microseconds, as ours / native's")
    names = sys.argv[1:] or [*CALLS, "host"]
    if calls := [name for name in names if name != "host"]:
        device_times(calls)
    if "host" in names:
        host_times()


if __name__ == "__main__":
    main()
