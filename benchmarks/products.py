"""Matrix products under a manifest, as a share of cuBLAS's speed, on an H100 or H200.

    python benchmarks/products.py [sm90-bare]

A layout's two letters say whether each operand is transposed. Each product is checked, and then
timed in a graph, in turns with cuBLAS so that both meet the same clock.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from common import Captured, in_turns, machine
from torch import Tensor

import flagreg

LAYOUTS = ("nn", "nt", "tn", "tt")
LARGE = [(8192, 2048, 7168), (2048, 8192, 7168), (4096, 4096, 4096), (8192, 8192, 8192)]
OTHERS = [(16384, 768, 3072), (768, 16384, 3072), (8192, 768, 50257), (16, 4096, 14336)]
ROW = "{:34}" + " {:>6}" * len(LAYOUTS)
CACHE_BYTES = 2**27


def matrix(rows: int, columns: int, layout: str, dtype: torch.dtype) -> Tensor:
    draw = partial(torch.randn, device="cuda", dtype=dtype)
    return draw(columns, rows).T if layout == "t" else draw(rows, columns)


def products(
    sizes: tuple[int, int, int], layout: str, dtype: torch.dtype
) -> Iterator[Callable[[], Tensor]]:
    """Calls whose operands together are larger than the cache."""
    m, k, n = sizes
    for _ in range(1 + CACHE_BYTES // ((m + n) * k * dtype.itemsize)):
        yield partial(torch.mm, matrix(m, k, layout[0], dtype), matrix(k, n, layout[1], dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="sm90-bare")
    manifest = parser.parse_args().manifest
    torch.cuda.set_stream(torch.cuda.Stream())
    rows = [(sizes, torch.bfloat16) for sizes in (*LARGE, *OTHERS)]
    rows += [(LARGE[0], torch.float16), (LARGE[2], torch.float32)]
    calls = {(*row, at): list(products(row[0], at, row[1])) for row in rows for at in LAYOUTS}
    native = {case: Captured(each) for case, each in calls.items()}
    with flagreg.activate(manifest, record=True, strict=True) as activation:
        ours = {case: Captured(each) for case, each in calls.items()}
    assert {call["via"] for call in activation.usage()["calls"]} <= {"vendored", "provider"}

    print(f"{machine()}, {manifest}", ROW.format("M, K, N", *LAYOUTS), sep="\n")
    shares = {}
    for row in rows:
        for case in ((*row, layout) for layout in LAYOUTS):
            found, expected = (each[case].results[0].float() for each in (ours, native))
            assert (found - expected).norm() < 5e-3 * expected.norm(), case
            times = in_turns({"native": native[case], "ours": ours[case]}, rounds=7)
            shares[case] = times["native"] / times["ours"]
        print(ROW.format(f"{row[0]} {row[1]}", *(f"{shares[(*row, at)]:.0%}" for at in LAYOUTS)))
    means = ([shares[sizes, torch.bfloat16, at] for sizes in LARGE] for at in LAYOUTS)
    print(ROW.format("the first four", *(f"{statistics.geometric_mean(x):.0%}" for x in means)))


if __name__ == "__main__":
    main()
