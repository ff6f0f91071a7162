"""The `device-guard` patch: makes the operands' device current while a kernel runs."""

from typing import Any

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target
from flagreg.dispatch.operands import finder


class DeviceGuard(Action):
    calls_previous = False

    def install(self, changes: Changes) -> None:
        for method in ("current_device", "set_device"):
            if not hasattr(self.accelerator.host, method):
                raise modules.missing(f"torch.{self.accelerator.device.name}.{method}")

    def build(self, target: Target) -> Step:
        name, host = self.accelerator.device.name, self.accelerator.host
        kernel, operands = target.kernel, finder(target.op.arguments)

        def guarded(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            devices = [*(t.device for t in operands(args, kwargs)), kwargs.get("device")]
            index = next((d.index for d in devices if d is not None and d.type == name), None)
            current = host.current_device()
            if index is None or index == current:
                return kernel(keyset, args, kwargs)
            host.set_device(index)
            try:
                return kernel(keyset, args, kwargs)
            finally:
                host.set_device(current)

        return guarded
