"""How right six model steps are under a manifest, and how many of their calls FlagGems makes.

    python benchmarks/accuracy.py sm90 [--configs 3]
    python benchmarks/accuracy.py gcu300 --simulate [--only bert-train]

Each error is relative to native kernels in a wider dtype. It fails if a step's error is more than
twice that of native kernels in its own dtype. On the simulator the steps are tiny, and the native
kernels are the CPU's.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import models
import torch
from workloads import try_few_configurations

import flagreg
from flagreg.compat.ops import Step
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.dispatch.router import DECOMPOSES
from flagreg.rules.rule import PROVIDER_KERNEL, Rule
from flagreg.text import one_line

WIDER = {"bfloat16": torch.float32, "float32": torch.float64}
CASES = [*((name, "bfloat16") for name in models.NAMES), ("resnet-train", "float32")]
ROUNDING = 1e-5
"""An error that always passes. In float32, the order of a sum alone can double native's."""
ROW = "{:15} {:9} {:>8} {:>8} {:>6}  {:>8} {:>8}  {:>6} {:>9} {:>9}  {}"
HEADINGS = ("step", "dtype", "error", "native", "ratio", "worst", "native")
HEADINGS += ("calls", "FlagGems", "fell back", "")


class Share(Observer):
    """Counts the calls to ops that FlagGems has, excluded or not, by whether it gets them."""

    sees_excluded_ops = True

    def __init__(self) -> None:
        self.calls: Counter[bool] = Counter()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        def counted(*call: Any) -> Any:
            self.calls[rule.action == PROVIDER_KERNEL] += 1
            return step(*call)

        return step if rule is DECOMPOSES else counted


def measure(name: str, precision: str, options: argparse.Namespace) -> tuple[str, bool]:
    """One row of the table, and whether it passes."""
    size, dtype = models.TINY if options.simulate else models.FULL, getattr(torch, precision)
    torch.backends.cudnn.allow_tf32 = False
    if options.configs:
        try_few_configurations(options.configs)

    def activated() -> flagreg.Activation:
        return flagreg.activate(options.manifest, simulate=options.simulate, strict=True)

    with activated() as activation:
        step = models.build(name, activation.device, dtype, size)
        # With fast-launch, the second step is traced and the third is replayed.
        steps = [{k: v.cpu() for k, v in step().items()} for _ in range(3 - 2 * options.simulate)]
    share = Share()
    Installation.find_observer = lambda installation: share
    with activated() as activation:
        step()
        fell_back = sum(each.get("fallback", 0) for each in activation.stats().values())

    device = "cpu" if options.simulate else activation.device
    reference = models.build(name, device, WIDER[precision], size)()
    native, native_worst = models.errors(models.build(name, device, dtype, size)(), reference)
    error, worst = max(models.errors(results, reference) for results in steps)
    passes, calls = error <= max(2 * native, ROUNDING), share.calls.total()
    figures = f"{error:.1e}", f"{native:.1e}", f"{error / native:.2f}"
    figures += f"{worst:.1e}", f"{native_worst:.1e}"
    figures += calls, f"{(share.calls[True] - fell_back) / calls:.0%}", fell_back
    return ROW.format(name, precision, *figures, "ok" if passes else "WRONG"), passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    parser.add_argument("--jobs", type=int, default=1, help="how many steps run side by side")
    options = parser.parse_args()

    def isolated(case: tuple[str, str]) -> tuple[str, bool]:
        # A fault of the device ends its process, and must not end the other steps.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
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
