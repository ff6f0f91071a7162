"""Another backend's libdevice, in the place of CUDA's."""

import importlib
from types import ModuleType
from typing import Any

from flagreg.compat import modules


def _load(backend: str) -> ModuleType:
    if modules.find(name := f"triton.language.extra.{backend}.libdevice") is None:
        raise modules.missing(name)
    return importlib.import_module(name)


def replacements(backend: str) -> dict[int, Any]:
    """What stands for CUDA's module, and for each of its functions, by `id`.

    A function that has no counterpart stays, so that a kernel which calls it does not compile.
    """
    from flagreg.compat import libdevice_kernel

    own, cuda = _load(backend), _load("cuda")
    module, found = ModuleType(own.__name__), {}
    for name, function in vars(cuda).items():
        if callable(function):
            stand_in = getattr(own, name, None) or getattr(libdevice_kernel, name, function)
            found[id(function)] = vars(module)[name] = stand_in
    return found | {id(cuda): module}
