"""Times calls on a device: what each costs the host, and what it costs the device."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property

from flagreg.compat import torch_runtime
from flagreg.device.accelerator import Accelerator
from flagreg.review.results.tune import Cost

Work = Callable[[], object]

_ROUNDS = 3
_MOST_CALLS = 16  # far short of filling a launch queue, which would make the host wait
_BATCH_MICROSECONDS = 1000
_CYCLES = 10**6


class Timer:
    def __init__(self, accelerator: Accelerator) -> None:
        self._host = accelerator.host
        self._busy = torch_runtime.device_sleep(self._host)

    def time(self, work: Work, warm_ups: int) -> Cost:
        """The median of some rounds."""
        for _ in range(warm_ups):
            _, whole = self._batch(work, 1)
        calls = int(min(max(_BATCH_MICROSECONDS // whole, 2), _MOST_CALLS))
        hosts, devices = zip(*(self._round(work, calls) for _ in range(_ROUNDS)), strict=True)
        return Cost(host=statistics.median(hosts), device=statistics.median(devices))

    def _batch(self, work: Work, calls: int) -> tuple[float, float]:
        """Times a call in microseconds: until it returns, and until the device has finished it."""
        self._host.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        queued = time.perf_counter()
        self._host.synchronize()
        return (queued - began) * 1e6 / calls, (time.perf_counter() - began) * 1e6 / calls

    def _round(self, work: Work, calls: int) -> tuple[float, float]:
        host, whole = self._batch(work, calls)
        if self._busy is None:  # the device's time shows only where it is the longer
            return host, whole if whole > 1.5 * host else 0
        # While the device is kept busy the calls queue up, and then it runs them with no gaps.
        self._busy(int((1.5 * host * calls + 100) * self._cycles_per_microsecond))
        return host, self._between_events(work, calls)

    def _between_events(self, work: Work, calls: int) -> float:
        start, end = (self._host.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    @cached_property
    def _cycles_per_microsecond(self) -> float:
        busy = self._busy
        assert busy is not None
        return _CYCLES / min(self._between_events(lambda: busy(_CYCLES), 1) for _ in range(2))
