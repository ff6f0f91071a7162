"""What PyTorch and programs expect of a device's module, such as `torch.cuda`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch


class DeviceModule(ModuleType, ABC):
    """The part that follows from a current device and a generator for each."""

    default_generators: Sequence[torch.Generator]

    def __init__(self, name: str) -> None:
        super().__init__(f"torch.{name}")
        self.name = name
        self._initialized = True  # checkpointing saves the generators only if this is true
        self._DeviceGuard = self.device

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def _select(self, index: int) -> None: ...

    def index(self, device: Any = None) -> int:
        """The index that a device argument stands for."""
        if not (device is None or isinstance(device, int)):
            if (device := torch.device(device)).type != self.name:
                raise ValueError(f"expected a {self.name} device, and got {device}")
            device = device.index
        if device is None:
            return self.current_device()
        if not 0 <= device < self.device_count():
            raise RuntimeError(
                f"there are {self.device_count()} devices, so no {self.name}:{device}"
            )
        return int(device)

    def set_device(self, device: Any) -> None:
        """Makes a device current. As for CUDA, a negative index changes nothing."""
        if not (isinstance(device, int) and device < 0):
            self._select(self.index(device))

    @contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def is_available(self) -> bool:
        return True

    def _lazy_init(self) -> None:
        """Without this, torch 2.11 takes the device for unused, and `synchronize` does nothing."""

    def is_initialized(self) -> bool:
        return True

    def init(self) -> None:
        """Does nothing, since the device is ready from the start."""

    def _is_in_bad_fork(self) -> bool:
        return False

    def manual_seed(self, seed: int) -> None:
        self._get_generator(None).manual_seed(seed)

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


class Properties(SimpleNamespace):
    """A device's properties, which vendors read both as attributes and as keys."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)
