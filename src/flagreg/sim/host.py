"""`torch.flagos`: the simulated device's module, a small counterpart of `torch.cuda`."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from flagreg.device.patches.driver import wall_clock
from flagreg.runtime.module import DeviceModule, Properties
from flagreg.sim import generators, graphs

DEVICES = 2


def _unbuildable_event(**options: object) -> None:
    raise RuntimeError("this host's Event cannot be built without CUDA")


class Host(DeviceModule):
    """The device's module."""

    has_convolution = True
    _generator: type[generators.Mersenne] = generators.Philox

    def __init__(self, name: str, capability: tuple[int, int]) -> None:
        super().__init__(name)
        self._capability, self._thread = capability, threading.local()
        self.default_generators = tuple(map(self.Generator, range(DEVICES)))
        self.Event: Any = wall_clock(self)
        self.Stream = graphs.Stream
        self.CUDAGraph, self.graph = graphs.Graph, graphs.capturing

    def packed_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that the real host stores in a layout which a Triton kernel would misread."""
        return ()

    def current_device(self) -> int:
        return getattr(self._thread, "index", 0)

    def _select(self, index: int) -> None:
        self._thread.index = index

    def device_count(self) -> int:
        return DEVICES

    def empty_cache(self) -> None:
        """Does nothing, since memory is freed with its tensor."""

    def synchronize(self, device: Any = None) -> None:
        """Fails under capture, and otherwise has nothing to wait for."""
        self.index(device)
        graphs.refuse_under_capture("synchronising")

    def current_stream(self, device: Any = None) -> graphs.Stream:
        return graphs.current_stream()

    def default_stream(self, device: Any = None) -> graphs.Stream:
        return graphs.DEFAULT_STREAM

    def stream(self, stream: graphs.Stream | None) -> AbstractContextManager[None]:
        """Makes a stream current for a block. None keeps the current one."""
        return graphs.on_stream(stream or graphs.current_stream())

    def set_stream(self, stream: Any) -> None:
        """Makes a stream current. A plain `torch.Stream` stands for the default one."""
        graphs.set_stream(stream if isinstance(stream, graphs.Stream) else None)

    def is_current_stream_capturing(self) -> bool:
        return graphs.recording() is not None

    def Generator(self, device: Any = None) -> torch.Generator:
        return self._generator(self.name, self.index(device))

    def get_device_name(self, device: Any = None) -> str:
        return "flagreg simulator"

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._capability

    def get_device_properties(self, device: Any = None) -> Properties:
        return Properties(
            name=self.get_device_name(),
            major=self._capability[0],
            minor=self._capability[1],
            multi_processor_count=2,
            warp_size=32,
            L2_cache_size=2**20,
            total_memory=2**32,
        )


class TorchFl(Host):
    """Torch-FL on a GCU, as it first was: no working `Event`, Philox generator or convolution."""

    has_convolution = False
    _generator = generators.Mersenne

    def __init__(self, name: str, capability: tuple[int, int]) -> None:
        super().__init__(name, capability)
        self.Event = _unbuildable_event


class TorchGcu(Host):
    """Enflame's own plugin, which keeps 64-bit values in 32 bits."""

    def packed_dtypes(self) -> tuple[torch.dtype, ...]:
        has_int64 = os.environ.get("TORCH_GCU_ENABLE_INT64_AND_UINT64") in ("1", "true")
        return torch.float64, torch.complex128, *(() if has_int64 else (torch.int64, torch.uint64))
