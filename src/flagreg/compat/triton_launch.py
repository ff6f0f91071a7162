"""Intercepts the launches of Triton's compiled kernels, and repeats them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from flagreg.compat import modules, triton_hooks
from flagreg.compat.changes import Changes

Grid = tuple[int, int, int]
Relaunch = Callable[[Grid, list[Any]], None]
"""Takes a grid and the kernel's arguments, and launches it on the current stream."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Grid
    stream: Any
    arguments: tuple[Any, ...]

    @property
    def needs_scratch(self) -> bool:
        """Whether it takes memory from an allocator that its caller has set."""
        return bool(getattr(getattr(self.kernel, "metadata", None), "global_scratch_size", 0))


class Pointer:
    """An address and a dtype, which is all that a launcher reads of a tensor."""

    __slots__ = ("_base", "_offset", "dtype")

    def __init__(self, base: Tensor, offset: int, dtype: torch.dtype) -> None:
        self._base, self._offset, self.dtype = base, offset, dtype

    def data_ptr(self) -> int:
        return self._base.data_ptr() + self._offset


def require_support() -> None:
    """Raises `ActivationError` if this Triton's launches cannot be seen and repeated."""
    if not hasattr(CompiledKernel, "launch_metadata"):
        raise modules.missing("triton.compiler.CompiledKernel.launch_metadata")
    if not hasattr(triton_hooks.hook_owner(), "launch_enter_hook"):
        raise modules.missing("triton.knobs.runtime.launch_enter_hook")


def is_descriptor(argument: Any) -> bool:
    return hasattr(argument, "block_shape") and hasattr(argument, "base")


def tensor_behind(argument: Any) -> Tensor | None:
    """The tensor whose memory a pointer argument is in. Triton and FlagGems each have a wrapper."""
    while argument is not None and not isinstance(argument, Tensor):
        argument = getattr(argument, "base", getattr(argument, "_base", None))
    return argument


def rebaser(descriptor: Any) -> Callable[[Any], Any]:
    """Makes copies of a descriptor for other memory. Its fields have been checked once."""
    kind = type(descriptor)
    fields = {k: v.copy() if isinstance(v, list) else v for k, v in vars(descriptor).items()}
    del fields["base"]

    def rebase(base: Any) -> Any:
        copy = object.__new__(kind)
        copy.__dict__.update(fields, base=base)
        return copy

    return rebase


_watchers: list[tuple[int, Callable[[Launch], None]]] = []
_watching, _watchers_lock = Changes(), threading.Lock()


@contextmanager
def watching(saw: Callable[[Launch], None]) -> Iterator[None]:
    """Tells `saw` of this thread's launches, just before each."""
    watcher = threading.get_ident(), saw
    with _watchers_lock:
        if not _watchers:
            _watching.set(CompiledKernel, "launch_metadata", _told(CompiledKernel.launch_metadata))
        _watchers.append(watcher)
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers.remove(watcher)
            if not _watchers:
                _watching.undo()
                _watching.log.clear()


def _told(describe: Callable[..., Any]) -> Callable[..., Any]:
    # Both a JIT function and a cached kernel call this, with exactly what they then launch.
    def launch_metadata(kernel: Any, grid: Any, stream: Any, *arguments: Any) -> Any:
        x, y, z = (*grid, 1, 1)[:3]
        for thread, saw in _watchers.copy():
            if thread == threading.get_ident():
                saw(Launch(kernel, (x, y, z), stream, arguments))
        return describe(kernel, grid, stream, *arguments)

    return launch_metadata


def relauncher(launch: Launch, device: int) -> Relaunch:
    stream, has_hooks = triton_hooks.stream_getter(), triton_hooks.launch_hooks_test()
    kernel = launch.kernel
    run, function, packed = kernel.run, kernel.function, kernel.packed_metadata

    def relaunch(grid: Grid, arguments: list[Any]) -> None:
        if has_hooks():
            kernel[grid](*arguments)  # a profiler is listening
        else:
            run(*grid, stream(device), function, packed, None, None, None, *arguments)

    return relaunch
