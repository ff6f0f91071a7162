"""Patches for the Triton driver, and for what its autotuner needs from the host."""

import time
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch

from flagreg.compat import modules
from flagreg.compat.changes import Changes, describe
from flagreg.device.accelerator import Accelerator
from flagreg.device.patches import plugin
from flagreg.manifest.patches import FlushBuffer, UnpinDevice, WallClockEvent


def wall_clock(host: Any) -> type:
    """An event class that reads the clock once the device is idle."""

    class Event:
        def __init__(self, enable_timing: bool = False, **options: object) -> None:
            self._seconds: float | None = None

        def record(self, stream: object = None) -> None:
            host.synchronize()
            self._seconds = time.perf_counter()

        def elapsed_time(self, end: "Event") -> float:
            if self._seconds is None or end._seconds is None:
                raise RuntimeError("both events must be recorded before they are compared")
            # Triton divides by this.
            return max((end._seconds - self._seconds) * 1e3, 1e-6)

        def query(self) -> bool:
            return True

        def synchronize(self) -> None:
            """Does nothing, since `record` has waited already."""

        def wait(self, stream: object = None) -> None:
            """Does nothing, since `record` has waited already."""

    return Event


def wall_clock_event(spec: WallClockEvent, accelerator: Accelerator, changes: Changes) -> None:
    host = accelerator.host
    if not hasattr(host, "synchronize"):
        raise modules.missing(f"torch.{accelerator.device.name}.synchronize")
    try:
        host.Event(enable_timing=True)
    except Exception:  # a stub may raise anything
        changes.set(host, "Event", wall_clock(host), "a wall-clock event")


def flush_buffer(spec: FlushBuffer, accelerator: Accelerator, changes: Changes) -> None:
    name, host = accelerator.device.name, accelerator.host

    def allocate(self: object) -> torch.Tensor:
        device = torch.device(name, host.current_device())
        return torch.empty(max(spec.size // 4, 1), dtype=torch.int32, device=device)

    method = "get_empty_cache_for_benchmark"
    for driver in plugin.classes(accelerator.device, spec.driver, method):
        changes.set(driver, method, allocate, "allocates on the current device")


def unpin_device(spec: UnpinDevice, accelerator: Accelerator, changes: Changes) -> None:
    host, handle = accelerator.host, spec.stream
    drivers = tuple(
        cls for target in spec.drivers for cls in plugin.classes(accelerator.device, target)
    )

    def current_device(self: object, *index: object) -> Any:
        return host.current_device()

    def current_stream(self: object, index: int | None = None) -> Any:
        return getattr(host.current_stream(index), str(handle))

    _unpin(drivers, "get_current_device", current_device, changes)
    if handle:
        if not hasattr(host, "current_stream"):
            raise modules.missing(f"torch.{accelerator.device.name}.current_stream")
        _unpin(drivers, "get_current_stream", current_stream, changes)


def _unpin(drivers: tuple[Any, ...], method: str, ask_host: Any, changes: Changes) -> None:
    """Gives classes a method, and drops the attribute that their constructors hide it with."""
    pins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def unpin(instance: Any) -> None:
        """Drops the attribute from a driver, and from the drivers that it wraps."""
        if pin := vars(instance).pop(method, None):
            # A wrapper copies its inner driver's attribute, which by now is our method.
            copied = getattr(pin, "__func__", None) is ask_host
            pins[instance] = pins.get(pin.__self__, pin) if copied else pin
        for value in vars(instance).values():
            if isinstance(value, drivers) and method in vars(value):
                unpin(value)

    def repin() -> None:
        for instance, pin in pins.items():
            setattr(instance, method, pin)

    def wrap(construct: Any) -> Any:
        @wraps(construct)
        def unpinned(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            unpin(self)

        return unpinned

    for driver in drivers:
        changes.set(driver, method, ask_host, "asks the host")
        changes.set(driver, "__init__", wrap(driver.__init__), f"drops the instance's {method}")
        changes.note(f"{describe(driver, method)}: dropped from instances", repin)
        for singleton in [value for value in vars(driver).values() if isinstance(value, drivers)]:
            unpin(singleton)
