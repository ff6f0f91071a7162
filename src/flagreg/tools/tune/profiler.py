"""Counts a program's calls, and times each kind of call on both kernels, inside its process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from flagreg.compat.ops import Args, Kernel, Kwargs, Step
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Target
from flagreg.dispatch.router import DECOMPOSES
from flagreg.rules.rule import PREVIOUS_KERNEL, PROVIDER_KERNEL, VENDORED_KERNEL, Rule
from flagreg.testing.calls import Call
from flagreg.testing.program import reference
from flagreg.testing.program.copies import OperandCopies
from flagreg.testing.program.observer import ProgramObserver
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Record, Recorder, Timing
from flagreg.testing.program.reference import LiveCall
from flagreg.testing.program.sampling import Representatives
from flagreg.tools.tune.timer import Timer


class _Timing(threading.local):
    kernel = False
    """Whether this thread is timing a provider's kernel, whose inner calls are then part of it."""
    anything = False


class Profiler(ProgramObserver):
    """Times calls on the side, while the program itself runs on the previous kernels.

    So the routed ops that those call are seen too, as they will be once their caller is excluded.
    """

    sees_errors, watches_launches = True, False

    def __init__(self, installation: Installation, options: RunOptions, recorder: Recorder) -> None:
        super().__init__(installation, options, recorder)
        self._timers: dict[torch.device, Timer] = {}
        self._timed = Representatives()
        self._timing = _Timing()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        observed, timing, op = super().wrap(target, rule, step), self._timing, target.op

        def unless_timing(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if timing.anything:  # it skips all of our own bookkeeping
                return (step if timing.kernel else target.previous)(keyset, args, kwargs)
            return observed(keyset, args, kwargs)

        def counted(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if rule.action == VENDORED_KERNEL:
                self.recorder.counts.vendored[op.key] += 1
            elif not (timing.anything or reference.thread.reference_only or is_capturing()):
                if not self._timers:  # the overhead must be measured, even if nothing else is
                    self._timer(self.device_of(Call.bind(op, args, kwargs)))
                self.recorder.counts.diverted[op.key] += 1
            return step(keyset, args, kwargs)

        is_capturing = self.accelerator.is_capturing
        if rule.action in (PREVIOUS_KERNEL, VENDORED_KERNEL) and rule is not DECOMPOSES:
            return counted
        return unless_timing if rule.action == PROVIDER_KERNEL else step

    def run(self, call: LiveCall) -> Any:
        if self.accelerator.is_capturing():
            self.unchecked(call.op.key, "a graph was being captured, and its replays are not seen")
            return call.run_reference()
        timed = self._timed.find(call.op, call.args, call.kwargs)
        name = f"{os.getpid()}-{timed.id}"
        if timed.is_new:
            self._time(name, call)
        self.recorder.counts.repeats[name] += 1
        return call.run_reference()

    def _timer(self, place: torch.device) -> Timer:
        if place not in self._timers:
            self._timers[place] = timer = Timer(self.accelerator, place)
            with self._while_timing():
                self.recorder.write(Record(overhead=timer.routing_overhead()))
        return self._timers[place]

    @contextmanager
    def _while_timing(self) -> Iterator[None]:
        before, self._timing.anything = self._timing.anything, True
        try:
            yield
        finally:
            self._timing.anything = before

    def _time(self, name: str, live: LiveCall) -> None:
        call, timing = live.bind(), self._timing
        place = self.device_of(call)

        def work(function: Kernel, args: Args, kwargs: Kwargs) -> None:
            timing.kernel = function is live.kernel
            function(*args, **kwargs)

        with (
            self._while_timing(),
            self.errors_noted(call.key, place),
            self.random_state_kept(call, place),
            self.host.device(place) if hasattr(self.host, "device") else nullcontext(),
        ):
            given = (
                OperandCopies(call).call.split() if call.op.mutates else (live.args, live.kwargs)
            )
            works = [partial(work, function, *given) for function in (live.previous, live.kernel)]
            try:
                previous, kernel = self._timer(place).compare(works)
            finally:
                timing.kernel = False
            numel = max((tensor.numel() for tensor in call.inputs.values()), default=None)
            timed = Timing(id=name, call=call.brief, numel=numel, kernel=kernel, previous=previous)
            self.recorder.write(Record(key=call.key, timing=timed))
