"""The functions with which a program waits for a device, a stream or an event."""

import ctypes
import gc
import inspect
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType
from typing import Any

import torch

from flagreg.compat.changes import Changes
from flagreg.compat.ops import Kernel

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def wrap_each(host: Any, wrap: Callable[[Kernel], Kernel], changes: Changes) -> None:
    # Below the public functions, which a program may have imported and Dynamo knows by identity.
    functions: list[tuple[Any, str]] = [(torch._C, "_accelerator_synchronizeDevice")]
    functions += [(torch._C, "_cuda_synchronize") if host is torch.cuda else (host, "synchronize")]
    for owner, name in functions:
        if hasattr(owner, name):
            changes.set(owner, name, wrap(getattr(owner, name)))
    # A host may keep further classes, as Torch-FL does for its default stream.
    classes = (*vars(host).values(), torch.Stream, torch.Event)
    for kind in {each for each in classes if isinstance(each, type)}:
        method = inspect.getattr_static(kind, "synchronize", None)
        if not isinstance(method, FunctionType | MethodDescriptorType):
            continue
        if kind.__flags__ & _IMMUTABLE:
            _set_on_builtin(kind, "synchronize", wrap(method), changes)
        else:
            changes.set(kind, "synchronize", wrap(method))


def _set_on_builtin(kind: type, name: str, value: Any, changes: Changes) -> None:
    """Replaces a method of a class from C++, such as `torch.Event`, which refuses `setattr`."""
    (members,) = gc.get_referents(vars(kind))

    def assign(method: Any) -> None:
        members[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    if stock := members.get(name):
        assign(value)
        changes.on_undo(lambda: assign(stock))
