"""Intercepts the launches of Triton's compiled kernels, and repeats them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, Heuristics, JITFunction, KernelInterface

from flagreg.compat import modules, triton_hooks
from flagreg.compat.changes import Changes
from flagreg.compat.symbolic.numbers import Unsupported, pinned
from flagreg.compat.torch_runtime import tree_map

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
        described = describe(kernel, grid, stream, *arguments)  # it loads a new kernel
        for thread, saw in _watchers.copy():
            if thread == threading.get_ident():
                saw(Launch(kernel, (x, y, z), stream, arguments))
        return described

    return launch_metadata


class Argument(NamedTuple):
    value: Any
    is_constant: bool
    is_specialised: bool


@contextmanager
def intercepting(instead: Callable[[Grid, list[Argument]], None]) -> Iterator[None]:
    """Has this thread's `kernel[grid](...)` compile and launch nothing, and call a function.

    What the compiler would be given is pinned. Only one thread at a time may do this.
    """
    thread, stock, changes = threading.get_ident(), KernelInterface.__getitem__, Changes()

    def index(kernel: Any, grid: Any) -> Any:
        is_own = thread == threading.get_ident()
        return partial(_intercepted, instead, kernel, grid) if is_own else stock(kernel, grid)

    changes.set(KernelInterface, "__getitem__", index)
    try:
        yield
    finally:
        changes.undo()


def _intercepted(instead: Any, kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    while not isinstance(kernel, JITFunction):
        if isinstance(kernel, Autotuner):
            raise Unsupported("an autotuner chooses for one size at a time")
        for name, choose in kernel.values.items() if isinstance(kernel, Heuristics) else ():
            kwargs[name] = choose(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        kernel = kernel.fn  # any other wrapper, such as FlagGems', only remembers binaries
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    values = {p.name: given.pop(p.name, p.default) for p in kernel.params}
    values |= {p.name: tree_map(pinned, values[p.name]) for p in kernel.params if p.is_constexpr}
    tree_map(pinned, given)  # the options
    x, y, z = (*(grid(values) if callable(grid) else grid), 1, 1)[:3]
    described = ((values[p.name], p.is_constexpr, not p.do_not_specialize) for p in kernel.params)
    instead((x, y, z), [Argument(*each) for each in described])


def relauncher(launch: Launch, device: int) -> Relaunch:
    stream, has_hooks = triton_hooks.stream_getter(), triton_hooks.launch_hooks_test()
    kernel = launch.kernel
    run, function, packed = kernel.run, kernel.function, kernel.packed_metadata

    target = getattr(kernel.metadata, "target", None)
    is_upstream = getattr(target, "backend", "cuda") in ("cuda", "hip")

    def relaunch(grid: Grid, arguments: list[Any]) -> None:
        if has_hooks() or not is_upstream:  # a vendor's launcher may take other arguments
            kernel[grid](*arguments)
        else:
            run(*grid, stream(device), function, packed, None, None, None, *arguments)

    return relaunch
