"""Lays a launch's arguments out as CUDA's driver takes them, for the compiled route."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch

from flagreg.compat import torch_runtime
from flagreg.compat.symbolic.numbers import is_symbolic, sample
from flagreg.compat.triton_launch import Launch, Pointer, rebaser, tensor_behind

_NUMBERS: dict[str, Any] = {
    **{f"i{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(ctypes, f"c_uint{bits}") for bits in (8, 16, 32, 64)},
    "i1": ctypes.c_int8,
    "u1": ctypes.c_uint8,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
_POINTER, _TENSOR_MAP = 8, 128
"""Their sizes in bytes."""
_SCRATCH_POINTERS = 2
_WARP = 32
_SPECIAL = ("launch_cooperative_grid", "global_scratch_size", "profile_scratch_size")
"""A dependent launch is not among them: made as a plain one, it only starts later."""

streams: dict[str, int] = {}
"""For an NVIDIA GPU under another name, the address of its `Driver::current_stream`."""


class PackedLaunch(NamedTuple):
    """The fields of `PackedLaunch` in `route/cuda.h`."""

    function: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    data: bytes
    places: list[int]
    addresses: list[tuple[int, int, int, bool]]
    numbers: Sequence[tuple[int, int, Any]] = ()


class _Unknown(Exception):
    """An argument is of a kind that only Triton's launcher knows."""


@cache
def _libcuda() -> Any:
    """The driver, if it can say what a kernel's parameters are, as it can from CUDA 12.4 on."""
    with suppress(OSError):
        if hasattr(library := ctypes.CDLL("libcuda.so.1"), "cuFuncGetParamInfo"):
            return library
    return None


def driver(device: str) -> list[int | None] | None:
    """The addresses of the functions of `Driver` in `route/cuda.h`, for an NVIDIA GPU."""
    stream: Any = streams.get(device)
    if device == "cuda" and torch.version.cuda:
        stream = ctypes.CDLL(torch_runtime.extension_path()).aoti_torch_get_current_cuda_stream
    if not (stream and (cuda := _libcuda())):
        return None
    found = stream, cuda.cuStreamIsCapturing, cuda.cuTensorMapReplaceAddress, cuda.cuLaunchKernel
    return [ctypes.cast(function, c_void_p).value for function in found]


def pack(launch: Launch, locate: Callable[[Any], tuple[int, int]]) -> PackedLaunch | None:
    """Returns None unless the launch is a plain one, and its layout is what the driver expects.

    `locate` gives the number of the tensor that a pointer is in, and its offset in bytes.
    """
    if (found := _checked_parameters(launch)) is None:
        return None
    data, places, addresses, numbers = b"", [], [], []
    for value, pointer in found:
        data += bytes(-len(data) % len(value))
        places.append(len(data))
        if is_symbolic(pointer):
            numbers.append((len(data), len(value), pointer))
        elif pointer is not None:
            addresses.append((len(data), *locate(pointer), len(value) == _TENSOR_MAP))
        data += value
    function, metadata = launch.kernel.function, launch.kernel.metadata
    sizes = launch.grid, _WARP * metadata.num_warps, metadata.shared
    return PackedLaunch(function, *sizes, data, places, addresses, numbers)


def run(launch: Launch) -> bool:
    """Makes a plain launch. Returns False if it has not, and Triton's launcher must say why."""
    if (found := _checked_parameters(launch)) is None or max(launch.grid) >= 2**31:
        return False
    values = []
    for value, pointer in found:
        if pointer is not None and getattr(tensor_behind(pointer), "is_cpu", True):
            return False
        is_address = pointer is not None and len(value) == _POINTER
        values.append(bytes(c_void_p(pointer.data_ptr())) if is_address else value)
    function, metadata = c_void_p(launch.kernel.function), launch.kernel.metadata
    sizes = (*launch.grid, _WARP * metadata.num_warps, 1, 1, metadata.shared)
    parameters = (ctypes.c_char_p * len(values))(*values)
    return not _libcuda().cuLaunchKernel(
        function, *map(int, sizes), c_void_p(launch.stream), parameters, None
    )


def _checked_parameters(launch: Launch) -> list[tuple[bytes, Any]] | None:
    kernel, metadata = launch.kernel, getattr(launch.kernel, "metadata", None)
    if not (metadata and metadata.target.backend == "cuda" and _libcuda() and all(launch.grid)):
        return None
    if metadata.num_ctas != 1 or any(getattr(metadata, name, None) for name in _SPECIAL):
        return None
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
    try:
        found = list(_parameters((*kernel.src.signature.values(),), launch.arguments, descriptors))
    except _Unknown:
        return None
    sizes = _parameter_sizes(kernel.function)
    found += [(bytes(_POINTER), None)] * min(len(sizes) - len(found), _SCRATCH_POINTERS)
    return found if sizes == [len(value) for value, _ in found] else None


def _parameter_sizes(function: int) -> list[int]:
    def size(index: int) -> int:
        offset, found = c_size_t(), c_size_t()
        arguments = c_void_p(function), c_size_t(index), byref(offset), byref(found)
        return 0 if _libcuda().cuFuncGetParamInfo(*arguments) else found.value

    return list(takewhile(bool, map(size, count())))


def _parameters(kind: Any, value: Any, descriptors: Iterator[Any]) -> Iterator[tuple[bytes, Any]]:
    """Each parameter's bytes, and the pointer or the symbolic number that belongs in them."""
    if isinstance(kind, tuple) and len(kind) == len(value):
        for pair in zip(kind, value, strict=True):
            yield from _parameters(*pair, descriptors)
    elif kind in _NUMBERS and isinstance(value, int | float if "fp" in kind else int):
        if "fp" in kind:
            value = torch.sym_float(value)
        else:
            # FlagGems may give a cached kernel a wider integer, which Triton's launcher refuses.
            span = 256 ** ctypes.sizeof(_NUMBERS[kind])
            least = -span // 2 if kind.startswith("i") else 0
            if not least <= value < least + span:
                raise _Unknown
        yield bytes(_NUMBERS[kind](sample(value))), value if is_symbolic(value) else None
    elif str(kind).startswith("*") and hasattr(value, "data_ptr"):
        yield bytes(_POINTER), value
    elif str(kind).startswith("tensordesc") and (described := next(descriptors, None)):
        yield _tensor_map(value, described), value.base
        yield from ((bytes(ctypes.c_int32(size)), None) for size in value.shape)
        yield from ((bytes(ctypes.c_int64(stride)), None) for stride in value.strides)
    elif kind != "constexpr":
        raise _Unknown


def _tensor_map(descriptor: Any, described: Any) -> bytes:
    """Has Triton encode a descriptor, and checks that the driver can give it another address."""
    moved = rebaser(descriptor)(Pointer(descriptor.base, _TENSOR_MAP, descriptor.base.dtype))
    own, other = (_encoded(each, described) for each in (descriptor, moved))
    memory = ctypes.create_string_buffer(2 * _TENSOR_MAP)
    copy = ctypes.addressof(memory) + -ctypes.addressof(memory) % _TENSOR_MAP
    ctypes.memmove(copy, other, _TENSOR_MAP)
    _libcuda().cuTensorMapReplaceAddress(c_void_p(copy), c_void_p(descriptor.base.data_ptr()))
    if ctypes.string_at(copy, _TENSOR_MAP) != own:
        raise _Unknown
    return own


def _encoded(descriptor: Any, described: Any) -> bytes:
    from triton.backends.nvidia import driver as nvidia

    if not hasattr(nvidia, "PyCUtensorMap"):
        raise _Unknown
    # From Triton 3.8 it also takes the launch's other arguments, which only AMD's backend reads.
    unread = [None] * (nvidia.make_tensordesc_arg.__code__.co_argcount - 2)
    encoded = nvidia.make_tensordesc_arg(descriptor, described, *unread)[0]
    if type(encoded).__basicsize__ != 2 * _TENSOR_MAP:  # a header, padded, and then the map
        raise _Unknown
    return ctypes.string_at(id(encoded) + _TENSOR_MAP, _TENSOR_MAP)
