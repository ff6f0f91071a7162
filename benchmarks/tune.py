"""The program for which `sm90` and `sm90-bare` are tuned.

    flagreg tune sm90 --propose configs/sm90.toml --repeats 0 -- python benchmarks/tune.py

It takes one step of some full-size models. So that the ops and layouts which those models lack are
tuned as well, it makes the calls of `portable.py` and `convolutions.py`, and some assorted ones.
Each part has a process of its own.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, zip_longest

import torch
import torch.nn.functional as F
from convolutions import passes, resnet50
from full_size_steps import SEVEN, STEPS
from portable import KINDS

MODELS = *SEVEN, "convnext-train", "unet-train"
KERNELS = "convolutions", "assorted", *KINDS
REPEATS = 16
"""So often, a single call weighs about as much as a layer of a model does."""


def assorted() -> Iterator[Callable[[], object]]:
    """The common ops of other models, on contiguous operands and on permuted ones."""
    aten = torch.ops.aten
    unary = "abs cos erf exp log neg reciprocal rsqrt sigmoid sin sqrt square tanh tril triu"
    binary = "add div eq floor_divide ge gt le lt maximum minimum mul ne pow sub"
    binary += " gelu_backward sigmoid_backward silu_backward tanh_backward"
    dense, y = torch.rand(2, 64, 64, 64, 64, dtype=torch.bfloat16, device="cuda") + 1
    for x in (dense, dense.transpose(1, 2)):
        mask = x > 1.5
        yield from (partial(getattr(torch, name), x) for name in unary.split())
        yield from (partial(getattr(aten, name), x, y) for name in binary.split())
        yield from (partial(each, mask, mask) for each in (torch.logical_and, torch.logical_or))
        yield from (partial(each, mask, mask) for each in (torch.bitwise_and, torch.bitwise_or))
        yield from (mask.logical_not, mask.bitwise_not, mask.all, mask.any)
        yield from (partial(each, x, y, y) for each in (torch.addcdiv, torch.addcmul, torch.lerp))
        yield from (partial(each, -1) for each in (x.cumsum, x.mean, x.softmax, x.sum, x.amax))
        yield from (partial(each, x) for each in (F.gelu, F.relu, F.silu, torch.ones_like))
        yield partial(torch.where, mask, x, y)
        yield partial(x.masked_fill, mask, 0)
        yield partial(x.clamp, 1.2, 1.8)
        yield partial(x.repeat, 1, 2, 1, 1)
        yield partial(F.pad, x, (1, 2))
        yield partial(torch.stack, [x, y], -1)
        yield partial(torch.full_like, x, 2)
    for x in (dense.view(256, 256, 256), dense.view(256, 256, 256).mT):
        yield partial(torch.bmm, x, x)
        yield partial(torch.baddbmm, x, x, x)
    rows = dense.view(4096, 4096)
    yield from (partial(torch.mv, rows, rows[0]), partial(torch.addmv, rows[0], rows, rows[0]))
    yield partial(torch.dot, dense.flatten(), y.flatten())
    for convolve, *sides in ((F.conv1d, 4096), (F.conv2d, 64, 64), (F.conv3d, 16, 16, 16)):
        weight = dense.new_ones(256, 256, *[3] * len(sides))
        yield partial(convolve, dense.view(16, 256, *sides), weight, padding=1)


def run(part: str) -> None:
    if part in MODELS:
        STEPS[part](torch.bfloat16)()
        return
    if part == "convolutions":
        calls = (call for layer in resnet50() for call in passes(layer, torch.channels_last))
    elif part == "assorted":
        calls = assorted()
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
