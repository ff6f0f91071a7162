"""Triton drivers for the simulated device: a plain one, and a model of Enflame's."""

import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from flagreg.compat import modules, triton_ir
from flagreg.manifest.models import Device
from flagreg.sim import extensions
from flagreg.sim.faults import DeviceFault
from flagreg.sim.host import Host

_PROPERTIES = {"multiprocessor_count": 2, "max_shared_mem": 64 * 2**20, "max_num_regs": 65536}
_PROPERTIES |= {"cluster_num": 1, "core_num_per_cluster": 4, "max_nram_size": 2**19}  # Cambricon's
_FLUSH_BYTES = 256 * 2**20


class _Driver:
    """What the two drivers share."""

    host: Host
    benchmarker: Any
    get_current_device: Any
    utils = extensions.stand_in(
        "triton.runtime.driver.active.utils",
        SimpleNamespace(get_device_properties=lambda device: {"warpSize": 32, **_PROPERTIES}),
    )

    def get_benchmarker(self) -> Any:
        return self.benchmarker

    def clear_cache(self, cache: torch.Tensor) -> None:
        """Checks the buffer's device. On a GCU, flushing another device's memory is fatal."""
        current = torch.device(self.host.name, self.host.current_device())
        if cache.device != current:
            raise DeviceFault(f"the simulator refuses to flush {cache.device} from {current}")


class _PlainDriver(_Driver):
    def __init__(self, host: Host, arch: str | None) -> None:
        self.host, self.get_current_device, self._arch = host, host.current_device, arch or ""

    def get_current_stream(self, device: int) -> int:
        return self.host.current_stream(device).number

    def get_current_target(self) -> Any:
        if self._arch.startswith("gfx"):
            return triton_ir.target_of(self._arch)
        major, minor = self.host.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device(self.host.name, self.host.current_device())

    def get_device_interface(self) -> Host:
        return self.host

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, device=self.get_active_torch_device())


def _enflame_plugin(name: str, simulated: Host) -> Any:
    """Installs modules with the names, structure and quirks of Enflame's plugin.

    They follow FlagTree's `third_party/enflame/backend`.
    """
    toolkit, backend, driver = (
        _module(f"{name}.{part}") for part in ("toolkit", "backend", "driver")
    )
    toolkit.device_name = backend.device_name = "gcu"

    def gcu() -> Any:
        return torch.gcu  # type: ignore[attr-defined]

    class GCUDriver:
        __module__, __qualname__ = backend.__name__, "GCUDriver"

        def __init__(self) -> None:
            self.get_current_stream: Any
            self.get_current_device: Any
            self.arch = os.environ.get("COMPILE_ARCH")
            if self.arch:
                self.get_current_stream = self.get_current_device = lambda index=0: 0
                return
            self.get_current_stream = lambda index: gcu().current_stream(index).gcu_stream
            self.get_current_device = lambda: (
                torch.device(backend.device_name, gcu().current_device()).index
            )

        def get_arch(self) -> str:
            if not self.arch:
                self.get_current_device()  # the device that it would query
            return "dtu-enflame-tops--gcu300"

    class _GCUDriver(_Driver):
        """A singleton, whose constructor runs again on every call."""

        __module__, __qualname__ = driver.__name__, "_GCUDriver"
        host = simulated
        instance: "_GCUDriver"

        def __new__(cls) -> "_GCUDriver":
            if not hasattr(cls, "instance"):
                cls.instance = super().__new__(cls)
            return cls.instance

        def __init__(self) -> None:
            self._driver = GCUDriver()
            self.get_current_stream = self._driver.get_current_stream
            self.get_current_device = self._driver.get_current_device

        def get_arch(self) -> str:
            return self._driver.get_arch()

        def get_current_target(self) -> Any:
            return GPUTarget("gcu", self.get_arch(), 12)

        def get_active_torch_device(self) -> torch.device:
            return torch.device("gcu", self.get_current_device())

        def get_device_interface(self) -> Any:
            return gcu()

        def get_empty_cache_for_benchmark(self) -> torch.Tensor:
            return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="gcu")

    backend.GCUDriver, driver._GCUDriver = GCUDriver, _GCUDriver
    return _GCUDriver()


def _module(name: str) -> Any:
    """A new, empty module, with any parents that do not exist."""
    module = sys.modules[name] = modules.blank(name)
    parent, _, child = name.rpartition(".")
    if parent:
        owner: ModuleType = sys.modules.get(parent) or _module(parent)
        setattr(owner, child, module)
    return module


def install(host: Host, benchmarker: Any, device: Device, vendor: str) -> None:
    """Makes a driver active. For Enflame it takes the manifest's first name for the plugin."""
    if vendor == "enflame":
        driver = _enflame_plugin(next(iter(device.plugins), "triton.backends.enflame"), host)
    else:
        driver = _PlainDriver(host, device.arch)
    driver.benchmarker = benchmarker
    triton.runtime.driver.set_active(driver)
