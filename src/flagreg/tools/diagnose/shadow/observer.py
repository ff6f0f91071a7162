"""Gives the program the reference's result, and checks the kernel's against it."""

import os
import threading
from contextlib import ExitStack
from typing import Any

import torch

from flagreg.compat.ops import Kernel
from flagreg.compat.triton_hooks import describe_error
from flagreg.dispatch import signature
from flagreg.dispatch.installation import Installation
from flagreg.testing import device
from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import Outcome
from flagreg.testing.program import checking, reference
from flagreg.testing.program.copies import OperandCopies
from flagreg.testing.program.observer import ProgramObserver
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Recorder
from flagreg.testing.program.reference import LiveCall
from flagreg.testing.trial import failing
from flagreg.tools.diagnose.shadow import sampling
from flagreg.tools.diagnose.shadow.recording import TrialRecorder, nbytes

_STEPS_PER_SECOND = 2000
"""Fewer than the simulator's interpreter takes, so that it gives up before the parent does."""
_MOST_FAILED = 2**15


class ShadowObserver(ProgramObserver):
    """Checks a sample of the program's calls, and those that a kernel makes to other routed ops.

    Each gets the reference's result, so a fault is found in the innermost op that has it alone.
    """

    sees_errors = True

    def __init__(self, installation: Installation, options: RunOptions, recorder: Recorder) -> None:
        super().__init__(installation, options, recorder)
        self._sampler, self._failed = sampling.Sampler(), set[int]()
        self._trials = TrialRecorder(self)
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # with one kernel running, a death has one suspect

    def run(self, call: LiveCall) -> Any:
        key = (call.op.key, *signature.of(call.args, call.kwargs))
        if hash(key) in self._failed:  # as it will run once it is excluded
            return call.run_reference()
        with reference.only():
            if self.accelerator.is_capturing():
                reason = "a graph was being captured, so the reference was recorded"
                self.unchecked(call.op.key, reason)
            elif self.options.every_call or self._sampler.is_due(key):
                with self._lock:
                    return self._check(call, hash(key))
            return call.run_reference()

    def _check(self, call: LiveCall, identity: int) -> Any:
        real, prepared = call.bind(), None
        place = self.device_of(real)
        with self.errors_noted(real.key, place):
            # The reference is about to overwrite what it writes.
            keep = real.op.mutates and (
                checking.size(real) <= checking.SMALL or nbytes(real) <= self.options.most_saved
            )
            before = OperandCopies(real).call if keep else real
            prepared = OperandCopies(real), before, real.outline()

        # It goes first, so that a call which is itself at fault fails as it would unobserved.
        result = call.run_reference()
        if prepared:
            self.host.synchronize(place)
            with self.errors_noted(real.key, place):
                copies, before, outline = prepared
                found = self._try(call.kernel, before, copies, Outcome.of(real, result), place)
                self.recorder.counts.checked[real.key] += 1
                if found is None:
                    self._trials.passed(identity, outline)
                else:
                    self._trials.failed(before, found)
                    if len(self._failed) < _MOST_FAILED:
                        self._failed.add(identity)
        return result

    def _try(
        self,
        kernel: Kernel,
        call: Call,
        copies: OperandCopies,
        native: Outcome,
        place: torch.device,
    ) -> dict[str, Any] | None:
        """Runs the kernel on the copies. Returns how it fails, as the fields of a trial."""
        args, kwargs = copies.call.split()
        pending, outer = self._trials.pending(call), self.recorder.status.pending
        with ExitStack() as undo:
            undo.enter_context(self.random_state_kept(call, place))
            if outer is None:
                steps = int(self.options.timeout * _STEPS_PER_SECOND)
                undo.enter_context(self.accelerator.step_limit(steps))
            undo.callback(self.recorder.set_pending, outer)
            self.recorder.set_pending(pending)
            try:
                with reference.only(False):
                    returned = kernel(*args, **kwargs)
                self.host.synchronize(place)
            except Exception as error:
                if not device.is_healthy(place):
                    pending.trial.detail = describe_error(error)
                    self.recorder.set_pending(pending)
                    device.exit_after_fault(error)
                if found := device.raised(self.accelerator, error):
                    return found
                raise
        ours = Outcome.of(copies.call, returned)
        mismatch = checking.check(call, ours, native) or copies.corruption()
        return failing(mismatch) if mismatch else None
