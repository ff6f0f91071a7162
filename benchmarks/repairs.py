"""A training step's time on an H100 with repairs, and with those calls sent through the CPU.

    python benchmarks/repairs.py [--only llama-train] [--configs 3]

The second is what a chip with no kernels of its own gets without repairs. Each call that a repair
would take has its operands copied to the CPU, and its results back.
"""

import argparse
from collections import Counter

import models
import torch
from common import machine, side_by_side
from workloads import try_few_configurations

import flagreg
from flagreg.compat.ops import Step
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.rules.rule import Rule

BARE = "sm90-bare"
STEPS = [name for name in models.NAMES if name.endswith("train")]
ROW = "{:14} {:>10} {:>11} {:>15} {:>6} {:>9} {:>9}"
HEADINGS = ("step", "native ms", "repaired ms", "through CPU ms", "calls", "FlagGems", "portable")


class ThroughTheCpu(Observer):
    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        # A copy is how operands get there, and PyTorch makes a `_foreach` call one for each tensor.
        op = target.op
        if rule not in target.route.repairs or op.key.startswith(("copy_.", "_foreach")):
            return step
        return lambda keyset, args, kwargs: run_on_cpu(op, args, kwargs)


def measure(name: str) -> str:
    step = models.build(name, "cuda", torch.bfloat16, models.FULL)
    times = side_by_side({name: (step, 5)}, {"native": None, "repaired": BARE})[name]
    with flagreg.activate(BARE, record=True, strict=True) as activation:
        step()
    via = Counter[str]()
    for call in activation.usage()["calls"]:
        via[call["via"]] += call["count"]

    Installation.find_observer = lambda installation: ThroughTheCpu()
    times |= side_by_side({name: (step, 1)}, {"through the CPU": BARE}, rounds=1)[name]
    Installation.find_observer = None
    shares = (f"{via[each] / via.total():.0%}" for each in ("provider", "vendored"))
    return ROW.format(name, *(f"{s * 1e3:.1f}" for s in times.values()), via.total(), *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    options = parser.parse_args()
    if options.configs:
        try_few_configurations(options.configs)
    print(machine(), ROW.format(*HEADINGS), sep="\n")
    for name in options.only:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
