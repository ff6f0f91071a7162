"""What a patch is given to work with."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from flagreg.errors import ActivationError
from flagreg.manifest.models import Device
from flagreg.runtime import modules, snapshot
from flagreg.runtime.changes import Changes
from flagreg.runtime.dispatcher import Kernel, Op
from flagreg.runtime.router import Detour

if TYPE_CHECKING:
    from flagreg.runtime.fast_launch import Cache


def missing(target: str) -> ActivationError:
    package = target.partition(".")[0]
    return ActivationError(f"{target} does not exist in {package} {snapshot.version(package)}")


def too_late(target: str) -> ActivationError:
    return ActivationError(
        f"it is too late to change {target}: flag_gems {snapshot.version('flag_gems')} is already "
        "imported. Call flagreg.activate before anything imports it"
    )


@dataclass
class Context:
    device: Device
    changes: Changes = field(default_factory=Changes)
    wrappers: list[Callable[[Op, Kernel], Kernel]] = field(default_factory=list)
    """Each is applied to the kernel of every routed op."""
    detours: list[Callable[[Op], Detour | None]] = field(default_factory=list)
    launches: "Cache | None" = None
    """What `fast-launch` remembers."""

    @property
    def host(self) -> Any:
        """The device's module, like `torch.cuda`."""
        return getattr(torch, self.device.name)

    def targets(self, target: str, *attributes: str) -> list[tuple[ModuleType, str]]:
        """The module and name of a `module.attribute`, under each installed name of the plugin.

        The target must exist, and have the given attributes.
        """
        path, _, name = target.rpartition(".")
        found = []
        for plugin in filter(modules.find, self.device.plugins):
            qualified = f"{plugin}.{path}".rstrip(".")
            module = importlib.import_module(qualified) if modules.find(qualified) else None
            if module is None or not hasattr(module, name):
                raise missing(f"{qualified}.{name}")
            for attribute in attributes:
                if not hasattr(getattr(module, name), attribute):
                    raise missing(f"{qualified}.{name}.{attribute}")
            found.append((module, name))
        if not found:
            raise missing(f"{self.device.plugins[0]}.{target}")
        return list(dict.fromkeys(found))

    def classes(self, target: str, *attributes: str) -> list[Any]:
        """The distinct classes that `targets` finds."""
        found = [getattr(*place) for place in self.targets(target, *attributes)]
        if not all(isinstance(value, type) for value in found):
            raise ActivationError(f"{target} is not a class")
        return list(dict.fromkeys(found))
