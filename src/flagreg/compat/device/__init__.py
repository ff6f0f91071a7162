"""The C++ of a device over a vendor's runtime, and the private hooks that our devices need."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from flagreg.compat import ops
from flagreg.compat.extensions import Extension
from flagreg.compat.ops import Kernel
from flagreg.compat.torch_runtime import untraced

VIEWS = (
    *("as_strided.default", "view.default", "_reshape_alias.default", "unfold.default"),
    *("view_as_real.default", "view_as_complex.default", "is_set_to.default", "set_.source_Tensor"),
)
"""Their CPU kernels only change sizes and strides, so they serve any device."""

_OPTIONS = (
    *("-std=c++20", "-O1", "-DNDEBUG", "-w", "-fvisibility=hidden", "-ltorch_python"),
    *["-DFLAGREG_HAS_ACCELERATOR_ERROR"] * hasattr(torch, "AcceleratorError"),
    *["-DFLAGREG_HAS_DEVICE_ALLOCATOR"] * hasattr(torch.accelerator, "memory_allocated"),
)
_libraries: list[torch.library.Library] = []


def extension(folder: Path | None = None) -> Extension:
    return Extension(Path(__file__).with_name("device.cpp"), _OPTIONS, folder)


def start(native: Any, symbols: Mapping[str, tuple[str, int]]) -> None:
    """Makes PrivateUse1 the runtime's device. It cannot be undone."""
    native.start(symbols, [key.removesuffix(".default") for key in VIEWS])


def name_device(name: str, module: ModuleType) -> None:
    """Makes `torch.device(name)`, `torch.NAME` and `Tensor.NAME()` exist."""
    backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    sys.modules[f"torch.{name}"] = module


def register_kernels(
    own: Mapping[str, Kernel],
    stand_ins: Mapping[str, Kernel],
    fallback: Kernel,
    autocast: Mapping[str, Kernel] | None = None,
) -> None:
    """Gives PrivateUse1 its kernels in Python. `fallback` takes the overload first.

    An op with a stand-in still counts as one that the device lacks, so it is repaired.
    """
    ops.stand_ins.update((key, "PrivateUse1") for key in stand_ins)
    kernels = {**own, **stand_ins}
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for dispatch_key, table in (("PrivateUse1", kernels), ("AutocastPrivateUse1", autocast or {})):
        for key, kernel in table.items():
            aten.impl(ops.op(key).overload, untraced(kernel), dispatch_key)
    for lazy_bit in ("Conjugate", "Negative"):  # their fallbacks copy, and would never end
        aten.impl("_copy_from", torch.library.fallthrough_kernel, lazy_bit)
    everything.fallback(untraced(fallback), "PrivateUse1")
    if autocast:
        everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend((aten, everything))
    _keep_backward_on_its_thread()
    _let_no_dispatch_find_the_fallback()


def with_lazy_bits(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Marks a tensor as conjugated or negated, as another is."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _keep_backward_on_its_thread() -> None:
    """The engine makes its threads once, so a device that comes after any backward has none."""
    run_backward: Callable[..., Any] = torch.autograd.graph._engine_run_backward

    @wraps(run_backward)
    def on_this_thread(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = on_this_thread


def _let_no_dispatch_find_the_fallback() -> None:
    """Makes `no_dispatch()` take the program's modes off the stack, and not only hide them.

    While a mode is on the stack, torch cannot find a fallback that is written in Python.
    """
    guard: Any = torch._C._DisableTorchDispatch
    enter, leave, hidden = guard.__enter__, guard.__exit__, dict[int, list[Any]]()

    def entering(self: Any) -> None:
        enter(self)
        own = [mode for mode in _get_current_dispatch_mode_stack() if not mode.is_infra_mode()]
        hidden[id(self)] = [torch._C._pop_torch_dispatch_stack(None) for _ in own]

    def leaving(self: Any, *error: Any) -> None:
        for mode in reversed(hidden.pop(id(self))):
            torch._C._push_on_torch_dispatch_stack(mode)
        leave(self, *error)

    guard.__enter__, guard.__exit__ = entering, leaving
