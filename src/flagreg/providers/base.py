"""What flagreg asks of a library of kernels."""

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError
from flagreg.manifest.models import Provider as ProviderSpec
from flagreg.providers.digests.graph import SourceGraph

Function = Callable[..., Any]


def name_of(function: Function) -> str:
    return f"{function.__module__}:{function.__name__}"


@dataclass(frozen=True)
class Implementation:
    """A provider's kernel for one aten overload. It takes the overload's arguments."""

    function: Function
    unused: str | None = None
    """Why the provider itself would not register it."""
    extra_keys: tuple[str, ...] = ()
    """Dispatch keys that it wants as well as the device's."""
    is_vendors: bool = False
    """Whether it was written for this vendor, rather than being generic."""


class Provider(ABC):
    """A library of kernels. One that has no global state need only implement `kernels`."""

    stock_context: ClassVar[str | None] = None
    """`module:name` of a context manager that registers every kernel, for reproducers."""

    def __init__(self, spec: ProviderSpec) -> None:
        self.spec, self.package, self.title = spec, spec.name, spec.title

    @property
    def packages(self) -> tuple[str, ...]:
        """What has to be installed."""
        return (self.package,)

    @property
    def knows_vendor(self) -> bool:
        """Whether the library has its own description of the vendor's device."""
        return True

    @abstractmethod
    def kernels(self) -> Mapping[str, Implementation]:
        """The kernels by key, such as `add.Tensor`. This is called after `load`."""

    def load(self) -> None:
        """Imports the library for the manifest's vendor. Raises `ActivationError`."""
        importlib.import_module(self.package)

    @property
    def imported(self) -> Any:
        """The library's module, or None if it has not been imported."""
        return sys.modules.get(self.package)

    @cached_property
    def root(self) -> Path:
        """The library's folder, or its one file."""
        if (spec := modules.find(self.package)) is None or spec.origin is None:
            raise ActivationError(f"{self.package} is not installed")
        return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)

    @property
    def backend(self) -> str:
        """The vendor and the architecture that the library has been loaded for."""
        return self.spec.backend

    def sources(self) -> SourceGraph:
        """What follows a kernel through the library's files, for its digest."""
        return SourceGraph(self.root)

    def versions(self) -> dict[str, str]:
        """Versions without their local part, so that builds of one release give one inventory."""
        packages = (*self.packages, "torch", "triton")
        return {name: modules.version(name).partition("+")[0] for name in packages}

    def loaded_modules(self) -> Iterator[ModuleType]:
        """The library's modules, by their files, since some may have top-level names."""
        folder = f"{self.root}{os.sep}"
        loaded = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
        return (each for each in loaded if str(vars(each).get("__file__")).startswith(folder))

    def vendors_imports(self) -> list[str]:
        """The modules of a host or of Triton that the vendor's own kernels import."""
        return []

    def launch_problem(self) -> str | None:
        """Why the library cannot launch the installed Triton's binaries on a real device."""
        return None

    def language_problem(self) -> str | None:
        """Why some of the library's kernels do not compile with the installed Triton."""
        return None

    def owns_warning(self, file: str) -> bool | None:
        """Whether a call from this file is the library's doing. None leaves it to the caller."""
        return Path(file).is_relative_to(self.root)

    def direct_calls(self, functions: Iterable[Function]) -> dict[Function, set[Function]]:
        """For each of these kernels, the others that it calls without the dispatcher."""
        return {}

    def missed(self, variable: str) -> bool:
        """Whether the library has read the environment already, without this variable."""
        return False

    def too_late(self, target: str) -> ActivationError:
        return ActivationError(
            f"it is too late to change {target}: {self.package} {modules.version(self.package)} "
            "is already imported. Call flagreg.activate before anything imports it"
        )

    def already_registered(self) -> str:
        """What to tell a user who has had the library register its kernels itself."""
        return f"{self.title} has registered kernels itself, so excluded ops would still reach it"

    def take_over(self, changes: Changes, on_change: Callable[[], None]) -> None:  # noqa: B027
        """Keeps the library from registering kernels itself, and reports changes to `left_out`."""

    def left_out(self) -> set[str]:
        """The keys that the program has asked the library to leave alone."""
        return set()

    def use_cache(self, changes: Changes, folder: Path) -> None:  # noqa: B027
        """Keeps the library's tuning results and generated code in a folder."""

    def use_rank_cache(self, changes: Changes, rank: str | None) -> None:  # noqa: B027
        """Gives this process, and any that it forks, its own part of the user's cache."""

    def rename_device(self, changes: Changes, name: str, dispatch_key: str) -> None:  # noqa: B027
        """Makes the library use a device by another name than its vendor's. It precedes `load`."""

    def rebind_sub_ops(self, changes: Changes) -> None:  # noqa: B027
        """Points generic kernels' direct calls at the vendor's versions."""

    def guard_launch_caches(self, changes: Changes) -> None:  # noqa: B027
        """Bounds the library's launch caches, and keeps a launch from getting a wrong binary."""

    def use_pointwise_tile(self, changes: Changes, tile: int) -> None:  # noqa: B027
        """Gives each program of the library's generated pointwise kernels so many elements."""

    def prepare_replay(self, changes: Changes, capacity: int) -> None:  # noqa: B027
        """Sizes the library's launch caches."""
