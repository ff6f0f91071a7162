"""The adapter for the CUDA and HIP runtimes, which differ here only in a prefix.

Memory comes from the runtime, and not from PyTorch's allocator. Under capture that would take it
from the graph's pool, which other graphs may share and which `torch.compile` rewinds.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.errors import WorkspaceError

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_PORTABLE_AND_MAPPED = 3
_SEMAPHORE_BYTES = 64  # twice glibc's sem_t


@cache
def _function(name: str) -> Any:
    """A function of the very runtime that torch has loaded, or None."""
    library = ctypes.CDLL(torch_runtime.extension_path())
    return getattr(library, ("hip" if torch.version.hip else "cuda") + name, None)


def is_available() -> bool:
    return _function("GraphRetainUserObject") is not None


def forget_refused_launch() -> None:
    """Clears the error that HIP keeps, for which PyTorch's next launch would be blamed."""
    if torch.version.hip and (clear := _function("GetLastError")):
        clear()


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # or PyTorch's next call would be blamed
        describe = _function("GetErrorString")
        describe.restype = ctypes.c_char_p
        raise WorkspaceError(f"{_function(name).__name__} failed: {describe(status).decode()}")


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Lets this thread allocate and free while any thread is capturing."""
    mode = c_int(_RELAXED)
    _call("ThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("ThreadExchangeStreamCaptureMode", byref(mode))


class _Memory:
    """An allocation that lasts as long as the tensors that are made from it."""

    def __init__(self, nbytes: int, index: int) -> None:
        address = c_void_p()
        with _relaxed_capture_mode():
            _call("Malloc", byref(address), c_size_t(nbytes))
        weakref.finalize(self, _free, address, index).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def _free(address: c_void_p, index: int) -> None:
    # This waits for the launches in flight. If it fails, the device has faulted and has said so.
    with torch.cuda.device(index), _relaxed_capture_mode():
        _function("Free")(address)


def allocate(nbytes: int, device: torch.device) -> Tensor:
    return torch.as_tensor(_Memory(nbytes, device.index), device=device)


def mapped_words(count: int) -> "ctypes.Array[ctypes.c_int32]":
    """Zeros in the host's memory, which every device's kernels can reach. They are never freed."""
    address, name = c_void_p(), "HostMalloc" if torch.version.hip else "HostAlloc"
    with _relaxed_capture_mode():
        _call(name, byref(address), c_size_t(4 * count), _PORTABLE_AND_MAPPED)
    ctypes.memset(address, 0, 4 * count)
    return (ctypes.c_int32 * count).from_address(address.value or 0)


def current_capture(index: int) -> tuple[int, c_void_p]:
    """The id and the graph of the capture on a device's current stream."""
    name = "StreamGetCaptureInfo"
    # CUDA 13 has the `_v2` function under the plain name, with one more optional result.
    name += "_v2" if _function(f"{name}_v2") else ""
    stream = c_void_p(torch.cuda.current_stream(index).cuda_stream)
    status, identity, graph = c_int(), c_uint64(), c_void_p()
    _call(name, stream, byref(status), byref(identity), byref(graph), None, None, None)
    if not graph:
        raise WorkspaceError("this capture has been invalidated by an earlier error")
    return identity.value, graph


def watch(graph: c_void_p) -> Callable[[], bool]:
    """Returns a test of whether a graph has been destroyed.

    The graph owns an object whose destructor posts a semaphore. The runtime calls that on a thread
    of its own, where taking the GIL could deadlock.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    semaphore, owned = c_void_p(libc.malloc(_SEMAPHORE_BYTES)), c_void_p()
    libc.sem_init(semaphore, 0, 0)
    _call("UserObjectCreate", byref(owned), semaphore, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
    _call("GraphRetainUserObject", graph, owned, 1, _MOVE_REFERENCE)

    def destroyed() -> bool:
        if semaphore and libc.sem_trywait(semaphore) == 0:
            libc.free(semaphore)
            semaphore.value = None
        return not semaphore

    return destroyed
