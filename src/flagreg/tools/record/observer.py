"""Summarises each kind of call that a program makes, inside its process."""

import os
import threading
from typing import Any

from flagreg.aten.names import family
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.dispatch import native
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Target
from flagreg.dispatch.router import DECOMPOSES
from flagreg.rules.rule import PREVIOUS_KERNEL, VENDORED_KERNEL, Rule
from flagreg.testing.calls import Call
from flagreg.testing.program import reference
from flagreg.testing.program.observer import ProgramObserver
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Record, Recorder
from flagreg.testing.program.sampling import Representatives
from flagreg.testing.samples import call_summary


class _Thread(threading.local):
    family = ""
    """Of the call that is running."""


_thread = _Thread()


class CallRecorder(ProgramObserver):
    """Records calls whichever rule takes them. Its options give none of them to the provider."""

    sees_excluded_ops, watches_launches = True, False

    def __init__(self, installation: Installation, options: RunOptions, recorder: Recorder) -> None:
        super().__init__(installation, options, recorder)
        self._seen = Representatives()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        if rule is DECOMPOSES:  # no manifest could route this call, and its parts are recorded
            return step
        if target.route.kernel_path:
            own = rule.action in (PREVIOUS_KERNEL, VENDORED_KERNEL)
            how = (target.route.kernel_path[-1], target.previous) if own else (rule, step)
            run = super().wrap(target, *how)
        elif not target.route.is_repaired:  # only a vendored kernel has the op
            return target.previous
        else:
            backend = self.accelerator.device.dispatch_key
            run = target.previous if native.has_kernel(target.op.key, backend) else step

        is_out_form = any(argument.is_out for argument in target.op.arguments)

        def recorded(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            outer, name = _thread.family, family(target.op.key)
            # A previous kernel may call its own `out=` form, which is no call of the program's.
            if reference.thread.reference_only or (
                is_out_form and name == outer and not target.route.kernel_path
            ):
                pass
            elif self.accelerator.is_capturing():
                self.unchecked(target.op.key, "values cannot be read while a graph is captured")
            else:
                self._count(target.op, args, kwargs)
            _thread.family = name
            try:
                return run(keyset, args, kwargs)
            finally:
                _thread.family = outer

        return recorded

    def _count(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        found = self._seen.find(op, args, kwargs)
        self.recorder.counts.repeats[name := f"{os.getpid()}-{found.id}"] += 1
        if not found.is_new:
            return
        call = Call.bind(op, args, kwargs)
        with reference.only(), self.errors_noted(op.key, self.device_of(call)):
            try:
                self.recorder.write(Record(key=op.key, call=(name, call_summary.line_of(call))))
            except call_summary.Unrecordable as reason:
                self.unchecked(op.key, str(reason))
