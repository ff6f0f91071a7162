"""One manifest file as a model, and the manifest that results from a chain of them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, StrictInt, StrictStr, model_validator

from flagreg.aten.interfaces import INTERFACES, Interface
from flagreg.errors import Problem, Severity
from flagreg.manifest.base import (
    Dotted,
    Id,
    Model,
    Name,
    NonEmpty,
    invalid,
    one_of,
    optional_in_overlays,
)
from flagreg.manifest.entries import Drop, Exclusion, Justified, Subject, Supply
from flagreg.manifest.kernels import Kernel, Workspace
from flagreg.manifest.lock import Lock
from flagreg.manifest.patches import Patch
from flagreg.manifest.repairs import AtenKernel
from flagreg.manifest.runtime import Runtime
from flagreg.manifest.source import Location, Source
from flagreg.manifest.tiles import Tile

SCHEMA_VERSION = 1

NO_PROVIDER = "none"
PROVIDERS = {"flag_gems": "FlagGems", NO_PROVIDER: "the provider"}
"""The name of each provider's folder in `flagreg.providers`, and its name in messages."""

VENDORS = (
    *("aipu", "amd", "arm", "ascend", "cambricon", "enflame", "hygon", "iluvatar", "kunlunxin"),
    *("metax", "mthreads", "nvidia", "spacemit", "sunrise", "thead", "tsingmicro"),
)
"""Those that the reviewed releases of FlagGems know."""
GENERIC_VENDOR = "amd"
"""It has no kernel, option or branch of its own, so any other vendor gets what it does."""

CompilerLimit = Literal["int64-widening", "float-modulo", "64-bit-arguments", "tuple-arguments"]


def _three_axes(limits: tuple[int, ...]) -> tuple[int, ...]:
    if len(limits) != 3:
        raise invalid("`grid-limits` needs x, y and z", "write it like [65535, 255, 255]")
    return limits


GridLimits = Annotated[
    tuple[Annotated[StrictInt, Field(ge=1)], ...],
    AfterValidator(_three_axes),
    Field(json_schema_extra={"minItems": 3, "maxItems": 3}),
]


class Toolchain(Model):
    """Programs that the vendor's Triton plugin runs to compile a kernel."""

    root: NonEmpty = Field(description="The folder that they are installed under.")
    root_variable: Name | None = Field(None, description="A variable that overrides `root`.")
    files: tuple[NonEmpty, ...] = Field(min_length=1, description="All must exist under the root.")


class Device(Model):
    """What PyTorch calls the device, and how to tell that its software is installed."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    name: Name = Field(description="The torch.device type, as in `cuda` or `flagos`.")
    dispatch_key: Literal["CPU", "CUDA", "PrivateUse1", "XPU"]
    vendor_name: Name | None = Field(None, description="What the vendor's software calls it.")
    arch: Name | None = Field(None, description="The GPU to expect, as in `sm90` or `gfx950`.")
    host: Dotted | None = Field(None, description="The module whose import registers the device.")
    runtime: Runtime | None = Field(None, description="The library to make the device from.")
    plugins: tuple[Dotted, ...] = Field((), description="Names of the Triton plugin; one will do.")
    toolchain: Toolchain | None = None
    fault_messages: tuple[NonEmpty, ...] = Field(
        (), description="Text that marks an exception as a device fault, which never falls back."
    )
    compiler_cannot: tuple[CompilerLimit, ...] = Field(
        (), description="What its compiler gets wrong. `verify` lists the kernels that do it."
    )
    grid_limits: GridLimits | None = Field(
        None, description="The most programs that a launch may have along x, y and z."
    )
    libdevice: tuple[Name, ...] | None = Field(
        None, description="The libdevice functions that its compiler has. By default, all."
    )
    atomics: tuple[Literal["float32", "float64", "int32", "int64"], ...] = Field(
        (), description="The dtypes that it adds atomically. Without them, scatters sort first."
    )
    tiles: dict[Id, tuple[Tile, ...]] = Field(
        {}, description="By template. A launch takes the first tile whose `when` holds."
    )

    def lacks(self, feature: str) -> bool:
        """Whether its compiler lacks a feature, such as `float-modulo` or `libdevice.log1p`."""
        if feature.startswith("libdevice."):
            return self.libdevice is not None and feature.partition(".")[2] not in self.libdevice
        return feature in self.compiler_cannot

    def refuses(self, grid: tuple[int, ...]) -> bool:
        """Whether a launch's grid is beyond the limits. An empty one is never launched."""
        sizes = zip(grid, self.grid_limits or (), strict=False)
        return all(grid) and any(size > most for size, most in sizes)


_known_provider, _provider_schema = one_of("provider", PROVIDERS)


class Provider(Model):
    """Where the kernels come from, and how they are registered."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    name: Annotated[StrictStr, _known_provider, _provider_schema] = "flag_gems"
    vendor: Name = Field(description="As in GEMS_VENDOR. Any other gets the generic kernels.")
    arch: Name | None = Field(None, description="FlagGems' folder of overrides, as in `hopper`.")
    existing_kernels: Literal["keep", "override"] = Field(
        "keep", description="Whether FlagGems may displace a kernel that the host backend has."
    )
    on_error: Literal["fall-back", "raise"] = Field(
        "raise", description="What happens when a kernel raises before it has written anything."
    )
    repairs: Literal["off-device", "always", "never"] = Field(
        "off-device", description="`off-device` repairs only the ops that the device lacks."
    )
    unreviewed: Literal["exclude", "register", "error"] = Field(
        "exclude", description="What becomes of a kernel that the manifest's lock does not hold."
    )
    inventory: NonEmpty | None = Field(
        None, description="A file from `flagreg inventory`, to use in place of the bundled one."
    )

    @model_validator(mode="before")
    @classmethod
    def _no_vendor_is_needed(cls, data: Any) -> Any:
        is_none = isinstance(data, dict) and data.get("name") == NO_PROVIDER
        return data | {"vendor": NO_PROVIDER, "arch": None} if is_none else data

    @property
    def is_none(self) -> bool:
        return self.name == NO_PROVIDER

    @property
    def title(self) -> str:
        return PROVIDERS[self.name]

    @property
    def lacking(self) -> str:
        """Why an op that no entry names leaves the device."""
        return "no kernel serves it" if self.is_none else f"{self.title} has no kernel"

    def is_repairing(self, device: Device) -> bool:
        """Whether calls are repaired, if a device that PyTorch has built in has every op."""
        is_bare = device.dispatch_key == "PrivateUse1"
        return self.repairs == "always" or (self.repairs == "off-device" and is_bare)

    @property
    def backend(self) -> str:
        """The name of this vendor's op table in an inventory."""
        return f"{self.vendor}/{self.arch}" if self.arch else self.vendor


class Document(Model):
    """A flagreg manifest."""

    version: StrictInt = Field(alias="schema", ge=1, le=SCHEMA_VERSION)
    extends: NonEmpty | None = Field(
        None, description="A bundled manifest's name, or a path relative to this file."
    )
    kernels: Literal["all", "generic"] = Field(
        "all", description="With `generic`, this file's exclusions spare a vendor's own kernels."
    )
    about: Subject = Field(
        "chip", description="With `kernel`, this file's exclusions do not hold in compiled code."
    )
    device: Device | None = None
    provider: Provider | None = None
    exclude: tuple[Exclusion, ...] = ()
    supply: tuple[Supply, ...] = ()
    patch: tuple[Patch, ...] = ()
    drop: tuple[Drop, ...] = ()
    kernel: dict[str, dict[Id, Kernel]] = Field(
        {},
        description="By operation and name.",
        json_schema_extra={"propertyNames": {"enum": [*INTERFACES]}},
    )
    aten_kernel: dict[Id, AtenKernel] = Field({}, description="By name.")
    workspace: dict[Id, Workspace] = Field({}, description="By name.")


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a manifest file, for editors."""

    def tidy(node: Any) -> Any:
        # TOML has no null, and titles would only repeat the keys.
        if isinstance(node, list):
            return [tidy(item) for item in node if item != {"type": "null"}]
        if not isinstance(node, dict):
            return node
        node = {k: tidy(v) for k, v in node.items() if k != "title" and v is not None}
        if len(node.get("anyOf", ())) == 1:
            node |= node.pop("anyOf")[0]
        return node

    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "flagreg manifest", **tidy(Document.model_json_schema())}


Spec = TypeVar("Spec", bound=Model, covariant=True)


@dataclass(frozen=True, eq=False)
class Entry(Generic[Spec]):
    """An exclusion, supply, patch or drop, with its place in a file."""

    spec: Spec
    source: Source
    location: Location
    drops: "list[Entry[Drop]]" = field(default_factory=list)
    """Those that take back some of its ops. Only an inventory can tell which overloads remain."""

    @property
    def origin(self) -> str:
        return f"{self.source.path.name}:{self.source.line(self.location)}"

    def problem(
        self, at: Location, message: str, suggestion: str, severity: Severity = "error"
    ) -> Problem:
        return self.source.problem((*self.location, *at), message, suggestion, severity)

    @property
    def generic_only(self) -> bool:
        own = self.spec.kernels if isinstance(self.spec, Exclusion) else None
        return (own or self.source.data.get("kernels")) == "generic"

    @property
    def is_about_chip(self) -> bool:
        """Whether it is an exclusion that holds in compiled code. Slowness is one kernel's."""
        if not isinstance(spec := self.spec, Exclusion):
            return False
        usual = "kernel" if spec.symptom == "slow" else self.source.data.get("about", "chip")
        return (spec.about or usual) == "chip"

    @property
    def label(self) -> str:
        """The entry's id, or else its place."""
        return (self.spec.handle if isinstance(self.spec, Justified) else None) or self.origin


@dataclass(frozen=True, eq=False)
class Declaration(Generic[Spec]):
    """A kernel or a workspace, merged from the files that have its table."""

    spec: Spec
    path: tuple[str, ...]
    sources: tuple[Source, ...]

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def label(self) -> str:
        """The operation and the name, as in `attention.gluon`."""
        return ".".join(self.path[1:])

    @property
    def interface(self) -> Interface:
        """The operation that a kernel implements."""
        return INTERFACES[self.path[1]]

    def setter(self, at: Location = ()) -> Source:
        """The last file that sets a key, or else the table around it."""
        found = (s for s in reversed(self.sources) if s.get((*self.path, *at)) is not None)
        return next(found, None) or self.setter(at[:-1])

    def origin(self, at: Location = ()) -> str:
        source = self.setter(at)
        return f"{source.path.name}:{source.line((*self.path, *at))}"

    def problem(
        self, at: Location, message: str, suggestion: str, severity: Severity = "error"
    ) -> Problem:
        return self.setter(at).problem((*self.path, *at), message, suggestion, severity)


@dataclass(frozen=True)
class Manifest:
    """A vendor's policy, with `extends` and [[drop]] applied."""

    sources: tuple[Source, ...]
    """The files, the base first."""
    device: Device
    provider: Provider
    exclusions: tuple[Entry[Exclusion], ...]
    patches: tuple[Entry[Patch], ...]
    dropped: dict[Entry[Any], Entry[Drop]]
    kernels: tuple[Declaration[Kernel], ...] = ()
    workspaces: tuple[Declaration[Workspace], ...] = ()
    supplies: tuple[Entry[Supply], ...] = ()
    aten_kernels: tuple[Declaration[AtenKernel], ...] = ()
    is_guarded: bool = True
    """Whether kernels are kept to their envelopes, from bad values, and from spoiling a graph."""
    lock: Lock | None = None
    is_under_review: bool = False
    """Whether unreviewed kernels have the rules that they will have once they are accepted."""

    @property
    def path(self) -> Path:
        return self.sources[-1].path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def entries(self) -> tuple[Entry[Justified], ...]:
        """The patches, exclusions and supplies that are not dropped whole."""
        return (*self.patches, *self.exclusions, *self.supplies)

    @property
    def drops(self) -> list[tuple[Entry[Justified], Entry[Drop]]]:
        """Each drop that has an effect, after the entry that it is of."""
        return [*self.dropped.items(), *((e, drop) for e in self.entries for drop in e.drops)]

    def setter(self, section: str, key: str) -> Source:
        """The last file that sets a key of [device] or [provider]."""
        return next(s for s in reversed(self.sources) if key in s.data.get(section, ()))

    def without_provider(self) -> "Manifest":
        return replace(self, provider=Provider.model_validate({"name": NO_PROVIDER}))

    def without_routes(self) -> "Manifest":
        """A copy that sends no aten call to a vendored kernel."""
        unrouted = (
            replace(k, spec=k.spec.model_copy(update={"route": None})) for k in self.kernels
        )
        return replace(self, kernels=tuple(unrouted))

    def without_fall_back(self) -> "Manifest":
        return replace(self, provider=self.provider.model_copy(update={"on_error": "raise"}))

    def without_exclusions(self) -> "Manifest":
        """A copy that diverts nothing, and has only the patches that the provider needs to run."""
        return replace(
            self.without_routes().without_fall_back(),
            exclusions=(),
            supplies=(),
            is_guarded=False,
            lock=None,
            patches=tuple(entry for entry in self.patches if entry.spec.is_stock),
        )
