"""Stands in for a vendor's packages that are not installed, so that its kernels can be imported.

A stand-in has what the simulator has an equal of. Anything else raises when it is called, and
names itself, so that only the kernels which need it are left untested.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from flagreg.compat import modules
from flagreg.errors import NotSimulated


def stand_in(name: str, equal: object) -> ModuleType:
    """A module with the attributes of `equal`. It is no subclass, which Triton would copy."""

    def attribute(wanted: str) -> Any:
        if wanted.startswith("__"):
            raise AttributeError(wanted)
        return getattr(equal, wanted, None) or missing(name, wanted)

    module = modules.blank(name)
    vars(module)["__getattr__"] = attribute
    return module


def missing(module: str, name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotSimulated(f"it needs the vendor's extension {module}.{name}")

    refuse.__module__, refuse.__name__ = module, name
    vars(refuse)["__triton_builtin__"] = True  # or Triton refuses a kernel that mentions it
    return refuse


def add(name: str, equal: object = None) -> None:
    """Makes a module and its parents importable, unless they are."""
    if modules.find(name) is None:
        sys.modules[name] = module = stand_in(name, equal)
        parent, _, child = name.rpartition(".")
        if parent:
            add(parent, equal)
            setattr(importlib.import_module(parent), child, module)
