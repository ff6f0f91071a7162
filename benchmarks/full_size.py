"""Full-size model steps under a manifest and on native PyTorch, in one run on one GPU.

    python benchmarks/full_size.py [sm90-bare] [--only llama-train] [--jobs 6] [--kernels 4]

Each step has a process of its own, with empty kernel caches. With `--jobs`, that many compile side
by side, which needs memory for all. They are then measured one at a time, while the others wait.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from common import device_times, machine, spread, triton_kernels
from full_size_steps import STEPS, TRANSFORMERS, Step
from torch import Tensor

import flagreg

WARM_UPS, TIMED = 4, 7
ROW = "{:15} {:>9} {:>8} {:>6} {:>7} {:>9} {:>9} {:>8} {:>7}"
HEADINGS = "step", "native ms", "ms", "time", "memory", "error", "native's", "Triton", "first s"


class Run(NamedTuple):
    seconds: float
    peak: int
    kernels: dict[str, float]
    """Microseconds on the device, by name."""
    results: list[Tensor]


def timed(step: Step) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def run(step: Step) -> Run:
    for _ in range(WARM_UPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed(step) for _ in range(TIMED))
    peak = torch.cuda.max_memory_allocated()
    return Run(seconds, peak, device_times(step), [each.cpu() for each in step()])


def error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The distance of all the results together, over the norm of the exact ones."""
    away = [(x.cuda().float() - y).norm() for x, y in zip(results, exact, strict=True)]
    return float(torch.stack(away).norm() / torch.stack([y.norm() for y in exact]).norm())


def costliest(kernels: dict[str, float], count: int) -> str:
    top = Counter(kernels).most_common(count)
    return ", ".join(f"{name[:48]} {microseconds / 1e3:.2f}" for name, microseconds in top)


def measure(name: str, options: argparse.Namespace, compiled: Any, turn: Any) -> float:
    """Prints a step's row, and returns its time over native's."""
    try:
        step = STEPS[name](torch.bfloat16)
        activation = flagreg.activate(options.manifest, strict=True)
        first = timed(step)
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        ours = run(step)
        with triton_kernels() as on_triton:
            step()
        activation.close()
        native = run(step)
        del step
        exact = STEPS[name](torch.float32)()
        errors = [f"{error(each.results, exact):.2e}" for each in (ours, native)]
        del exact
        torch.cuda.empty_cache()

        # Copies between the host and the device are no kernels, on any chip.
        kernels = {k: t for k, t in ours.kernels.items() if "HtoD" not in k and "DtoH" not in k}
        others = {k: t for k, t in kernels.items() if k not in on_triton}
        share, ratio = (
            1 - sum(others.values()) / sum(kernels.values()),
            ours.seconds / native.seconds,
        )
        times = f"{native.seconds * 1e3:.1f}", f"{ours.seconds * 1e3:.1f}", f"{ratio:.2f}x"
        memory = f"{ours.peak / native.peak:.2f}x"
        print(ROW.format(name, *times, memory, *errors, f"{share:.2%}", f"{first:.1f}"))
        for label, found in {
            "ours": kernels,
            "native": native.kernels,
            "not Triton": others,
        }.items():
            if found:
                total = f"{sum(found.values()) / 1e3:.2f} ms"
                print(f"    {label}, {total}: {costliest(found, options.kernels)}", flush=True)
    return ratio


def in_process(name: str, options: argparse.Namespace, ratios: Any, *shared: Any) -> None:
    with tempfile.TemporaryDirectory() as caches:
        os.environ["TRITON_CACHE_DIR"] = os.environ["FLAGGEMS_CACHE_DIR"] = caches
        try:
            ratios[name] = measure(name, options, *shared)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="sm90-bare")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--jobs", type=int, default=1, help="how many steps compile at once")
    parser.add_argument("--kernels", type=int, default=4, help="how many of the costliest to name")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(f"{machine()}, {options.manifest}", ROW.format(*HEADINGS), sep="\n", flush=True)
    with context.Manager() as manager:
        ratios = manager.dict()
        for start in range(0, len(options.only), options.jobs):
            names = options.only[start : start + options.jobs]
            shared = options, ratios, context.Barrier(len(names)), context.Lock()
            processes = [context.Process(target=in_process, args=(n, *shared)) for n in names]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        if all(name in ratios for name in TRANSFORMERS):
            print(spread("the six transformers", [ratios[name] for name in TRANSFORMERS]))
        raise SystemExit(len(ratios) < len(options.only))


if __name__ == "__main__":
    main()
