"""Split-K beside cuBLAS over real models' projections and routers, in graphs: bfloat16, on an H100.

    python benchmarks/projections.py

A graph has one product for each of several weights, which together exceed L2. A shape is timed only
if it passes 40 dB against float32. "Bandwidth" is the weight's bytes a second, over a large copy's.
"Routed" is whether `sm90` gives a captured `F.linear` to split-K.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from common import (
    Captured,
    bytes_per_microsecond,
    decibels,
    in_turns,
    machine,
    side_by_side,
    spread,
    triton_kernels,
)
from torch.nn.functional import linear

import flagreg

ROWS, GATE = (1, 2, 4, 8, 16, 32), 40
ROUTERS = [(8, 4096), (32, 2880), (64, 2048), (128, 2048), (128, 4096), (160, 5120), (256, 7168)]
PROJECTIONS = [
    *((512, 2048), (512, 3584), (576, 7168), (896, 4864), (1024, 4096), (1536, 7168)),
    *((2048, 2048), (3584, 3584), (4096, 4096), (6144, 4096), (4096, 14336), (14336, 4096)),
]
"""N and K. The kernel's blocks were fitted to these and to some forty more."""
UNSEEN = [
    *((16, 6144), (60, 2048), (256, 2048), (512, 2880), (768, 2048), (1024, 3072), (1024, 8192)),
    *((1408, 2048), (1536, 1536), (2048, 1408), (2048, 7168), (2304, 2048), (2560, 4096)),
    *((3072, 8192), (4096, 2880)),
]


def operands(m: int, n: int, k: int, copies: int) -> tuple[torch.Tensor, torch.Tensor]:
    blank = partial(torch.empty, dtype=torch.bfloat16, device="cuda")
    return blank(m, k).normal_(), blank(copies, n, k).normal_()


def measure(m: int, n: int, k: int) -> dict[str, float]:
    x, weights = operands(m, n, k, max(3, min(64, 2**27 // (2 * n * k))))
    products = {"split-k": partial(flagreg.linear, backend="split-k"), "cublas": linear}
    graphs = {name: Captured([partial(f, x, w) for w in weights]) for name, f in products.items()}
    for name, graph in graphs.items():
        if not (found := decibels(graph.results[-1], x.float() @ weights[-1].float().T)) > GATE:
            sys.exit(f"{name} is wrong at M={m}, N={n}, K={k}: {found:.1f} dB")
    return in_turns(graphs)


def is_routed(m: int, n: int, k: int) -> bool:
    x, (weight,) = operands(m, n, k, 1)
    with triton_kernels() as names:
        Captured([partial(linear, x, weight)])
    return not names.isdisjoint({"split_k", "dot_products"})


def outside_graphs() -> None:
    works = {}
    for m, n, k in ((1, 64, 2048), (8, 1024, 4096), (32, 2048, 8192)):
        x, (weight,) = operands(m, n, k, 1)
        works[f"M={m}, N={n}, K={k}"] = partial(linear, x, weight), 1000
    eager = Path(__file__).with_name("eager-split-k.toml")
    for shape, times in side_by_side(works, {"cuBLAS": None, "split-K": eager}).items():
        cells = (f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
        print(f"Outside a graph, {shape}: {', '.join(cells)}")


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    bandwidth, shapes = bytes_per_microsecond(), [*ROUTERS, *PROJECTIONS, *UNSEEN]
    print(f"{machine()}; a copy moves {bandwidth / 1e6:.2f} TB/s")
    print(f"| N | K | Over cuBLAS, for M of {', '.join(map(str, ROWS))} | Bandwidth | Routed |")
    with flagreg.activate("sm90", strict=True):
        routed = {(m, *shape) for shape in shapes for m in ROWS if is_routed(m, *shape)}
    ratios = {}
    with flagreg.activate(Path(__file__).with_name("kernels-only.toml"), strict=True):
        for n, k in shapes:
            times = {m: measure(m, n, k) for m in ROWS}
            ratios |= {(m, n, k): each["cublas"] / each["split-k"] for m, each in times.items()}
            shares = [2 * n * k / each["split-k"] / bandwidth for each in times.values()]
            cells = [n, k, ", ".join(f"{ratios[m, n, k]:.2f}" for m in ROWS)]
            cells += [f"{min(shares):.0%} to {max(shares):.0%}"]
            cells += [", ".join(str(m) for m in ROWS if (m, n, k) in routed)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(spread("Every shape", list(ratios.values())))
    unseen = {shape for shape in routed if shape[1:] in UNSEEN}
    for label, chosen in (("The routed shapes", routed), ("Those of them not fitted to", unseen)):
        if chosen:
            print(spread(label, [ratios[shape] for shape in chosen]))
    outside_graphs()


if __name__ == "__main__":
    main()
