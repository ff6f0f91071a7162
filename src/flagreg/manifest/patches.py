"""The patches that a manifest can select. `flagreg.runtime.patches` implements them."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field, StrictInt, StrictStr

from flagreg.manifest.base import Dotted, Name
from flagreg.manifest.conditions import DTypes
from flagreg.manifest.entries import Justified

Phase = Literal["before-import", "after-import"]
"""When a patch runs, relative to the import of FlagGems."""

Target = Annotated[Dotted, Field(description="`module.attribute`, inside the Triton plugin.")]


class PatchEntry(Justified):
    name: str
    phase: ClassVar[Phase] = "after-import"

    @property
    def handle(self) -> str:
        return self.id or self.name


class Environment(PatchEntry):
    """Sets environment variables that are not set already."""

    name: Literal["environment"]
    phase: ClassVar[Phase] = "before-import"
    variables: dict[Name, StrictStr] = Field(min_length=1)


class DeviceName(PatchEntry):
    """Replaces the vendor's name for the device with the host's, in FlagGems and the driver."""

    name: Literal["device-name"]
    phase: ClassVar[Phase] = "before-import"
    constants: tuple[Target, ...] = Field((), description="Globals that hold the vendor's name.")
    driver: Target | None = Field(None, description="The Triton driver class.")


class WallClockEvent(PatchEntry):
    """Gives the autotuner a timing event, where the host's cannot be built."""

    name: Literal["wall-clock-event"]


class RebindSubOps(PatchEntry):
    """Points sub-ops that FlagGems imported by value at the vendor's overrides."""

    name: Literal["rebind-sub-ops"]


class DeviceGuard(PatchEntry):
    """Launches each kernel on its operands' device."""

    name: Literal["device-guard"]


class CpuArithmetic(PatchEntry):
    """Computes on the CPU when the data, rather than an index, has one of these dtypes."""

    name: Literal["cpu-arithmetic"]
    dtypes: DTypes


class FlushBuffer(PatchEntry):
    """Allocates the autotuner's cache-flush buffer on the current device."""

    name: Literal["flush-buffer"]
    driver: Target
    size: StrictInt = Field(gt=0, description="The buffer's size in bytes.")


class UnpinDevice(PatchEntry):
    """Stops driver constructors from pinning `get_current_device` on their instances."""

    name: Literal["unpin-device"]
    drivers: tuple[Target, ...] = Field(min_length=1)


class FastLaunch(PatchEntry):
    """Repeats a kernel's allocations and launches directly, for a call that it has seen before."""

    name: Literal["fast-launch"]
    capacity: StrictInt = Field(4096, gt=0, description="The call signatures that it remembers.")


Patch: TypeAlias = Annotated[
    Environment
    | DeviceName
    | WallClockEvent
    | RebindSubOps
    | DeviceGuard
    | CpuArithmetic
    | FlushBuffer
    | UnpinDevice
    | FastLaunch,
    Field(discriminator="name"),
]
