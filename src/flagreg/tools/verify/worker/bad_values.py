"""Judges a kernel on values that PyTorch refuses, and keeps them from the device's own kernels."""

from contextlib import suppress
from typing import Any

import torch

from flagreg.compat import triton_hooks
from flagreg.compat.ops import Args, Kwargs, op_of
from flagreg.dispatch import recovery
from flagreg.errors import BadValueError
from flagreg.testing import device
from flagreg.testing.calls import Call, snapshot
from flagreg.testing.comparison import refusal
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Placed
from flagreg.testing.samples.bad_values import cpu_checks
from flagreg.testing.trial import failing
from flagreg.tools.verify.worker.guards import AllocationGuards
from flagreg.tools.verify.worker.observer import Diverted, Observation, TrialObserver


class _Vetting(AllocationGuards):
    """Also tries a kernel's own calls on the CPU first, which raises where a GPU would assert."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op = op_of(func)
        takes_indices = any(a.is_tensor and a.is_index for a in op.arguments)
        if takes_indices or op.is_random or op.key.startswith("_assert_async"):
            call = Call.bind(op, args, kwargs or {})
            if not cpu_checks(call):
                raise Diverted
            with self._unobserved():
                plain = {k: v for k, v in call.arguments.items() if k != "generator"}
                Call(call.key, plain).mapped(snapshot).run_on_copies()
        return super().__torch_dispatch__(func, types, args, kwargs)


def cpus_error(call: Call) -> Exception | None:
    return refusal.error_of(call, torch.device("cpu")) if cpu_checks(call) else None


def judge(
    call: Call, why: Exception | None, seen: Observation, observer: TrialObserver
) -> dict[str, Any]:
    """The fields of a trial. A kernel must stay in its operands, and raise if the CPU did."""
    placed, error = Placed(call, observer.device), None
    seen.has_bad_values, seen.guards = True, (guards := _Vetting(observer.unobserved))
    try:
        with observer.observing(seen):
            placed.call.run()
    except Exception as raised:
        error = raised
    is_fault = error and not isinstance(error, BadValueError) and recovery.is_fault(error, ())
    if not is_fault:
        with suppress(BadValueError):  # one that is still pending would end the next trial
            observer.host.synchronize()
    if error and not device.is_healthy(observer.device):
        device.exit_after_fault(error)
    if isinstance(error, Diverted):
        return {"verdict": "diverted"}
    if error and (is_fault or observer.accelerator.is_own_error(error)):
        aside = {"verdict": "set-aside", "detail": triton_hooks.describe_error(error)}
        return device.raised(observer.accelerator, error) or aside
    stray = (Mismatch("corrupted", place, how) for place, how in placed.corrupted())
    if mismatch := next(stray, None) or guards.overrun():
        return failing(mismatch)
    if why and not error:
        text = f"it accepts a value that PyTorch refuses ({triton_hooks.describe_error(why)})"
        return failing(Mismatch("accepted", "result", text))
    return {"verdict": "refused" if error else "invalid"}
