"""Counts a program's calls, and times each kind of call on both kernels, inside its process."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.installation import Installation
from flagreg.runtime.router import Router
from flagreg.verify.program import reference, sighting, signatures
from flagreg.verify.program.interposer import Interposer
from flagreg.verify.program.logbook import Entry, Logbook, Timing
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.stand_ins import StandIns
from flagreg.verify.tune.timer import Timer

_MOST_SIMILAR = 4
"""After this many signatures of one class, the last that was timed stands for the rest."""


class _Timing(threading.local):
    kernel = False
    """Whether this thread is timing a FlagGems kernel, whose inner calls are then part of it."""
    anything = False


class Stopwatch(Interposer):
    """The program itself runs on the previous kernels.

    So the routed ops that those call are seen too, as they will be once their caller is excluded.
    """

    sees_errors, watches_launches = True, False

    def __init__(self, installation: Installation, orders: Orders, logbook: Logbook) -> None:
        super().__init__(installation, orders, logbook)
        self._timers: dict[torch.device, Timer] = {}
        self._ids: dict[int, str] = {}
        self._similar: Counter[int] = Counter()
        self._timing = _Timing()

    def wrap(self, router: Router) -> Router:
        """A call that is being timed skips all of our own bookkeeping."""
        wrapped, key, timing = super().wrap(router), router.op.key, self._timing
        around, excluded = wrapped.around, router.excluded
        assert around is not None

        def unless_timing(kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
            if timing.anything:
                return (kernel if timing.kernel else previous)(*args, **kwargs)
            return around(kernel, previous, args, kwargs)

        def counted(args: Args, kwargs: Kwargs) -> str | None:
            if cause := excluded(args, kwargs) if excluded else None:
                self._count_diverted(router.op, args, kwargs)
            return cause

        def offered(args: Args, kwargs: Kwargs) -> Any:
            for attempt in router.vendored:
                if (result := attempt(args, kwargs)) is not None:
                    self.logbook.pulse.vendored[key] += 1
                    return result
            if router.kernel is None:
                self._count_diverted(router.op, args, kwargs)
            return None

        return replace(
            wrapped,
            around=unless_timing,
            excluded=counted if excluded else None,
            vendored=(offered,) if router.vendored else (),
        )

    def _count_diverted(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if not (self._timing.anything or reference.gates.shut or self.capturing()):
            if not self._timers:  # the toll must be measured, even if nothing else is
                self._timer(self.device_of(sighting.bound(op, args, kwargs)))
            self.logbook.pulse.diverted[op.key] += 1

    def take(self, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
        if self.capturing():
            self.unchecked(op.key, "a graph was being captured, and its replays are not seen")
            return reference.run(op, previous, args, kwargs)
        exact = signatures.exact(op.key, args, kwargs)
        if (name := self._ids.get(exact)) is None:
            rough = signatures.rough(op.key, args, kwargs)
            if self._similar[rough] < _MOST_SIMILAR:
                self._similar[rough] += 1
                self._ids[exact] = self._ids[rough] = f"{os.getpid()}-{exact}"
                self._time(self._ids[exact], op, kernel, previous, args, kwargs)
            name = self._ids[rough]
        self.logbook.pulse.repeats[name] += 1
        return reference.run(op, previous, args, kwargs)

    def _timer(self, place: torch.device) -> Timer:
        if place not in self._timers:
            self._timers[place] = timer = Timer(self.host, place)
            with self._on_the_side():
                toll = timer.toll(self.installation.stack.device.dispatch_key)
            self.logbook.write(Entry(toll=toll))
        return self._timers[place]

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        before, self._timing.anything = self._timing.anything, True
        try:
            yield
        finally:
            self._timing.anything = before

    def _time(
        self, name: str, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs
    ) -> None:
        call, timing = sighting.bound(op, args, kwargs), self._timing
        place = self.device_of(call)

        def work(function: Kernel, given: tuple[Args, Kwargs]) -> None:
            timing.kernel = function is kernel
            function(*given[0], **given[1])

        with (
            self._on_the_side(),
            self.giving_up_quietly(op.key, place),
            self.keeping_random_state(call, place),
            self.host.device(place) if hasattr(self.host, "device") else nullcontext(),
        ):
            given = StandIns(call).call.split() if op.mutates else (args, kwargs)
            try:
                before, ours = self._timer(place).compare(
                    [partial(work, function, given) for function in (previous, kernel)]
                )
            finally:
                timing.kernel = False
            timed = Timing(
                id=name,
                call=call.brief,
                numel=max((tensor.numel() for tensor in call.inputs.values()), default=None),
                kernel=ours,
                previous=before,
            )
            self.logbook.write(Entry(key=op.key, timing=timed))
