"""`torch.NAME`, for a device that is made from a runtime library."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from flagreg.compat import triton_driver
from flagreg.runtime.module import DeviceModule, Properties


class Host(DeviceModule):
    """A counterpart of `torch.cuda`, with no graphs. `native` is `compat/device/device.cpp`."""

    def __init__(self, name: str, native: Any) -> None:
        super().__init__(name)
        self._native, self.triton_driver = native, None
        vars(self)["current_device"] = native.current_device  # each launch asks, so skip Python
        self.default_generators = tuple(map(native.default_generator, range(self.device_count())))
        self.Stream, self.Event = _stream_class(self, native), _event_class(name)
        self.OutOfMemoryError = torch.OutOfMemoryError
        self._properties = cache(self._describe)

    def device_count(self) -> int:
        return int(self._native.device_count())

    def current_device(self) -> int:
        return int(self._native.current_device())

    def _select(self, index: int) -> None:
        self._native.set_device(index)

    def synchronize(self, device: Any = None) -> None:
        self._native.synchronize(self.index(device))

    def current_stream(self, device: Any = None) -> torch.Stream:
        return self._stream(torch.accelerator.current_stream(self.index(device)).stream_id, device)

    def default_stream(self, device: Any = None) -> torch.Stream:
        return self._stream(0, device)

    def _stream(self, number: int, device: Any) -> torch.Stream:
        kind = torch.accelerator.current_stream().device_type
        found: torch.Stream = self.Stream(
            stream_id=number, device_index=self.index(device), device_type=kind
        )
        return found

    def set_stream(self, stream: torch.Stream | None) -> None:
        if stream is not None:
            torch.accelerator.set_stream(stream)

    @contextmanager
    def stream(self, stream: torch.Stream | None) -> Iterator[None]:
        """Makes a stream and its device current for a block. None changes nothing."""
        device, before = self.current_device(), self.current_stream(stream and stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)
            self.set_device(device)

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        return dict(self._native.memory_stats(self.index(device)))

    def memory_allocated(self, device: Any = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.current"]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.peak"]

    def memory_reserved(self, device: Any = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.current"]

    def max_memory_reserved(self, device: Any = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.peak"]

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._native.reset_peaks(self.index(device))

    def empty_cache(self) -> None:
        self._native.empty_cache()

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        """The free and the total bytes, by the runtime's `MemGetInfo`."""
        free, total = self._native.free_and_total(self.index(device))
        return free, total

    def get_device_name(self, device: Any = None) -> str:
        return self.name

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def get_device_properties(self, device: Any = None) -> Properties:
        return self._properties(self.index(device))

    def _describe(self, index: int) -> Properties:
        found: dict[str, Any] = {"name": self.name, "major": 0, "minor": 0, "total_memory": 0}
        with suppress(NotImplementedError):
            found["total_memory"] = self.mem_get_info(index)[1]
        with self.device(index):
            found |= (
                triton_driver.properties(self.triton_driver, index) if self.triton_driver else {}
            )
        return Properties(**found)


def _stream_class(host: Host, native: Any) -> Any:
    class Stream(torch.Stream):
        def __new__(cls, device: Any = None, priority: int = 0, **known: Any) -> Any:
            place = torch.device(host.name, host.index(device))
            return super().__new__(cls, **(known or {"device": place, "priority": priority}))

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            """`__new__` has made it."""

    # Vendors' software reads a handle as `cuda_stream`, under their own name.
    handle = property(lambda stream: native.stream_handle(stream.device_index, stream.stream_id))
    setattr(Stream, f"{host.name}_stream", handle)
    return Stream


def _event_class(name: str) -> Any:
    class Kind(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch.Event) and instance.device.type == name

    class Event(torch.Event, metaclass=Kind):
        """It makes a plain `torch.Event`, since `Stream.record_event` takes no subclass."""

        def __new__(
            cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
        ) -> Any:
            if interprocess:
                raise NotImplementedError(f"a {name} event cannot be shared between processes")
            return torch.Event(name, enable_timing=enable_timing, blocking=blocking)

    return Event
