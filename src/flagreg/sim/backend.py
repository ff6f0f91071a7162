"""The simulated device as a PrivateUse1 backend. This is the simulator's adapter for torch.

Its memory is the host's, relabelled. It implements allocation, views and copies, and runs every
other op on the CPU.
"""

import ctypes
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import backports, ops
from flagreg.compat.device import VIEWS, register_kernels, with_lazy_bits
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.operands import span
from flagreg.runtime import fallback
from flagreg.sim import autocast, generators, graphs
from flagreg.sim.host import Host

fallback_calls: Counter[str] = Counter()

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# It skips the dispatcher, and so the kernel that `_pinning` makes.
_empty_on_host: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
_libraries: list[torch.library.Library] = []
_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DL_EXT_DEV = 12
_POISONED_BYTES = 2**22


class _DLTensor(ctypes.Structure):
    """The start of DLPack's struct."""

    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int32), ("index", ctypes.c_int32))


def _allocate(nbytes: int, index: int) -> Tensor:
    """Allocates on the device, by exporting a CPU tensor and relabelling its device."""
    memory = _empty_on_host((max(nbytes, 16),), (1,), torch.uint8)
    # Fresh memory reads as NaN, so that a cell which a kernel never wrote cannot look right.
    ctypes.memset(memory.data_ptr(), 0xFF, min(memory.numel(), _POISONED_BYTES))
    capsule = torch._C._to_dlpack(memory)
    header = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    header.type, header.index = _DL_EXT_DEV, index
    return torch._C._from_dlpack(capsule)


def _storage(nbytes: int, index: int) -> torch.UntypedStorage:
    storage = _allocate(nbytes, index).untyped_storage()
    return storage if storage.nbytes() == nbytes else storage[:nbytes]


def _on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory. It is valid only while `tensor` is."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = _empty_on_host((0,), (1,), tensor.dtype)
    alias.set_(memory, tensor.storage_offset(), tensor.size(), tensor.stride())
    return with_lazy_bits(alias, like=tensor)


def _set(tensor: Tensor, storage: Any, offset: int, size: Any, stride: Any = ()) -> Any:
    stride = stride or torch.empty(size, device="meta").stride()
    return _aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, offset, size, stride
    )


def _set_whole(tensor: Tensor, storage: Any) -> Any:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.element_size()])


def _empty_strided(
    host: Host, size: Any, stride: Any, *, dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    torch.empty_strided(size, stride, device="meta")  # raises as any device would
    memory = _allocate(span(size, stride) * dtype.itemsize, host.index(device))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _aten.as_strided.default.redispatch(_CPU, memory.view(dtype), size, stride, 0)


def _empty(host: Host, size: Any, *, memory_format: Any = None, **options: Any) -> Any:
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(host, size, stride, **options)


def _resize(tensor: Tensor, size: Any, *, memory_format: Any = None) -> Any:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset())
    nbytes = (offset + layout.numel()) * tensor.element_size()
    if nbytes > storage.nbytes():
        smaller, storage = storage, _storage(nbytes, tensor.device.index)
        if kept := smaller.nbytes():  # a graph has to replay this copy
            index = tensor.device.index
            _copy_from(*(_set(_allocate(0, index), each, 0, [kept]) for each in (smaller, storage)))
    return _set(tensor, storage, offset, size, layout.stride())


def _copy_from(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    if graph := graphs.recording():
        on_host = [t for t in (target, source) if isinstance(t, Tensor) and t.is_cpu]
        if on_host and not (non_blocking and _is_pinned(on_host[0])):
            graphs.refuse_under_capture("copying to or from the CPU")
        graph.record(_copy_from, source, target)
        return target
    _on_host(target).copy_(_on_host(source) if isinstance(source, Tensor) else source)
    return target


def _fallback(overload: Any, *args: Any, **kwargs: Any) -> Any:
    return _run_on_cpu(ops.op_of(overload), args, kwargs)


def _run_on_cpu(op: Op, args: Args, kwargs: Kwargs) -> Any:
    fallback_calls[op.key] += 1
    if graph := graphs.recording():
        return graph.record_op(op, args, kwargs)
    return generators.run_and_advance(op, args, kwargs)


def _item(tensor: Tensor) -> Any:
    graphs.refuse_under_capture("reading a value")
    return _on_host(tensor).item()


CONVOLUTION = fallback.convolutions(_run_on_cpu)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return tensor.untyped_storage() in _pinned


def _pin(tensor: Tensor, device: Any = None) -> Tensor:
    layout = tensor.shape, tensor.stride()
    pinned = torch.empty_strided(*layout, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor)


def _pinning(overload: Any) -> Any:
    """Wraps an allocation on the CPU. Pinned memory is ordinary memory that is on a list."""
    allocate = backports.get_kernel(overload, "CPU").call_boxed

    def kernel(*args: Any, pin_memory: bool | None = None, **options: Any) -> Any:
        tensor = allocate(_CPU, *args, **options)
        if pin_memory:
            _pinned.add(tensor.untyped_storage())
        return tensor

    return kernel


def _adapt_pinning(aten: torch.library.Library) -> None:
    """Provides pinned memory, whose allocator would have to be in C++."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in (_aten.empty.memory_format, _aten.empty_strided.default):
            aten.impl(overload, _pinning(overload), "CPU")
    aten.impl("_pin_memory", _pin, "CPU")
    aten.impl("is_pinned", _is_pinned, "CPU")
    construct = Tensor.__new__

    # What a Python kernel allocates has its class already, which a subclass cannot then replace.
    @wraps(construct)  # Dynamo checks the signature
    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is Tensor or (args and isinstance(args[0], Tensor)):
            return construct(cls, *args, **kwargs)
        return construct(Tensor, *args, **kwargs).as_subclass(cls)

    Tensor.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _adapt_accelerator(host: Host) -> None:
    """Points `torch.accelerator` at the host. A device guard in Python cannot do that."""

    def exchange(index: int) -> int:
        before = host.current_device()
        host.set_device(index)
        return before

    functions = {
        "getDeviceIndex": host.current_device,
        "setDeviceIndex": host.set_device,
        "exchangeDevice": exchange,
        "maybeExchangeDevice": exchange,
        "synchronizeDevice": host.synchronize,
        "getStream": host.current_stream,
        "setStream": host.set_stream,
        "isAllocatorInitialized": lambda: False,  # so there is no cache, and no statistics
    }
    vars(torch._C).update({f"_accelerator_{name}": each for name, each in functions.items()})


def _adapt_storages(host: Host) -> None:
    """Lets a program build and resize a storage, with no allocator in C++."""
    construct, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def resize_(storage: Any, nbytes: int) -> Any:
        if storage.device.type != host.name:
            return resize(storage, nbytes)
        memory = _storage(nbytes, storage.device.index)
        ctypes.memmove(memory.data_ptr(), storage.data_ptr(), min(nbytes, storage.nbytes()))
        for other in (_storage(0, storage.device.index), memory):
            backports.swap_memory(storage, other)
        return storage

    def new(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return construct(cls, *args, **kwargs)
        if torch.device(device).type != host.name:
            return construct(cls, *args, device=device, **kwargs)  # type: ignore[call-arg]
        return _storage(args[0] if args else 0, host.index(device))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]
    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]


def register(host: Host) -> None:
    backports.register_device(host.name, host)
    kernels: dict[str, Any] = {
        "empty.memory_format": partial(_empty, host),
        "empty_strided.default": partial(_empty_strided, host),
        "resize_.default": _resize,
        "set_.source_Storage": _set_whole,
        "set_.source_Storage_storage_offset": _set,
        "_copy_from.default": _copy_from,
        "_local_scalar_dense.default": _item,
    }
    kernels |= CONVOLUTION if host.has_convolution else {}
    kernels |= {key: partial(ops.op(key).overload.redispatch, _CPU) for key in VIEWS}
    register_kernels(kernels, fallback.recurrent_cells(), _fallback, autocast.kernels(host.name))
    _libraries.append(aten := torch.library.Library("aten", "IMPL"))
    _adapt_pinning(aten)
    _adapt_accelerator(host)
    _adapt_storages(host)
    generators.adapt_torch(host)
