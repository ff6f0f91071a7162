"""The program for which `sm90` and `sm90-bare` are tuned.

    flagreg tune sm90 --propose configs/sm90.toml --repeats 0 -- python benchmarks/tune.py

It takes one step of some full-size models, and makes the calls of `portable.py` and
`convolutions.py`, so that the ops which those models lack are tuned as well. Each part has a
process of its own.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, zip_longest

import torch
from convolutions import passes, resnet50
from full_size_steps import SEVEN, STEPS
from portable import KINDS

MODELS = *SEVEN, "convnext-train", "unet-train"
KERNELS = "convolutions", *KINDS
REPEATS = 16
"""So often, a single call weighs about as much as a layer of a model does."""


def run(part: str) -> None:
    if part in MODELS:
        STEPS[part](torch.bfloat16)()
        return
    if part == "convolutions":
        calls = (call for layer in resnet50() for call in passes(layer, torch.channels_last))
    else:
        calls = (case.ready() for case in KINDS[part]())
    for call in calls:
        for _ in range(REPEATS):
            call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=[*MODELS, *KERNELS])
    parser.add_argument("--jobs", type=int, default=1, help="how many parts run at once")
    options = parser.parse_args()
    if options.part:
        return run(options.part)
    parts = chain(*zip_longest(MODELS, KERNELS))  # so that few models share the memory
    with ThreadPoolExecutor(options.jobs) as threads:
        commands = ([sys.executable, __file__, part] for part in parts if part)
        sys.exit(any(list(threads.map(subprocess.call, commands))))


if __name__ == "__main__":
    main()
