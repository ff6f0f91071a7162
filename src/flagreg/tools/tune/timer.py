"""Times calls on a device: what each costs the host, and what it costs the device."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property

import torch

from flagreg.compat import ops, torch_runtime
from flagreg.compat.registration import Registrations
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.router import first_that_holds
from flagreg.review.results.tune import Cost
from flagreg.rules.conditions import ALWAYS, Condition
from flagreg.testing.proposals.vocabulary import in_range

Work = Callable[[], object]

_WARM_UPS = 4
"""Enough for a kernel to be compiled and tuned, and for `fast-launch` to have its trace."""
_ROUNDS = 5
_MOST_CALLS = 24  # far short of filling a launch queue, which would make the host wait
_BATCH_MICROSECONDS = 2000
_CYCLES = 10**6


class Timer:
    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self._accelerator, self._host, self._device = accelerator, accelerator.host, device
        self._busy = torch_runtime.device_sleep(self._host)

    def compare(self, works: Sequence[Work]) -> list[Cost]:
        """Times each piece of work, as the median of rounds in which they take turns."""
        sizes = []
        for work in works:
            for _ in range(_WARM_UPS):
                _, whole = self._batch(work, 1)
            sizes.append(int(min(max(_BATCH_MICROSECONDS // whole, 1), _MOST_CALLS)))
        rounds = [list(map(self._round, works, sizes)) for _ in range(_ROUNDS)]
        return [
            Cost(
                host=statistics.median(cost.host for cost in costs),
                device=statistics.median(cost.device for cost in costs),
            )
            for costs in zip(*rounds, strict=True)
        ]

    def _batch(self, work: Work, calls: int) -> tuple[float, float]:
        """Times a call in microseconds: until it returns, and until the device has finished it."""
        self._host.synchronize(self._device)
        began = time.perf_counter()
        for _ in range(calls):
            work()
        queued = time.perf_counter()
        self._host.synchronize(self._device)
        return (queued - began) * 1e6 / calls, (time.perf_counter() - began) * 1e6 / calls

    def _round(self, work: Work, calls: int) -> Cost:
        host, whole = self._batch(work, calls)
        if self._busy is None:  # the device's time shows only where it is the longer
            return Cost(host=host, device=whole if whole > 1.5 * host else 0)
        # While the device is kept busy the calls queue up, and then it runs them with no gaps.
        self._busy(int(1.5 * host * calls * self._cycles_per_microsecond))
        return Cost(host=host, device=self._between_events(work, calls))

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

    def routing_overhead(self) -> float:
        """What the router adds to a call that it diverts, from a small op with it and without."""
        op, x = ops.op("signbit.default"), torch.zeros(8).to(self._device)
        previous = op.previous(at := self._accelerator.device.dispatch_key)
        cases = [(Condition(in_range("rank", 1, 1)), previous), (ALWAYS, previous)]
        route = first_that_holds(cases, op, self._accelerator)
        differences = []
        for _ in range(3 * _ROUNDS):
            native, _ = self._batch(x.signbit, _MOST_CALLS)
            with closing(Registrations()) as registrations:
                registrations.add(op, at, route, with_keyset=True)
                differences.append(self._batch(x.signbit, _MOST_CALLS)[0] - native)
        return max(statistics.median(differences), 0)
