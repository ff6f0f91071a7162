"""Split-K beside the vendor's BLAS, in graphs: bfloat16, K = 7168, M = 1 to 64. It needs a GPU.

    python benchmarks/linear.py [MANIFEST] [--columns N ...]

One graph has a launch for each of 64 weights, which together are several times the size of L2, and
whatever zero-fills the policy records. A row is timed only if all 64 results pass 40 dB against
float32. The floor is the operands' bytes over the bandwidth of a large copy. `model` is an
unmodified `F.linear` under the manifest, and `keep-alive` has a zero-fill for every launch.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import triton
from common import bytes_per_microsecond, microseconds
from torch import Tensor
from torch.nn.functional import linear

import flagreg

K, WEIGHTS, GATE, ROUNDS = 7168, 64, 40, 7
SHOWN = (1, 2, 4, 8, 16, 32, 64)
KEEP_ALIVE = """
[workspace.split-k]
capture = { policy = "keep-alive", max-bytes = 8_000_000_000 }
"""
split_k = partial(flagreg.linear, backend="split-k")


class Captured:
    def __init__(self, product: Callable[..., Tensor], x: Tensor, weights: Tensor) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.results = [product(x, weight) for weight in weights]

    def decibels(self, expected: Tensor) -> float:
        self.graph.replay()
        errors = (torch.stack(self.results) - expected).norm(dim=(1, 2))
        return float(20 * (expected.norm(dim=(1, 2)) / errors).log10().min())


def measure(n: int, manifest: str, keep_alive: Path) -> dict[int, dict[str, float]]:
    weights = torch.randn(WEIGHTS, n, K, device="cuda").bfloat16()
    inputs = {m: torch.randn(m, K, device="cuda").bfloat16() for m in range(1, 65)}
    graphs: dict[int, dict[str, Captured]] = {m: {} for m in inputs}
    linear(inputs[1], weights[0])  # the BLAS cannot start under capture
    for name, product, active, rows in (
        ("blas", linear, None, inputs),
        ("split-k", split_k, manifest, inputs),
        ("model", linear, manifest, SHOWN),
        ("keep-alive", split_k, keep_alive, SHOWN),
    ):
        with flagreg.activate(active, strict=True) if active else nullcontext():
            for m in rows:
                graphs[m][name] = Captured(product, inputs[m], weights)
    exact, results = weights.float().mT, {}
    for m, contenders in graphs.items():
        expected = inputs[m].float() @ exact
        for name, captured in contenders.items():
            if not (decibels := captured.decibels(expected)) > GATE:
                sys.exit(f"{name} is wrong at M={m}, N={n}: {decibels:.1f} dB")
        rounds = [
            [microseconds(c.graph.replay) for c in contenders.values()] for _ in range(ROUNDS)
        ]
        medians = (statistics.median(times) / WEIGHTS for times in zip(*rounds, strict=True))
        results[m] = dict(zip(contenders, medians, strict=True))
    return results


def eager(product: Callable[..., Tensor]) -> float:
    """The time of a call outside a graph, which is the host's."""
    x, weight = (torch.randn(rows, K).bfloat16().cuda() for rows in (8, 384))
    product(x, weight)
    began = time.perf_counter()
    for _ in range(2000):
        product(x, weight)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="gfx950" if torch.version.hip else "sm90")
    parser.add_argument("--columns", type=int, nargs="+", default=[384, 1024], metavar="N")
    options = parser.parse_args()
    manifest = options.manifest
    try:
        flagreg.activate(manifest, strict=True).close()
    except (flagreg.ActivationError, flagreg.ManifestError) as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    bandwidth, ratios = bytes_per_microsecond(), {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"a copy moves {bandwidth / 1e6:.2f} TB/s; times are in microseconds")
    print("| N | M | blas | split-k | ratio | floor | over the floor | model | keep-alive |")
    with tempfile.TemporaryDirectory() as folder:
        parent = Path(manifest).resolve() if Path(manifest).is_file() else manifest
        keep_alive = Path(folder, "keep-alive.toml")
        keep_alive.write_text(f"schema = 1\nextends = '{parent}'\n{KEEP_ALIVE}")
        for n in options.columns:
            for m, times in measure(n, manifest, keep_alive).items():
                ours, floor = times["split-k"], 2 * (n * K + m * K + m * n) / bandwidth
                ratios[n, m] = times["blas"] / ours
                if m in SHOWN:
                    cells = [times["blas"], ours, ratios[n, m], floor, ours - floor]
                    cells += [times["model"], times["keep-alive"]]
                    print(f"| {n} | {m} | {' | '.join(f'{c:.2f}' for c in cells)} |", flush=True)
    for label, rows in (("shown", SHOWN), ("1 to 32", range(1, 33)), ("1 to 64", range(1, 65))):
        chosen = {key: ratio for key, ratio in ratios.items() if key[1] in rows}
        n, m = min(chosen, key=chosen.__getitem__)
        mean = statistics.geometric_mean(chosen.values())
        print(f"M {label}: geometric mean {mean:.3f}x; least {chosen[n, m]:.2f}x, at N={n}, M={m}")
    native = eager(linear)
    with flagreg.activate(manifest, strict=True):
        print(
            f"outside a graph, M=8, N=384: blas {native:.0f}, split-k {eager(split_k):.0f}, "
            f"model {eager(linear):.0f}"
        )


if __name__ == "__main__":
    main()
