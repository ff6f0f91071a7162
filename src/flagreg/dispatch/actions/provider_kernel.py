"""Gives a call to the provider's kernel, unless a graph that is being captured would suffer."""

from typing import Any

import torch

from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch import capture
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target


class ProviderKernel(Action):
    calls_previous = False
    """It does so only under capture, and then makes the key set itself."""

    def build(self, target: Target) -> Step:
        function = self.context.kernels[target.op.key].function
        capturing = self.accelerator.is_capturing if self.context.is_guarded else bool

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if capturing():
                return self._run_captured(target, keyset, args, kwargs)
            return function(*args, **kwargs)

        return self.context.checks.before(target.op, run)

    def _run_captured(self, target: Target, keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        op, backend = target.op, self.accelerator.device.dispatch_key
        cause = "its seed would be captured, and each replay would draw the same numbers"
        try:
            if not capture.draws(op, args, kwargs):
                return capture.run(op, self.context.kernels[op.key].function, args, kwargs, backend)
        except capture.WouldSynchronise as stop:
            cause = f"it would synchronise under capture, in {stop}"
        if keyset is None:
            keyset = torch.DispatchKeySet(getattr(torch.DispatchKey, backend))
        self.context.usage.calls.kernel_failed()
        result = target.previous(keyset, args, kwargs)
        self.context.usage.fell_back(op.key, cause)
        return result
