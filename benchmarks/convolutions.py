"""Convolution under `sm90-bare` beside cuDNN, over the layers of ResNet-50 in bfloat16.

    python benchmarks/convolutions.py [--contiguous]

Speed is cuDNN's time over ours. A total counts each layer as often as the model has it.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from common import compiled_together, machine, queued_microseconds
from torch import Tensor

import flagreg

BATCH, JOBS = 128, 8
PASSES = "forward", "input's gradient", "weight's gradient"


class Layer(NamedTuple):
    channels: int
    filters: int
    side: int
    taps: int = 1
    stride: int = 1
    count: int = 1


def resnet50() -> Iterator[Layer]:
    yield Layer(3, 64, 224, 7, 2)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width, side, stride = 64 << stage, 56 >> stage, 2 if stage else 1
        before = 2 * width if stage else width
        yield Layer(before, width, side * stride)
        yield Layer(width, 4 * width, side, count=blocks + (not stage))
        yield Layer(4 * width, width, side, count=blocks - 1)
        yield Layer(width, width, side, 3, count=blocks - bool(stage))
        if stage:
            yield Layer(width, width, side * 2, 3, 2)
            yield Layer(before, 4 * width, side * 2, 1, 2)


def passes(layer: Layer, format: torch.memory_format) -> list[Callable[[], Tensor]]:
    channels, filters, side, taps, stride, _ = layer
    shapes = (BATCH, channels, side, side), (filters, channels, taps, taps)
    x, weight, grad = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(memory_format=format)
        for shape in (*shapes, (BATCH, filters, side // stride, side // stride))
    )
    how = None, [stride] * 2, [taps // 2] * 2, [1, 1], False, [0, 0], 1
    backward = partial(torch.ops.aten.convolution_backward, grad, x, weight, *how)
    return [
        partial(torch.convolution, x, weight, *how),
        lambda: backward([True, False, False])[0],
        lambda: backward([False, True, False])[1],
    ]


def measure(share: str, is_contiguous: bool, compiled: Any, turn: Any) -> list[Any]:
    """For some of the layers, each pass's time on cuDNN and on the portable kernels."""
    try:
        format = torch.contiguous_format if is_contiguous else torch.channels_last
        layers = list(resnet50())[int(share) :: JOBS]
        calls = [call for layer in layers for call in passes(layer, format)]
        with flagreg.activate("sm90-bare", strict=True):
            results = [call() for call in calls]
        for call, result in zip(calls, results, strict=True):
            right = call().float()
            assert (result - right).norm() < 1e-2 * right.norm(), "a result is wrong"
    finally:
        compiled.wait()
    with turn:
        native = list(map(queued_microseconds, calls))
        with flagreg.activate("sm90-bare", strict=True):
            times = list(zip(native, map(queued_microseconds, calls), strict=True))
    return [(layer, times[3 * at : 3 * at + 3]) for at, layer in enumerate(layers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--contiguous", action="store_true")
    found = compiled_together(
        measure, [str(n) for n in range(JOBS)], parser.parse_args().contiguous
    )
    rows = sorted(row for share in found for row in share or ())
    print(machine(), *PASSES, sep=", ")
    for layer, times in rows:
        cells = (f"{theirs:5.0f} us {theirs / ours:5.0%}" for theirs, ours in times)
        print("{:4} to {:4} at {:3}, {} wide, stride {}".format(*layer), *cells, sep="   ")
    for at, name in enumerate(PASSES):
        theirs, ours = (sum(layer.count * t[at][side] for layer, t in rows) for side in (0, 1))
        mean = statistics.geometric_mean(t[at][0] / t[at][1] for _, t in rows)
        print(f"{name}: {theirs / ours:.0%} in total, and {mean:.0%} in geometric mean")
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
