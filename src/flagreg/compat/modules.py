"""Finds modules without importing them or their parents, and waits for their import."""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from flagreg.errors import ActivationError


def version(package: str) -> str:
    if found := getattr(sys.modules.get(package), "__version__", None):
        return str(found)
    # A vendor's Triton may be installed under another name and number, such as flagtree 0.6.0.
    if package == "triton" and (spec := find(package)) and spec.origin:
        source = Path(spec.origin).read_bytes()
        if stated := re.search(rb"""(?m)^__version__ *= *['"](.+?)['"]""", source):
            return stated[1].decode()
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return "unknown"


def missing(target: str) -> ActivationError:
    """The error for a dotted name that a patch needs, and that the installed package lacks."""
    package = target.partition(".")[0]
    return ActivationError(f"{target} does not exist in {package} {version(package)}")


def find(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        module = sys.modules.get(name)  # None blocks an import
        return None if module is None else module.__spec__ or ModuleSpec(name, None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    spec = find(parent)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    # By its last part alone: a namespace package would look its parent up in sys.modules.
    return PathFinder.find_spec(child, folders)


def blank(name: str) -> ModuleType:
    """An empty package."""
    return importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))


class _Watcher:
    """A finder that has one module's loader make a call once it has run the module."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_call(module: ModuleType) -> None:
            run(module)
            self._then()

        loader.exec_module = run_and_call
        return spec


def once_imported(name: str, then: Callable[[], None]) -> Callable[[], None]:
    """Makes a call now, or else when the program imports a module. Returns what cancels that."""
    if name in sys.modules:
        then()
        return lambda: None
    sys.meta_path.insert(0, watcher := _Watcher(name, then))
    return lambda: sys.meta_path.remove(watcher)
