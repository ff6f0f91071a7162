"""Full-size model steps under a manifest and on native PyTorch, in one run on one GPU.

    python benchmarks/full_size.py [sm90-bare] [--only llama-train] [--jobs 6] [--kernels 4]
    python benchmarks/full_size.py sm90-bare --compile
    python benchmarks/full_size.py examples/acme.toml

Each step has a process of its own, with empty kernel caches unless `--cache` names one. With
`--jobs`, that many compile side by side, which needs memory for all. They are then measured one at
a time, while the others wait. The ratio is always to native eager.
"""

import argparse
import gc
import math
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import compiled_together, device_times, machine, spread
from full_size_steps import SEVEN, STEPS, Step, Target
from torch import Tensor

import flagreg
from flagreg.rules.check import check

WARM_UPS, TIMED = 5, 7
LONGEST_FILE_NAME = 150  # in Triton's cache
ROW = "{:15} {:>9} {:>8} {:>6} {:>7} {:>9} {:>9} {:>8} {:>7}"
HEADINGS = "step", "native ms", "ms", "time", "memory", "error", "native's", "Triton", "first s"


class Figures(NamedTuple):
    seconds: float
    peak: int
    error: str
    kernels: dict[str, float]


def timed(step: Step) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def time_and_memory(step: Step) -> tuple[float, int]:
    for _ in range(WARM_UPS):
        step()
    (host := torch.get_device_module(Target.device)).reset_peak_memory_stats()
    seconds = statistics.median(timed(step) for _ in range(TIMED))
    return seconds, host.max_memory_allocated()


def error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The distance of all the results together, over the norm of the exact ones."""
    away = [(x.float() - y).norm() for x, y in zip(results, exact, strict=True)]
    return float(torch.stack(away).norm() / torch.stack([y.norm() for y in exact]).norm())


def print_costliest(label: str, kernels: dict[str, float], count: int) -> None:
    top = (f"{name[:48]} {time / 1e3:.2f}" for name, time in Counter(kernels).most_common(count))
    if kernels:
        print(f"    {label}, {sum(kernels.values()) / 1e3:.2f} ms: {', '.join(top)}", flush=True)


def measure(name: str, options: argparse.Namespace, compiled: Any, turn: Any) -> float:
    """Runs one step, with and without the manifest."""
    try:
        step = STEPS[name](torch.bfloat16)
        with flagreg.activate(options.manifest, strict=True):
            first = timed(step)
        step()
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        native_seconds, native_peak = time_and_memory(step)
        native_results = [each.clone() for each in step()]
        kept = sum(each.nbytes for each in native_results)
        with flagreg.activate(options.manifest, strict=True):
            seconds, peak = time_and_memory(step)
            # Launches stay slower once the profiler has run, so all timing comes before it.
            kernels = device_times(step)
            results = [each.clone() for each in step()]
        native_kernels = device_times(step)
        del step
        exact = STEPS[name](torch.float32)()
        errors = [f"{error(each, exact):.2e}" for each in (results, native_results)]
        del exact, results, native_results
        torch.cuda.empty_cache()

        ours = Figures(seconds, peak - kept, errors[0], kernels)
        native = Figures(native_seconds, native_peak, errors[1], native_kernels)
        return report(name, ours, native, first, options)


def measure_afresh(name: str, options: argparse.Namespace, compiled: Any, turn: Any) -> float:
    """Builds the step for each side. Native goes first, since a new device displaces CUDA."""
    meetings = (compiled.wait() for _ in range(2 * (3 if options.compile else 2)))

    @contextmanager
    def alone(step: Step) -> Iterator[float]:
        """Gives a step's first time, once no process is compiling or measuring."""
        first = timed(step)
        step()
        torch.get_device_module(Target.device).empty_cache()
        next(meetings)
        with turn:
            yield first
            torch.get_device_module(Target.device).empty_cache()
        next(meetings)

    def figures(step: Step, *, profiled: bool = False) -> Figures:
        seconds, peak = time_and_memory(step)
        away = f"{error([each.cpu() for each in step()], exact):.2e}"
        return Figures(seconds, peak, away, device_times(step) if profiled else {})

    try:
        with alone(step := STEPS[name](torch.bfloat16)):
            exact = [each.cpu() for each in STEPS[name](torch.float32)()]
            native = figures(step)
        del step
        if options.compile:
            Target.is_compiled = True
            with alone(step := STEPS[name](torch.bfloat16)):
                ratio = time_and_memory(step)[0] / native.seconds
                print(f"{name}, native compiled: {ratio:.2f}x", flush=True)
            del step
        gc.collect()
        torch.cuda.empty_cache()
        with flagreg.activate(options.manifest, strict=True) as active:
            Target.device = active.device.type
        step = STEPS[name](torch.bfloat16)  # a manifest's kernels would draw other weights
        with flagreg.activate(options.manifest, strict=True), alone(step) as first:
            ratio = report(name, figures(step, profiled=True), native, first, options)
    finally:
        list(meetings)  # or the others would wait for a process that has failed
    if Target.device != "cuda":
        with turn:
            print(f"{name}, calls through the CPU: {through_cpu(step, options)}", flush=True)
    return ratio


def through_cpu(step: Step, options: argparse.Namespace) -> dict[str, int] | int:
    with flagreg.activate(options.manifest, strict=True, record=True) as active:
        step()
    calls = Counter[str]()
    for call in active.usage()["calls"]:
        calls[call["op"]] += call["count"] * (call["where"] == "host")
    torch.get_device_module(Target.device).empty_cache()
    return dict(+calls) or 0


def report(
    name: str, ours: Figures, native: Figures, first: float, options: argparse.Namespace
) -> float:
    """Prints a step's row, and returns its time over native's."""
    # Copies between the host and the device are no kernels, on any chip.
    kernels = {k: t for k, t in ours.kernels.items() if "HtoD" not in k and "DtoH" not in k}
    on_triton = {path.stem for path in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")}
    others = {k: t for k, t in kernels.items() if k[:LONGEST_FILE_NAME] not in on_triton}
    share = 1 - sum(others.values()) / (sum(kernels.values()) or math.nan)
    ratio = ours.seconds / native.seconds
    times = f"{native.seconds * 1e3:.1f}", f"{ours.seconds * 1e3:.1f}", f"{ratio:.2f}x"
    memory = f"{ours.peak / native.peak:.2f}x"
    print(
        ROW.format(name, *times, memory, ours.error, native.error, f"{share:.2%}", f"{first:.1f}")
    )
    print_costliest("ours", kernels, options.kernels)
    print_costliest("native", native.kernels, options.kernels)
    print_costliest("not Triton", others, options.kernels)
    return ratio


def with_own_caches(name: str, options: argparse.Namespace, *arguments: Any) -> float:
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TRITON_CACHE_DIR=options.cache or caches, FLAGGEMS_CACHE_DIR=caches)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = caches
        is_apart = options.compile or check(options.manifest).manifest.device.runtime
        return (measure_afresh if is_apart else measure)(name, options, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="sm90-bare")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--compile", action="store_true", help="compile transformers' models")
    parser.add_argument("--jobs", type=int, default=1, help="how many steps compile at once")
    parser.add_argument("--kernels", type=int, default=4, help="how many of the costliest to name")
    parser.add_argument("--cache", help="a folder of Triton's compiled kernels, to use and fill")
    options, ratios = parser.parse_args(), {}
    print(f"{machine()}, {options.manifest}", ROW.format(*HEADINGS), sep="\n", flush=True)
    for start in range(0, len(options.only), options.jobs):
        names = options.only[start : start + options.jobs]
        ratios |= zip(names, compiled_together(with_own_caches, names, options), strict=True)
    if all(map(ratios.get, usual := [name for name in SEVEN if name in ratios])) and usual:
        print(spread(f"{len(usual)} of the seven steps", [ratios[name] for name in usual]))
    raise SystemExit(not all(ratios.values()))


if __name__ == "__main__":
    main()
