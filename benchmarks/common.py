"""What the benchmarks share."""

import gc
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

import flagreg
from flagreg.compat import triton_hooks

FLAGREG = [sys.executable, "-m", "flagreg"]
WORKLOAD = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
STOCK = """schema = 1
device = { name = "cuda", dispatch-key = "CUDA", arch = "sm90" }
provider = { vendor = "nvidia", arch = "hopper", existing-kernels = "override" }
"""
"""FlagGems on Hopper, with no exclusion and no patch."""


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def error(value: Tensor, reference: Tensor) -> float:
    value, reference = value.cpu().double(), reference.cpu().double()
    return float((value - reference).norm() / reference.norm())


@contextmanager
def triton_kernels() -> Iterator[set[str]]:
    """The names of the Triton kernels that a block launches."""
    names: set[str] = set()
    with triton_hooks.before_each_launch(lambda launch: names.add(launch.get()["name"])):
        yield names


def _on_device(step: Callable[[], object]) -> list[Any]:
    """All that a step runs on the GPU, with its copies and fills of memory."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = (e for e in profile.events() if e.device_type != torch.autograd.DeviceType.CPU)
    return [event for event in events if not event.is_user_annotation]


def launches(step: Callable[[], object]) -> Counter[str]:
    return Counter(event.name for event in _on_device(step))


def device_times(step: Callable[[], object]) -> dict[str, float]:
    """The microseconds that a step spends in each kernel."""
    times = defaultdict[str, float](float)
    for event in _on_device(step):
        times[event.name] += event.time_range.elapsed_us()
    return times


def decibels(value: Tensor, reference: Tensor) -> float:
    return float(20 * (reference.norm() / (value - reference).norm()).log10())


def microseconds(work: Callable[[], object], calls: int = 5) -> float:
    """The device's time for one call, after one that is not timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def queued_microseconds(work: Callable[[], object], calls: int = 8) -> float:
    """The median of three rounds, queued while the device is busy so that the host is no limit."""
    times = []
    for _ in range(4):
        work()
    for _ in range(3):
        torch.cuda._sleep(10**7)
        times.append(microseconds(work, calls))
    return statistics.median(times)


def _in_process(function: Callable[..., Any], results: Any, name: str, *arguments: Any) -> None:
    try:
        results[name] = function(name, *arguments)
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", flush=True)


def compiled_together(
    function: Callable[..., Any], names: Sequence[str], *shared: Any
) -> list[Any]:
    """Calls `function(name, *shared, compiled, turn)` in a process for each name.

    It is to wait at the barrier `compiled`, and then to measure while it holds the lock `turn`. One
    that fails has a result of None.
    """
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        results, rest = manager.dict(), (*shared, context.Barrier(len(names)), context.Lock())
        targets = (partial(_in_process, function, results, name, *rest) for name in names)
        processes = [context.Process(target=target) for target in targets]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [results.get(name) for name in names]


def bytes_per_microsecond() -> float:
    """What a large copy reads and writes."""
    source = torch.randn(2**28, device="cuda")
    return 2 * source.nbytes / microseconds(partial(torch.empty_like(source).copy_, source))


class Captured:
    """Some calls in one graph. The current stream must not be the default one."""

    def __init__(self, calls: Sequence[Callable[[], Tensor]]) -> None:
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        calls[0]()
        self.graph.capture_begin()  # `torch.cuda.graph` would collect garbage each time
        self.results = [call() for call in calls]
        self.graph.capture_end()
        self.graph.replay()
        stream.synchronize()


def in_turns(graphs: Mapping[str, Captured], rounds: int = 5) -> dict[str, float]:
    """The median microseconds of one call in each graph."""
    times = [
        [microseconds(each.graph.replay, 3) for each in graphs.values()] for _ in range(rounds)
    ]
    medians = map(statistics.median, zip(*times, strict=True))
    return {k: t / len(each.results) for (k, each), t in zip(graphs.items(), medians, strict=True)}


def spread(label: str, ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"{label}: {mean:.3f}x in geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x"


def side_by_side(
    works: Mapping[str, tuple[Callable[[], object], int]],
    manifests: Mapping[str, Path | str | None],
    rounds: int = 3,
) -> dict[str, dict[str, float]]:
    """For each work, which runs so many times, its median seconds under each manifest in turn."""
    times = {name: {label: [] for label in manifests} for name in works}
    for _ in range(rounds):
        for label, manifest in manifests.items():
            with flagreg.activate(manifest, strict=True) if manifest else nullcontext():
                gc.collect()  # or the garbage of activating would be charged to the work
                for name, (work, calls) in works.items():
                    for _ in range(3):
                        work()
                    torch.cuda.synchronize()
                    began = time.perf_counter()
                    for _ in range(calls):
                        work()
                    torch.cuda.synchronize()
                    times[name][label].append((time.perf_counter() - began) / calls)
    return {
        name: {label: statistics.median(each) for label, each in found.items()}
        for name, found in times.items()
    }
