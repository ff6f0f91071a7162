"""The patches that change other packages. Those that act on calls are in `dispatch.actions`."""

from collections.abc import Callable
from typing import Any

from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.device.patches import driver, libdevice, naming, tuning
from flagreg.manifest import patches as specs

_IMPLEMENTATIONS: dict[type[specs.PatchEntry], Callable[[Any, Accelerator, Changes], None]] = {
    specs.Environment: naming.environment,
    specs.Libdevice: libdevice.replace,
    specs.DeviceName: naming.device_name,
    specs.WallClockEvent: driver.wall_clock_event,
    specs.FlushBuffer: driver.flush_buffer,
    specs.UnpinDevice: driver.unpin_device,
    specs.TunedConfigs: tuning.tuned_configs,
    specs.RebindSubOps: lambda _, accelerator, changes: accelerator.provider.rebind_sub_ops(
        changes
    ),
}


def apply(spec: specs.PatchEntry, accelerator: Accelerator, changes: Changes) -> None:
    _IMPLEMENTATIONS[type(spec)](spec, accelerator, changes)
