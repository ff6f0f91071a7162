"""Derives which ops each composite op calls, by running it on OpInfo's samples and on guesses."""

import gc
import multiprocessing
import os
import random
import resource
import warnings
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pebble
import torch

from flagreg.compat import composites, ops, torch_runtime
from flagreg.providers.composites import samples
from flagreg.providers.composites.recorder import Calls, Recorder

_SAMPLES_TO_SCREEN = 8
_SECONDS = 60
# Only a CUDA build with a GPU makes these calls, so they are read from torch's source.
_ON_CUDA = {
    "_convolution.default": {"_conv_depthwise2d.default", "cudnn_convolution.default"},
    "scaled_dot_product_attention.default": {"_flash_attention_forward.default"},
}


def derive() -> dict[str, tuple[str, ...] | None]:
    """The keys that each composite op calls, or None for one that no call could be made to.

    It registers a device, so it needs a process of its own.
    """
    composites.accelerator()
    keys = [op.key for op in ops.everything() if composites.composite_key(op)]
    entries = range(len(samples.sources()))
    calls: Calls = {}
    fork = multiprocessing.get_context("fork")
    gc.freeze()  # or a worker's collector would copy every page of the database
    with pebble.ProcessPool(1, initializer=_quiet, context=fork) as pool:
        _run(pool, _play, entries, calls)
        _run(pool, _guess, [key for key in keys if not calls.get(key)], calls)
    for key in _ON_CUDA.keys() & calls.keys():
        calls[key] |= _ON_CUDA[key]
    return {key: tuple(sorted(calls[key])) if key in calls else None for key in sorted(keys)}


def _run(
    pool: pebble.ProcessPool, task: Callable[[Any], Calls], items: Iterable[Any], calls: Calls
) -> None:
    """Adds each item's calls. A kernel may crash on a guess, and then only that item is lost."""
    for future in [pool.schedule(task, [item], timeout=_SECONDS) for item in items]:
        with suppress(pebble.ProcessExpired, futures.TimeoutError):
            for key, called in future.result().items():
                calls.setdefault(key, set()).update(called)


@cache
def _recorder() -> Recorder:
    return Recorder()


def _quiet() -> None:
    """Silences the worker, since kernels warn, print from C++, and dump core."""
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _seed() -> None:
    for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        seed(0)


def _play(index: int) -> Calls:
    _seed()
    recorder = _recorder()
    mode = composites.Intercepted(recorder.call)
    for number, run in enumerate(samples.sources()[index]()):
        with suppress(Exception), torch_runtime.below_autograd(), mode:
            run()
        if number == _SAMPLES_TO_SCREEN and not recorder.has_met_composite:
            break
    return recorder.take()


def _guess(key: str) -> Calls:
    _seed()
    with torch_runtime.below_autograd():
        _recorder().guess(ops.op(key), {})
    return _recorder().take()
