"""`flagreg.limits`."""

from collections.abc import Mapping
from typing import NamedTuple

from flagreg.dispatch import vendored
from flagreg.manifest.tiles import Tile


class Limits(NamedTuple):
    grid: tuple[int, ...] | None = None
    compiler_cannot: tuple[str, ...] = ()
    libdevice: tuple[str, ...] | None = None
    tiles: Mapping[str, tuple[Tile, ...]] = {}
    atomics: tuple[str, ...] = ()


def limits() -> Limits:
    """What the active manifest's `[device]` says of the chip, for a kernel to keep to."""
    if (device := vendored.active.device) is None:
        return Limits()
    return Limits(
        device.grid_limits, device.compiler_cannot, device.libdevice, device.tiles, device.atomics
    )
