"""`flagreg.limits`."""

from typing import NamedTuple

from flagreg.dispatch import vendored


class Limits(NamedTuple):
    grid: tuple[int, ...] | None
    compiler_cannot: tuple[str, ...]


def limits() -> Limits:
    """The active manifest's `device.grid-limits` and `device.compiler-cannot`, for a kernel."""
    device = vendored.active.device
    return Limits(device.grid_limits, device.compiler_cannot) if device else Limits(None, ())
