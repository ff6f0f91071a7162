"""Finds a patch's targets inside the vendor's Triton plugin, under each of its installed names."""

import importlib
from types import ModuleType
from typing import Any

from flagreg.compat import modules
from flagreg.errors import ActivationError
from flagreg.manifest.models import Device


def targets(device: Device, target: str, *attributes: str) -> list[tuple[ModuleType, str]]:
    """The module and name of a `module.attribute`, which must exist and have these attributes."""
    path, _, name = target.rpartition(".")
    found = []
    for plugin in filter(modules.find, device.plugins):
        qualified = f"{plugin}.{path}".rstrip(".")
        module = importlib.import_module(qualified) if modules.find(qualified) else None
        if module is None or not hasattr(module, name):
            raise modules.missing(f"{qualified}.{name}")
        for attribute in attributes:
            if not hasattr(getattr(module, name), attribute):
                raise modules.missing(f"{qualified}.{name}.{attribute}")
        found.append((module, name))
    if not found:
        raise modules.missing(f"{device.plugins[0]}.{target}")
    return list(dict.fromkeys(found))


def classes(device: Device, target: str, *attributes: str) -> list[Any]:
    """The distinct classes that `targets` finds."""
    found = [getattr(*place) for place in targets(device, target, *attributes)]
    if not all(isinstance(value, type) for value in found):
        raise ActivationError(f"{target} is not a class")
    return list(dict.fromkeys(found))
