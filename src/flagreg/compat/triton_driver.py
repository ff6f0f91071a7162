"""Finds the Triton driver for a device that flagreg has made, and points it at that device."""

import ctypes
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch

_CUDA_MEMORY_TYPE, _CUDA_DEVICE_MEMORY = 2, 2
_CUDA_CAPABILITY = 75, 76
_FLUSHED_BYTES = 2**28


def find(names: Collection[str], address: int, *, has_plugin: bool) -> Any:
    """The driver whose kernels can use an address on the device, or None.

    `names` are what the device and its runtime are called. Another chip's driver may be active, and
    would take the address for one of its own.
    """
    import triton
    from triton.backends import backends

    if own := ("nvidia" if _is_cudas(address) else "amd" if "hip" in names else None):
        return _on_gpu(backends[own].driver())
    for name, backend in backends.items():
        if name in names and backend.driver.is_active():
            return backend.driver()
    with suppress(RuntimeError):  # none is active, or several are
        driver = triton.runtime.driver.active
        if type(driver) not in [backends[name].driver for name in {"amd", "nvidia"} & {*backends}]:
            own_names = {driver.get_current_target().backend}
            if hasattr(driver, "get_active_torch_device"):
                own_names.add(driver.get_active_torch_device().type)
            return driver if has_plugin or not own_names.isdisjoint(names) else None
    return None


def attach(driver: Any, host: Any, stream_handle: Callable[[int], int]) -> None:
    """Makes a driver the active one, and has it launch on a device's current stream."""
    import triton

    def here() -> torch.device:
        return torch.device(host.name, host.current_device())

    driver.get_current_device, driver.set_current_device = host.current_device, host.set_device
    driver.get_current_stream, driver.get_active_torch_device = stream_handle, here
    driver.get_device_interface = lambda: host
    driver.get_empty_cache_for_benchmark = lambda: torch.empty(
        _FLUSHED_BYTES // 4, dtype=torch.int32, device=here()
    )
    triton.runtime.driver.set_active(driver)


def properties(driver: Any, index: int) -> dict[str, Any]:
    """What a driver knows of a device, by the names that `torch.cuda` has for it."""
    describe = getattr(getattr(driver, "utils", None), "get_device_properties", None)
    known, target = describe(index) if describe else {}, driver.get_current_target()
    found = {"warp_size": target.warp_size}
    if target.backend == "cuda":
        found |= {"major": target.arch // 10, "minor": target.arch % 10}
    if "multiprocessor_count" in known:
        found["multi_processor_count"] = known["multiprocessor_count"]
    return found


def _is_cudas(address: int) -> bool:
    with suppress(OSError):
        kind = ctypes.c_uint()
        ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
        failed = ask(ctypes.byref(kind), _CUDA_MEMORY_TYPE, ctypes.c_uint64(address))
        return not failed and kind.value == _CUDA_DEVICE_MEMORY
    return False


def _on_gpu(driver: Any) -> Any:
    """Keeps NVIDIA's driver from asking `torch.cuda`, which a CPU build lacks."""

    def attribute(which: int, index: int) -> int:
        value = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), which, index)
        return value.value

    driver.get_device_capability = lambda index: [attribute(n, index) for n in _CUDA_CAPABILITY]
    return driver
