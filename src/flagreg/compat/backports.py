"""Functions that torch gained from 2.9 to 2.12, for the releases before.

Python alone can do none of them, so there a few lines of C++ are built on first use.
"""

import ctypes
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils import backend_registration

from flagreg.compat.extensions import Extension
from flagreg.errors import ActivationError

_SOURCE = Path(__file__).with_name("backports.cpp")
_numbers = itertools.count()


def register_device(name: str | None = None, module: object = None) -> None:
    """Makes PrivateUse1 a device whose kernels can be written in Python. It cannot be undone."""
    if setup := getattr(backend_registration, "_setup_privateuseone_for_python_backend", None):
        setup(name, module)
        return
    with _building("a simulated device needs torch 2.10"):
        library = _library()
    if name:
        backend_registration.rename_privateuse1_backend(name)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch._register_device_module(name or "privateuseone", module or torch.cpu)
    library.flagreg_register_device()


def get_kernel(overload: Any, dispatch_key: str) -> Any:
    """The kernel that serves a key, or None. Its `call_boxed` works after it is displaced."""
    if hasattr(torch.library, "get_kernel"):
        try:
            return torch.library.get_kernel(overload, dispatch_key)
        except RuntimeError:
            return None
    schema, key = overload._schema, torch._C._dispatch_key_parse(dispatch_key).value
    with _building("routing needs torch 2.9"):
        library = _library()
    address = library.flagreg_get(schema.name.encode(), schema.overload_name.encode(), key)
    return _Handle(address) if address else None


def swap_memory(storage: Any, other: Any) -> None:
    """Gives each of two storages the other's memory and size. One of them must be empty."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)
        return
    with _building("resizing a simulated storage needs torch 2.12"):
        library = _library()
    library.flagreg_swap_memory(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(other._cdata))


class _Handle:
    def __init__(self, address: int) -> None:
        self._address = ctypes.c_void_p(address)
        weakref.finalize(self, _library().flagreg_free, self._address).atexit = False

    @cached_property
    def _alias(self) -> Any:
        name = f"flagreg_previous::kernel_{next(_numbers)}"
        _library().flagreg_define(self._address, name.encode())
        return torch._C._dispatch_find_schema_or_throw(name, "")

    def call_boxed(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._alias.redispatch_boxed(keyset, *args, **kwargs)


@contextmanager
def _building(need: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ActivationError(
            f"{need} or newer, or else a C++ compiler ($CXX) and a folder to build in "
            f"($TORCH_EXTENSIONS_DIR). This is torch {torch.__version__}, and the build failed: "
            f"{error}"
        ) from error


@cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(Extension(_SOURCE, ["-std=c++17", "-O1"]).ready(retry=True)))
    library.flagreg_get.restype = ctypes.c_void_p
    return library
