"""Attention's backward beside cuDNN's and PyTorch's FlashAttention-2, in bfloat16, on an H100.

    python benchmarks/backward.py

TFLOPS count five products over the attended positions, and the time of all of a backward's kernels.
A row counts only if its worst gradient's error is at most twice FlashAttention's. Errors are those
of one key head's group, against float64.
"""

import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from attention import sdpa
from common import decibels, machine, microseconds, spread
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flagreg

SHAPES = [
    (16384 // length, length, *heads, features, causal)
    for features in (128, 64)
    for heads, causal in (((32, 32), True), ((32, 8), True), ((32, 8), False))
    for length in (1024, 4096, 16384)
] + [(8, 2048, 32, 32, 64, True), (2, 8192, 32, 8, 128, True), (1, 2048, 32, 1, 128, True)]
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def exact(tensors: list[Tensor], grad: Tensor, causal: bool) -> list[Tensor]:
    """The gradients of the first sequence's first key head, and of its group of query heads."""
    group, length = tensors[0].shape[2] // tensors[1].shape[2], grad.shape[1]
    q, k, v = (
        t[0, :, :n].detach().double().requires_grad_()
        for t, n in zip(tensors, (group, 1, 1), strict=True)
    )
    hidden = torch.ones(length, length, dtype=torch.bool, device="cuda").triu(1) & causal
    for head in range(group):
        scores = (q[:, head] @ k[:, 0].T / math.sqrt(q.shape[2])).masked_fill(hidden, -math.inf)
        (scores.softmax(1) @ v[:, 0]).backward(grad[0, :, head].double())
    return [q.grad, k.grad, v.grad]


def measure(shape: tuple[int, int, int, int, int, bool]) -> dict[str, tuple[float, float]]:
    """For each backend, its worst gradient's decibels and its TFLOPS."""
    batch, length, heads, key_heads, features, causal = shape
    blanks = (
        torch.empty(batch, length, n, features, device="cuda")
        for n in (heads, heads, key_heads, key_heads)
    )
    grad, *tensors = (blank.normal_().bfloat16().requires_grad_() for blank in blanks)
    expected, found = exact(tensors, grad.detach(), causal), {}
    flops = (5 if causal else 10) * batch * heads * length**2 * features
    for name in ("gluon", *PEERS):
        attend: Callable[..., Tensor] = (
            sdpa if name in PEERS else partial(flagreg.attention, backend=name)
        )
        with sdpa_kernel(PEERS[name]) if name in PEERS else nullcontext():
            result = attend(*tensors, causal=causal)
        backward = partial(torch.autograd.grad, result, tensors, grad, retain_graph=True)
        pairs = zip(backward(), expected, strict=True)
        worst = min(decibels(ours[0, :, : right.shape[1]], right) for ours, right in pairs)
        time.sleep(0.1)  # long rows are bound by power
        found[name] = worst, flops / microseconds(backward, 10) / 1e6
    return found


def main() -> None:
    print(
        machine(),
        "| B | S | Hq/Hkv | D | Causal | dB | Flash's dB | Gluon | cuDNN | Flash | Over cuDNN |",
        sep="\n",
    )
    ratios: dict[str, list[float]] = {name: [] for name in PEERS}
    with flagreg.activate(Path(__file__).with_name("kernels-only.toml"), strict=True):
        for shape in SHAPES:
            (ours, speed), (_, cudnn), (theirs, flash) = measure(shape).values()
            if not ours > theirs - 6:
                sys.exit(f"{shape} is wrong: {ours:.1f} dB, against FlashAttention's {theirs:.1f}")
            cells = [*shape[:2], f"{shape[2]}/{shape[3]}", shape[4], "yes" if shape[5] else "no"]
            cells += [f"{number:.0f}" for number in (ours, theirs, speed, cudnn, flash)]
            print(f"| {' | '.join(map(str, cells))} | {speed / cudnn:.2f} |", flush=True)
            ratios["cudnn"].append(speed / cudnn)
            ratios["flash"].append(speed / flash)
    print(*(spread(f"Over {name}", found) for name, found in ratios.items()), sep="\n")


if __name__ == "__main__":
    main()
