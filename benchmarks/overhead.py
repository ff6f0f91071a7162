"""What routing costs per call, on a Hopper GPU.

    python benchmarks/overhead.py

Each round times flagreg and its baseline back to back, in alternating order. A figure is the median
over rounds, and the cost is the median of the rounds' differences, with its quartiles.
"""

import statistics
import tempfile
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

import flagreg

ROUNDS = 21
EXCLUDE_NEG = """
schema = 1
extends = "sm90"
[[exclude]]
ops = ["neg"]
reason = "To time an op that is excluded."
[[drop]]
id = "fast-launch"
reason = "To time the route, and not the launch."
"""


def stock() -> AbstractContextManager[object]:
    import flag_gems

    return flag_gems.use_gems()


@contextmanager
def forwarder() -> Iterator[None]:
    """The least that any Python kernel can do: pass the call on."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        call = torch.library.get_kernel("aten::mul.Tensor", "CUDA").call_boxed
        library.impl("mul.Tensor", lambda *a, **k: call(*a, **k), "CUDA", with_keyset=True)
        yield


def microseconds(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    return min(timeit.repeat(call, number=50, repeat=20)) / 50 * 1e6


def main(manifest: Path) -> None:
    a, b = torch.randn(2, 32, 32, device="cuda")
    row, turned, half = b[:1], b.T, b.half()
    cases = {
        "abs, which has no conditions, against stock FlagGems": (stock, lambda: a.abs()),
        "add, past its conditions, against stock FlagGems": (stock, lambda: a + b),
        "mul diverted for a stride, against a forwarder": (forwarder, lambda: a * turned),
        "mul diverted for broadcasting, against a forwarder": (forwarder, lambda: a * row),
        "mul diverted for mixed dtypes, against a forwarder": (forwarder, lambda: a * half),
        "mul by a Python number, diverted, against native": (nullcontext, lambda: turned * 2),
        "neg excluded, against native": (nullcontext, lambda: -a),
    }
    baselines, ours = ({name: [] for name in cases} for _ in range(2))

    def time_ours() -> None:
        with flagreg.activate(manifest, strict=True):
            for name, (_, call) in cases.items():
                ours[name].append(microseconds(call))

    def time_baselines() -> None:
        for name, (baseline, call) in cases.items():
            with baseline():
                baselines[name].append(microseconds(call))

    for number in range(ROUNDS):
        for step in (time_ours, time_baselines)[:: -1 if number % 2 else 1]:
            step()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds per call")
    for name in cases:
        differences = [x - y for x, y in zip(ours[name], baselines[name], strict=True)]
        low, cost, high = statistics.quantiles(differences)
        times = f"{statistics.median(baselines[name]):.1f} -> {statistics.median(ours[name]):.1f}"
        print(f"{name}: {times}, cost {cost:+.2f} ({low:+.2f} to {high:+.2f})")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "overhead.toml")).write_text(EXCLUDE_NEG)
        main(path)
