"""Gives the program the reference's result, and checks the kernel's on the side."""

import os
import threading
from contextlib import ExitStack
from typing import Any

import torch

from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.installation import Installation
from flagreg.verify import device
from flagreg.verify.calls import Call
from flagreg.verify.diagnose.shadow import judging, sampling
from flagreg.verify.diagnose.shadow.evidence import Evidence, nbytes
from flagreg.verify.journal import failing
from flagreg.verify.judge.outcome import Outcome
from flagreg.verify.program import reference, sighting, signatures
from flagreg.verify.program.interposer import Interposer
from flagreg.verify.program.logbook import Flight, Logbook
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.stand_ins import StandIns

_STEPS_PER_SECOND = 2000
"""Fewer than the simulator's interpreter takes, so that it gives up before the parent does."""
_MOST_FAILED = 2**15


class Shadow(Interposer):
    """The calls that a kernel makes to other routed ops are checked too, and then put right.

    So a fault is found in the innermost op that has it, and in no other.
    """

    sees_errors = True

    def __init__(self, installation: Installation, orders: Orders, logbook: Logbook) -> None:
        super().__init__(installation, orders, logbook)
        self._sampler, self._failed = sampling.Sampler(), set[int]()
        self._evidence = Evidence(installation, orders, logbook)
        self._new_turn()
        os.register_at_fork(after_in_child=self._new_turn)

    def _new_turn(self) -> None:
        self._turn = threading.RLock()  # with one kernel in flight, a death has one suspect

    def take(self, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
        signature = signatures.exact(op.key, args, kwargs)
        if signature in self._failed:  # as it will run once it is excluded
            return reference.run(op, previous, args, kwargs)
        if self.capturing():
            self.unchecked(op.key, "a graph was being captured, so the reference was recorded")
        elif self.orders.every_call or self._sampler.is_due(signature, op.key, args, kwargs):
            with self._turn, reference.gates_are(shut=True):
                return self._check(signature, op, kernel, previous, args, kwargs)
        return reference.run(op, previous, args, kwargs, shut=True)

    def _check(
        self, signature: int, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs
    ) -> Any:
        real, prepared = sighting.bound(op, args, kwargs), None
        place = self.device_of(real)
        with self.giving_up_quietly(op.key, place):
            # The reference is about to overwrite what it writes.
            keep = op.mutates and (
                judging.size(real) <= judging.SMALL or nbytes(real) <= self.orders.most_saved
            )
            prepared = StandIns(real), StandIns(real).call if keep else real, real.outline()

        # It goes first, so that a call which is itself at fault fails as it would without us.
        result = reference.run(op, previous, args, kwargs)
        if prepared:
            self.host.synchronize(place)
            with self.giving_up_quietly(op.key, place):
                stand_ins, before, outline = prepared
                found = self._try(kernel, before, stand_ins, Outcome.of(real, result), place)
                self.logbook.pulse.checked[op.key] += 1
                if found is None:
                    self._evidence.passed(signature, outline)
                else:
                    self._evidence.failed(before, found)
                    if len(self._failed) < _MOST_FAILED:
                        self._failed.add(signature)
        return result

    def _try(
        self, kernel: Kernel, call: Call, stand_ins: StandIns, native: Outcome, place: torch.device
    ) -> dict[str, Any] | None:
        """How the kernel fails, as the fields of a trial."""
        stack, (args, kwargs) = self.installation.stack, stand_ins.call.split()
        flight = Flight(key=call.key, call=call.brief)
        if call.key in self.orders.suspects:
            flight.failure = self._evidence.in_advance(call)
        outer = self.logbook.pulse.flight
        with ExitStack() as undo:
            undo.enter_context(self.keeping_random_state(call, place))
            if outer is None:
                steps = int(self.orders.timeout * _STEPS_PER_SECOND)
                undo.enter_context(device.bounded(stack, steps))
            undo.callback(self.logbook.fly, outer)
            self.logbook.fly(flight)
            try:
                with reference.gates_are(shut=False):
                    returned = kernel(*args, **kwargs)
                self.host.synchronize(place)
            except Exception as error:
                if not device.is_healthy(place):
                    self.logbook.fly(flight.model_copy(update={"fault": device.describe(error)}))
                    device.abandon(error)
                if device.is_excused(stack, error):
                    raise
                detail = device.describe(error)
                return {"verdict": "failed", "symptom": device.symptom(error), "detail": detail}
        ours = Outcome.of(stand_ins.call, returned)
        mismatch = judging.judge(call, ours, native) or stand_ins.spoilt()
        return failing(mismatch) if mismatch else None
