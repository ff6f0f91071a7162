"""The `device-guard` patch: refuses a host on which a kernel cannot be given its device."""

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target


class DeviceGuard(Action):
    calls_previous = False

    def install(self, changes: Changes) -> None:
        for method in ("current_device", "set_device"):
            if not hasattr(self.accelerator.host, method):
                raise modules.missing(f"torch.{self.accelerator.device.name}.{method}")

    def build(self, target: Target) -> None:
        """Adds nothing, since the router guards every kernel."""
