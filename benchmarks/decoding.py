"""Decoding beside cuDNN and PyTorch's FlashAttention-2, in graphs: bfloat16. It needs an H100.

    python benchmarks/decoding.py

A graph has one call for each of several caches, which together exceed L2. A row is timed only if it
passes 40 dB against float32. "Bandwidth" is the bytes of K and V a second, over a large copy's.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from attention import sdpa
from backward import PEERS
from common import Captured, bytes_per_microsecond, decibels, in_turns, machine, spread
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import flagreg

SHAPES = [
    *((batch, 1, keys, 32, 8, 128) for batch in (1, 8, 64) for keys in (1024, 4096, 16384)),
    *((1, 1, 8192, 32, 8, 128), (64, 1, 2048, 32, 8, 128), (1, 1, 65536, 64, 8, 128)),
    *((4, 1, 65536, 32, 8, 128), (2, 1, 4096, 32, 32, 128), (24, 1, 3000, 28, 4, 128)),
    *((4, 1, 16384, 16, 1, 128), (8, 1, 8192, 32, 8, 64), (4, 1, 8192, 16, 8, 256)),
    *((8, 4, 4096, 32, 8, 128), (4, 16, 8192, 32, 8, 128)),
]
GATE = 40


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The first sequence's result."""
    grouped = q[0].float().unflatten(1, (k.shape[2], -1)) / q.shape[3] ** 0.5
    weights = torch.einsum("qhgd,khd->qhgk", grouped, k[0].float()).softmax(3)
    return torch.einsum("qhgk,khd->qhgd", weights, v[0].float()).flatten(1, 2)


def measure(shape: tuple[int, ...]) -> tuple[dict[str, float], int]:
    batch, queries, keys, heads, key_heads, features = shape
    nbytes, blank = (
        4 * batch * keys * key_heads * features,
        partial(torch.empty, dtype=torch.bfloat16, device="cuda"),
    )
    q = blank(batch, queries, heads, features).normal_()
    caches = blank(max(2, min(32, 2**28 // nbytes)), 2, batch, keys, key_heads, features).normal_()
    attend = partial(flagreg.attention, backend="gluon")
    graphs = {"gluon": Captured([partial(attend, q, *cache) for cache in caches])}
    for name, backend in PEERS.items():
        with sdpa_kernel(backend):
            graphs[name] = Captured([partial(sdpa, q, *cache, causal=False) for cache in caches])
    for name, graph in graphs.items():
        if not (found := decibels(graph.results[-1][0], exact(q, *caches[-1]))) > GATE:
            sys.exit(f"{name} is wrong for {shape}: {found:.1f} dB")
    return in_turns(graphs), nbytes


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    bandwidth, ratios = bytes_per_microsecond(), []
    print(f"{machine()}; a copy moves {bandwidth / 1e6:.2f} TB/s; times are in microseconds")
    print("| B | Sq | Skv | Hq/Hkv | D | Ours | cuDNN | Flash | Over the faster | Bandwidth |")
    with flagreg.activate(Path(__file__).with_name("kernels-only.toml"), strict=True):
        for shape in SHAPES:
            times, nbytes = measure(shape)
            ratios.append(min(times[name] for name in PEERS) / times["gluon"])
            cells = [
                *shape[:3],
                f"{shape[3]}/{shape[4]}",
                shape[5],
                *(f"{t:.1f}" for t in times.values()),
            ]
            cells += [f"{ratios[-1]:.2f}", f"{nbytes / times['gluon'] / bandwidth:.0%}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(spread("Over the faster peer", ratios))


if __name__ == "__main__":
    main()
