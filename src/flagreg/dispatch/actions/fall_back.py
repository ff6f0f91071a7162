"""`on-error = "fall-back"`: gives a call whose kernel raised to a repair or the previous kernel."""

import sys
import traceback
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flagreg.cache import Cache
from flagreg.compat import cuda_runtime, triton_hooks
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch import recovery, signature
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target
from flagreg.dispatch.repairs.chain import Repairer
from flagreg.dispatch.replay import tracing
from flagreg.errors import FlagregWarning
from flagreg.text import one_line

_DISPATCH = str(Path(__file__).parents[1])


class FallBack(Action):
    def build(self, target: Target) -> Step:
        kernel, target = target.kernel, replace(target, previous=self._in_its_place(target))
        # The signatures for which the kernel does not compile. Trying again may take seconds.
        uncompilable = Cache[signature.Key, None]()

        def attempt(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if uncompilable and signature.for_compiler(args, kwargs) in uncompilable:
                return self._fall_back(target, "", keyset, args, kwargs)
            try:
                return kernel(keyset, args, kwargs)
            except Exception as caught:
                error = caught
            tracing.refuse()
            # Outside the handler, so that an error from `previous` reads as it would without us.
            try:
                again, device = partial(kernel, keyset, args, kwargs), self.accelerator.device
                if recovery.is_fault(error, device.fault_messages):
                    raise error
                if not recovery.wrote_nothing(target.op, args, kwargs, again, error, device):
                    raise error
                if any(map(triton_hooks.is_refused_launch, recovery.causes(error))):
                    cuda_runtime.forget_refused_launch()
                cause = one_line(f"{type(error).__name__}: {error}", 200)
                is_lasting = any(map(triton_hooks.is_compile_error, recovery.causes(error)))
            finally:
                del error  # its traceback holds this frame, and with it the operands
            failed = signature.for_compiler(args, kwargs)  # before `out=` is resized
            result = self._fall_back(target, cause, keyset, args, kwargs)
            if is_lasting:
                uncompilable[failed] = None
            return result

        return attempt

    def _in_its_place(self, target: Target) -> Step:
        """The op's supplies, and then its previous kernel."""
        step, calls = target.previous, self.context.usage.calls
        for rule in reversed(target.route.supplies):
            step = calls.explained(
                target.op, rule, Repairer(self.context, target).before(rule, step)
            )
        return step

    def _fall_back(
        self, target: Target, cause: str, keyset: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        tracing.refuse()
        self.context.usage.calls.kernel_failed()
        # If this raises too, the call was at fault rather than the kernel.
        result, key = target.previous(keyset, args, kwargs), target.op.key
        if self.context.usage.fell_back(key, cause):
            kernel = f"{self.accelerator.provider.title} kernel"
            message = f"{key} fell back, because its {kernel} raised {cause}"
            warnings.warn(message, FlagregWarning, stacklevel=_callers_level())
        return result


def _callers_level() -> int:
    """The `stacklevel` of the line that called the op."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((n for n, file in enumerate(files, 1) if not file.startswith(_DISPATCH)), 1)
