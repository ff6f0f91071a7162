"""The patches that a manifest can select, and their parameters."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from flagreg.manifest.base import Dotted, Model, Name
from flagreg.manifest.conditions import DTypes
from flagreg.manifest.entries import Justified

Phase = Literal["before-import", "after-import"]
"""When a patch runs, relative to the import of the provider."""

Target = Annotated[Dotted, Field(description="`module.attribute`, inside the Triton plugin.")]


class PatchEntry(Justified):
    name: str
    phase: ClassVar[Phase] = "after-import"
    is_stock: ClassVar[bool] = True
    """Whether the provider needs it in order to run, so that `--no-exclusions` keeps it."""

    @property
    def handle(self) -> str:
        return self.id or self.name


class ActionPatch(PatchEntry):
    """Adds a rule to every routed op. `flagreg.dispatch.actions` has a module of its name."""

    supplies: ClassVar[bool] = False
    """Whether the op's supplies get the calls that it takes, before its action does."""

    @property
    def condition(self) -> dict[str, Any]:
        """The calls that it takes away from the kernel. With no keys, it wraps the kernel."""
        return {}

    @property
    @abstractmethod
    def effect(self) -> str:
        """What it does to a call, for reports."""


class Environment(PatchEntry):
    """Sets environment variables that are not set already."""

    name: Literal["environment"]
    phase: ClassVar[Phase] = "before-import"
    variables: dict[Name, StrictStr] = Field(min_length=1)
    lasting: StrictBool = Field(
        False, description="Whether the host needs these very values for as long as it has tensors."
    )


class Libdevice(PatchEntry):
    """Replaces CUDA's libdevice, in FlagGems' kernels, with another backend's."""

    name: Literal["libdevice"]
    backend: Name = Field(description="Its folder in `triton.language.extra`, as in `hip`.")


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


class DeviceGuard(ActionPatch):
    """Fails activation if the host cannot launch each kernel on its operands' device."""

    name: Literal["device-guard"]

    @property
    def effect(self) -> str:
        return "launches on its operands' device"


class CpuArithmetic(ActionPatch):
    """Computes on the CPU when the data, rather than an index, has one of these dtypes."""

    name: Literal["cpu-arithmetic"]
    is_stock: ClassVar[bool] = False
    dtypes: DTypes

    @property
    def condition(self) -> dict[str, Any]:
        return {"data": self.dtypes}

    @property
    def effect(self) -> str:
        return f"sends {' or '.join(self.dtypes)} data to the CPU"


class PortableArithmetic(CpuArithmetic):
    """Keeps data of these dtypes from the provider's kernels, and gives it to the op's supplies."""

    name: Literal["portable-arithmetic"]  # type: ignore[assignment]
    supplies: ClassVar[bool] = True

    @property
    def effect(self) -> str:
        return f"sends {' or '.join(self.dtypes)} data to the supplies, or else to the CPU"


class FlushBuffer(PatchEntry):
    """Allocates the autotuner's cache-flush buffer on the current device."""

    name: Literal["flush-buffer"]
    driver: Target
    size: StrictInt = Field(gt=0, description="The buffer's size in bytes.")


class UnpinDevice(PatchEntry):
    """Stops driver constructors from pinning the current device and stream on their instances."""

    name: Literal["unpin-device"]
    drivers: tuple[Target, ...] = Field(min_length=1)
    stream: Name | None = Field(
        None, description="The attribute of a stream that is its handle, if that is pinned too."
    )


class FastLaunch(ActionPatch):
    """Repeats a kernel's allocations and launches directly, for a call that it has seen before."""

    name: Literal["fast-launch"]
    is_stock: ClassVar[bool] = False
    capacity: StrictInt = Field(4096, gt=0, description="The call signatures that it remembers.")
    compiled: StrictBool = Field(
        True,
        description="Whether to build the C++ that replays. The simulator does only if it is set.",
    )

    @property
    def effect(self) -> str:
        return "repeats a known call's launches directly"


class Choice(Model):
    """The configuration that a kernel takes at one size."""

    kernel: Name
    dtype: StrictStr = Field(description="That of the kernel's first tensor.")
    sizes: tuple[StrictInt, ...] = Field(description="The integers of the autotuner's key.")
    config: dict[Name, StrictBool | StrictInt | StrictFloat | StrictStr | None]


class TunedConfigs(PatchEntry):
    """Has each autotuner take the listed configuration of the nearest size, and time nothing."""

    name: Literal["tuned-configs"]
    is_stock: ClassVar[bool] = False
    choices: tuple[Choice, ...] = ()
    pointwise_tile: Literal[128, 256, 512, 1024, 2048, 4096, 8192] | None = Field(
        None, description="The most elements that a program of a generated pointwise kernel takes."
    )


Patch: TypeAlias = Annotated[
    Environment
    | Libdevice
    | DeviceName
    | WallClockEvent
    | RebindSubOps
    | DeviceGuard
    | CpuArithmetic
    | PortableArithmetic
    | FlushBuffer
    | UnpinDevice
    | FastLaunch
    | TunedConfigs,
    Field(discriminator="name"),
]
