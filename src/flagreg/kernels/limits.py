"""`flagreg.limits`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from flagreg.dispatch import vendored
from flagreg.manifest.tiles import Sizes, Tile

overriding: Callable[[str, Mapping[str, int], Sizes], Sizes] | None = None
"""Set by `flagreg tune`. It gets a template, a problem's facts and its tile, and gives the tile."""


class Limits(NamedTuple):
    grid: tuple[int, ...] | None = None
    compiler_cannot: tuple[str, ...] = ()
    libdevice: tuple[str, ...] | None = None
    tiles: Mapping[str, tuple[Tile, ...]] = {}
    atomics: tuple[str, ...] = ()

    def tile(self, template: str, default: Sizes, **facts: int) -> Sizes:
        """The block, warps and stages of a template's first row whose `when` holds for `facts`."""
        found = default
        for row in self.tiles.get(template, ()):
            if len(row.block) != len(default[0]) or not row.when.keys() <= facts.keys():
                raise ValueError(
                    f"in the manifest's `device.tiles.{template}`, a `block` has "
                    f"{len(default[0])} sizes, and `when` may name {', '.join(facts)}"
                )
            if row.holds(facts):
                found = row.sizes
                break
        return overriding(template, facts, found) if overriding else found


def limits() -> Limits:
    """What the active manifest's `[device]` says of the chip, for a kernel to keep to."""
    if (device := vendored.active.device) is None:
        return Limits()
    return Limits(
        device.grid_limits, device.compiler_cannot, device.libdevice, device.tiles, device.atomics
    )
