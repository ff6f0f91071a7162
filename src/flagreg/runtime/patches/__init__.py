"""The patches that a manifest can select. Their parameters are in `flagreg.manifest.patches`."""

from collections.abc import Callable
from typing import Any

from flagreg.manifest import patches as specs
from flagreg.runtime.patches import calls, driver, naming, rebinding
from flagreg.runtime.patches.context import Context

__all__ = ["IMPLEMENTATIONS", "Context"]

IMPLEMENTATIONS: dict[type[specs.PatchEntry], Callable[[Any, Context], None]] = {
    specs.Environment: naming.environment,
    specs.DeviceName: naming.device_name,
    specs.WallClockEvent: driver.wall_clock_event,
    specs.FlushBuffer: driver.flush_buffer,
    specs.UnpinDevice: driver.unpin_device,
    specs.RebindSubOps: rebinding.rebind_sub_ops,
    specs.DeviceGuard: calls.device_guard,
    specs.CpuArithmetic: calls.cpu_arithmetic,
    specs.FastLaunch: calls.fast_launch,
}
