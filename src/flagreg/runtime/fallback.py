"""Runs the ops that a device has no kernel for on the CPU, as if they had run on the device."""

import random
import runpy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import ops
from flagreg.compat.ops import Args, Kernel, Kwargs, Op
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.manifest.loading import shipped
from flagreg.runtime.module import DeviceModule

# These arguments are on the CPU even for CUDA's kernels.
_ON_THE_HOST = ("input_lengths", "target_lengths", "scalars")
_STEP = 0x9E3779B1
"""It is odd, so 2^32 successive calls get as many seeds."""
_drawing = threading.RLock()


def run(host: DeviceModule, op: Op, args: Args, kwargs: Kwargs) -> Any:
    values = op.bind(args, kwargs)
    device = _one_device(op, values)
    if not op.is_random and "generator" not in values:
        return run_on_cpu(op, args, kwargs)
    seed = _next_seed(host, values.get("generator"), device)
    if any(argument.name == "generator" for argument in op.arguments):
        values["generator"] = torch.Generator().manual_seed(seed)
        return run_on_cpu(op, *op.unbind(values))
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return run_on_cpu(op, args, kwargs)


def convolutions(run: Callable[[Op, Args, Kwargs], Any]) -> dict[str, Kernel]:
    """The two ops through which PyTorch hands convolutions to a device that is not its own."""

    def forward(*args: Any) -> Any:
        return run(ops.op("convolution.default"), args, {})

    def backward(grad: Tensor, data: Tensor, weight: Tensor, *options: Any) -> Any:
        args = grad, data, weight, [grad.size(1)], *options
        return run(ops.op("convolution_backward.default"), args, {})

    return {
        "convolution_overrideable.default": forward,
        "convolution_backward_overrideable.default": backward,
    }


def recurrent_cells() -> dict[str, Kernel]:
    """LSTM's and GRU's cells, which only accelerators have, written in other ops."""

    def kernel(op: Op, cell: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        return cell(*op.with_defaults(op.bind(args, kwargs)).values())

    # Importing its package would need Triton.
    cells = runpy.run_path(str(shipped("vendor") / "portable" / "recurrent.py"))["KERNELS"]
    return {key: partial(kernel, ops.op(key), cell) for key, cell in cells.items()}


def _one_device(op: Op, values: Kwargs) -> torch.device | None:
    """Refuses a mix of devices. The CPU would hide a mistake that a real kernel reports."""
    found = []
    for argument in (a for a in op.arguments if a.is_tensor and a.name not in _ON_THE_HOST):
        value = values.get(argument.name)
        for each in value if isinstance(value, list | tuple) else (value,):
            may_stay = argument.is_index and argument.is_list
            if isinstance(each, Tensor) and not (each.is_cpu and (may_stay or not each.ndim)):
                found.append(each.device)
    if len(devices := list(dict.fromkeys(found))) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op.key} got {devices[0]} and "
            f"{devices[1]}"
        )
    return values.get("device") or next(iter(devices), None)


def _next_seed(host: DeviceModule, generator: Any, device: torch.device | None) -> int:
    """A seed for the CPU that follows from a generator on the device, which it advances."""
    generator = generator or host.default_generators[host.index(device)]
    if generator.device.type != host.name:
        raise RuntimeError(
            f"Expected a '{host.name}' device type for generator "
            f"but found '{generator.device.type}'"
        )
    with _drawing:
        generator.set_offset((offset := int(generator.get_offset())) + 4)
    # The CPU's generator reads only 32 bits of a seed.
    return (random.Random(generator.initial_seed()).getrandbits(32) + offset // 4 * _STEP) % 2**32
