"""How right six model steps are under a manifest, and whose kernels they run on.

    python benchmarks/accuracy.py sm90 [--configs 3]
    python benchmarks/accuracy.py sm90-bare --show 5
    python benchmarks/accuracy.py gcu300 --simulate [--only bert-train]

Each error is relative to native kernels in a wider dtype. It fails if a step's error is more than
twice that of native kernels in its own dtype. On the simulator the steps are tiny, and the native
kernels are the CPU's. "Triton" is the share of a GPU's launches, by the profiler's count.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import models
import torch
from common import launches, triton_kernels
from workloads import try_few_configurations

import flagreg
from flagreg.text import one_line

WIDER = {"bfloat16": torch.float32, "float32": torch.float64}
CASES = [*((name, "bfloat16") for name in models.NAMES), ("resnet-train", "float32")]
ROUNDING = 1e-5
"""An error that always passes. In float32, the order of a sum alone can double native's."""
LEFT_OUT = re.compile("flash|fmha|sdpa|HtoD|DtoH", re.IGNORECASE)
"""Attention and transfers."""
ROW = "{:15} {:9} {:>8} {:>8} {:>6}  {:>6} {:>9} {:>9} {:>7}  {}"
HEADINGS = ("step", "dtype", "error", "native", "ratio")
HEADINGS += ("calls", "FlagGems", "vendored", "Triton", "")


def measure(name: str, precision: str, options: argparse.Namespace) -> tuple[str, bool]:
    """One row of the table, and whether it passes."""
    size, dtype = models.TINY if options.simulate else models.FULL, getattr(torch, precision)
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(max(torch.get_num_threads() // options.jobs, 1))
    if options.configs:
        try_few_configurations(options.configs)
    activated = partial(flagreg.activate, options.manifest, simulate=options.simulate, strict=True)

    with activated() as activation:
        step = models.build(name, activation.device, dtype, size)
        with triton_kernels() as in_triton:
            # With fast-launch, the second step is traced and the third is replayed.
            count = 1 if options.simulate else 3
            steps = [{k: v.cpu() for k, v in step().items()} for _ in range(count)]
        launched = Counter[str]() if options.simulate else launches(step)
        launched = Counter({name: n for name, n in launched.items() if not LEFT_OUT.search(name)})
    with activated(record=True) as activation:
        step()
    via = Counter[str]()
    for call in activation.usage()["calls"]:
        via[call["via"]] += call["count"]
    fell_back = [op for op, counts in activation.stats().items() if counts.get("fallback")]

    device = "cpu" if options.simulate else activation.device
    reference = models.build(name, device, WIDER[precision], size)()
    native, _ = models.errors(models.build(name, device, dtype, size)(), reference)
    error, _ = max(models.errors(results, reference) for results in steps)
    passes = error <= max(2 * native, ROUNDING)
    others = Counter({kernel: n for kernel, n in launched.items() if kernel not in in_triton})
    figures = f"{error:.1e}", f"{native:.1e}", f"{error / native:.2f}", via.total()
    figures += tuple(f"{via[each] / via.total():.0%}" for each in ("provider", "vendored"))
    figures += (f"{1 - others.total() / launched.total():.1%}" if launched else "",)
    lines = [ROW.format(name, precision, *figures, "ok" if passes else "WRONG")]
    lines += (f"    {op} fell back" for op in fell_back)
    lines += (f"    {n:4} {one_line(name, 160)}" for name, n in others.most_common(options.show))
    return "\n".join(lines), passes


def use_cache(folder: str) -> None:
    """Processes that share a tuning database crash on its lock."""
    os.environ["FLAGGEMS_CACHE_DIR"] = folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    parser.add_argument("--jobs", type=int, default=1, help="how many steps run side by side")
    parser.add_argument("--show", type=int, default=0, help="list this many kernels of PyTorch's")
    options = parser.parse_args()

    def isolated(case: tuple[str, str]) -> tuple[str, bool]:
        # A fault of the device ends its process, and must not end the other steps.
        spawn = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, spawn, use_cache, (cache,)) as process,
        ):
            try:
                return process.submit(measure, *case, options).result()
            except Exception as error:
                return f"{case[0]:15} {case[1]:9} FAILED: {one_line(repr(error), 200)}", False

    print(ROW.format(*HEADINGS), flush=True)
    failed = False
    with ThreadPoolExecutor(options.jobs) as jobs:
        for row, passes in jobs.map(isolated, [case for case in CASES if case[0] in options.only]):
            print(row, flush=True)
            failed |= not passes
    sys.exit(failed)


if __name__ == "__main__":
    main()
