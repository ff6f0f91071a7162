"""`torch.flagos`: the simulated device's module, a small counterpart of `torch.cuda`."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from flagreg.device.patches.driver import wall_clock
from flagreg.sim import generators, graphs

DEVICES = 2


def _unbuildable_event(**options: object) -> None:
    raise RuntimeError("this host's Event cannot be built without CUDA")


class Host(ModuleType):
    """The device's module."""

    has_convolution = True
    _generator: type[generators.Mersenne] = generators.Philox

    def __init__(self, name: str, capability: tuple[int, int]) -> None:
        super().__init__(f"torch.{name}")
        self.name, self._capability = name, capability
        self._thread = threading.local()
        self._initialized = True  # checkpointing saves the generators only if this is true
        self.default_generators = tuple(map(self.Generator, range(DEVICES)))
        self.Event: Any = wall_clock(self)
        self._DeviceGuard = self.device
        self.Stream = graphs.Stream
        self.CUDAGraph, self.graph = graphs.Graph, graphs.capturing

    def packed_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that the real host stores in a layout which a Triton kernel would misread."""
        return ()

    def index(self, device: Any = None) -> int:
        """The index that a device argument stands for."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is None:
            return self.current_device()
        if not 0 <= index < DEVICES:
            raise RuntimeError(f"the simulator has {DEVICES} devices, so no {self.name}:{index}")
        return index

    def current_device(self) -> int:
        return getattr(self._thread, "index", 0)

    def set_device(self, device: Any) -> None:
        """Makes a device current. As for CUDA, a negative index changes nothing."""
        if not (isinstance(device, int) and device < 0):
            self._thread.index = self.index(device)

    @contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def device_count(self) -> int:
        return DEVICES

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def init(self) -> None:
        """Does nothing, since the device is ready from the start."""

    def empty_cache(self) -> None:
        """Does nothing, since memory is freed with its tensor."""

    def _is_in_bad_fork(self) -> bool:
        return False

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

    def manual_seed(self, seed: int) -> None:
        self.default_generators[self.current_device()].manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def seed(self) -> None:
        self._get_generator(None).seed()

    def seed_all(self) -> None:
        self.manual_seed_all(self._get_generator(None).seed())

    def initial_seed(self) -> int:
        return self._get_generator(None).initial_seed()

    def _get_generator(self, device: Any) -> torch.Generator:
        return self.default_generators[self.index(device)]

    def get_rng_state(self, device: Any = None) -> Any:
        return self._get_generator(device).get_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        self._get_generator(device).set_state(state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.default_generators]

    def set_rng_state_all(self, states: Iterable[torch.Tensor]) -> None:
        for index, state in enumerate(states):
            self.set_rng_state(state, index)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device: Any = None) -> str:
        return "flagreg simulator"

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._capability

    def get_device_properties(self, device: Any = None) -> "_Properties":
        return _Properties(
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


class _Properties(SimpleNamespace):
    """A device's properties, which vendors read both as attributes and as keys."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)
