"""Host time of the calls of generation and optimisers, at sizes and numbers that never repeat.

    python benchmarks/new_sizes.py [MANIFEST] [--calls N] [--only NAME...]

Each call's operands are made beforehand, and the device is not waited for. A figure is a median.
"mean" shows the calls that needed a new trace or kernel, and "first" is all of the 40 before.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import machine, spread

import flagreg

FIRST, WARMING, HEADS, SIZE, PARAMETERS = 300, 40, 4, 64, 200
ROW = "{:26} {:>9} {:>9} {:>7} {:>9} {:>9}"

Case = Callable[[int], Callable[[], Any]]
"""Takes a length, and returns a call of that length."""


def cases(device: str, most: int) -> dict[str, Case]:
    memory = torch.randn(HEADS * most * SIZE, device=device).bfloat16()
    ones = torch.ones(most, dtype=torch.int64, device=device)
    positions, keep = ones.cumsum(0), torch.rand(most, device=device) > 0.1
    query, weight = (
        memory[: HEADS * SIZE].view(1, HEADS, 1, SIZE).clone(),
        memory[: SIZE * SIZE].float(),
    )
    weights, moments = ([weight.clone() for _ in range(PARAMETERS)] for _ in range(2))

    def cache(n: int) -> torch.Tensor:
        return memory[: HEADS * n * SIZE].view(1, HEADS, n, SIZE)

    def scores(n: int) -> torch.Tensor:
        return memory[: HEADS * n].view(1, HEADS, 1, n)

    def step_sizes(n: int) -> list[float]:
        return [1e-9 / n] * PARAMETERS

    return {
        "cat onto a cache": lambda n: partial(torch.cat, [cache(n), query], 2),
        "cat onto a mask": lambda n: partial(torch.cat, [ones[None, :n], ones[None, :1]], 1),
        "repeat heads": lambda n: cache(n)[:, :, None].expand(-1, -1, 2, -1, -1).contiguous,
        "transposed copy": lambda n: cache(n).transpose(1, 2).contiguous,
        "cast": lambda n: scores(n).float,
        "arange": lambda n: partial(torch.arange, n, device=device),
        "ones": lambda n: partial(torch.ones, 1, n, device=device),
        "cumsum": lambda n: partial(ones[None, :n].cumsum, -1),
        "compare with a number": lambda n: partial(positions[:n].le, n // 2),
        "compare tensors": lambda n: partial(positions[:n].le, positions[7:8, None]),
        "and": lambda n: partial(keep[:n].bitwise_and, keep[None, :n]),
        "all": lambda n: keep[None, :n].all,
        "masked_fill": lambda n: partial(scores(n).masked_fill, keep[:n], -1e4),
        "add a mask": lambda n: partial(scores(n).add, memory[:n]),
        "softmax": lambda n: partial(scores(n).softmax, -1),
        "scores": lambda n: partial(torch.bmm, query[0], cache(n)[0].mT),
        "values": lambda n: partial(torch.bmm, scores(n)[0], cache(n)[0]),
        "attention": lambda n: partial(F.scaled_dot_product_attention, query, cache(n), cache(n)),
        "a new float": lambda n: partial(weight.mul, 1 / n),
        "_foreach_add_": lambda n: partial(torch._foreach_add_, weights, moments, alpha=0.0),
        "_foreach_addcmul_, floats": lambda n: partial(
            torch._foreach_addcmul_, weights, moments, moments, step_sizes(n)
        ),
    }


def timed(case: Case, lengths: range) -> tuple[list[float], Any]:
    """Each call's microseconds, and the last one's result."""
    times, result = [], None
    for call in list(map(case, lengths)):
        began = time.perf_counter()
        result = call()
        times.append((time.perf_counter() - began) * 1e6)
    torch.accelerator.synchronize()
    return times, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="sm90-bare")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for 70 ms at each new length
    lengths = range(FIRST, FIRST + WARMING + options.calls)
    chosen = cases("cuda", lengths.stop).items()
    chosen = [(name, case) for name, case in chosen if any(part in name for part in options.only)]
    found = []
    for manifest in (None, options.manifest):
        with flagreg.activate(manifest, strict=True) if manifest else nullcontext():
            gc.collect()
            found.append([timed(case, lengths) for _, case in chosen])

    print(
        machine(), ROW.format("", "native us", "ours us", "ratio", "mean us", "first ms"), sep="\n"
    )
    ratios, wrong = [], []
    for (name, _), (native, expected), (ours, result) in zip(chosen, *found, strict=True):
        usual, own = (statistics.median(times[WARMING:]) for times in (native, ours))
        ratios.append(own / usual)
        mean, first = statistics.mean(ours[WARMING:]), sum(ours[:WARMING]) / 1e3
        figures = (f"{figure:.1f}" for figure in (usual, own, mean, first))
        print(ROW.format(name, next(figures), next(figures), f"{ratios[-1]:.2f}", *figures))
        if isinstance(result, torch.Tensor) and not torch.allclose(
            result.float(), expected.float(), 0.03, 0.03
        ):
            wrong.append(name)
    print(spread("over native", ratios))
    sys.exit(f"not native's result: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
