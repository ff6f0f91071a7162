"""Decides whether a call whose kernel raised may be tried again on another kernel."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from flagreg.compat import triton_hooks, triton_launch
from flagreg.compat.ops import Args, Kwargs, Op, op_of
from flagreg.compat.torch_runtime import AcceleratorError, DispatchMode
from flagreg.dispatch import checks
from flagreg.dispatch.operands import finder
from flagreg.errors import BadValueError
from flagreg.manifest.models import Device

_FAULTS = (MemoryError, torch.OutOfMemoryError, AcceleratorError, BadValueError)
_FAULT_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "illegal memory access",
    "device-side assert",
    "cuda error",
    "hip error",
    "triton error [",
)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes, short of one that the program was already handling."""
    seen = {id(sys.exc_info()[1])} - {id(error)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_fault(error: BaseException, messages: Iterable[str]) -> bool:
    """Whether the device failed or ran out of memory, even if a library wrapped the error."""
    own = [message.lower() for message in messages]

    def shows_fault(cause: BaseException) -> bool:
        markers = own if triton_hooks.is_refused_launch(cause) else (*_FAULT_MESSAGES, *own)
        return isinstance(cause, _FAULTS) or any(each in str(cause).lower() for each in markers)

    return any(map(shows_fault, causes(error)))


class _WouldWrite(BaseException):
    """Stops a dry run. It is no Exception, so that a kernel's own handlers let it through."""


class _WriteDetector(DispatchMode):
    """Stops a kernel just before its first Triton launch, or its first op that writes `targets`."""

    def __init__(self, targets: list[torch.Tensor], device: Device) -> None:
        super().__init__()
        self._device, self._will_be_refused = device, False
        self._storages = {target.untyped_storage() for target in targets}
        self._thread: int | None = threading.get_ident()

    def on_grid(self, launch: triton_launch.Launch) -> None:
        self._will_be_refused = self._device.refuses(launch.grid)

    def on_launch(self, metadata: object) -> None:
        is_harmless = self._will_be_refused or checks.is_scanning()
        if self._thread == threading.get_ident() and not is_harmless:
            raise _WouldWrite

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        written = finder(op_of(func).written)(args, kwargs or {})
        if any(tensor.untyped_storage() in self._storages for tensor in written):
            raise _WouldWrite
        # This op leaves the targets alone, so the launches that it makes are harmless.
        self._thread = None
        try:
            return op_of(func).dispatch(*args, **(kwargs or {}))
        finally:
            self._thread = threading.get_ident()


def wrote_nothing(
    op: Op, args: Args, kwargs: Kwargs, call: Callable[[], object], error: Exception, device: Device
) -> bool:
    """Whether a kernel raised `error` before it could have changed an operand.

    Watching every call would slow those that succeed. So a call that failed gets a dry run, and
    counts as harmless only if it fails in the same way before anything that could write. A launch
    beyond the device's grid limits cannot.
    """
    if not op.mutates:
        return True
    detector = _WriteDetector(finder(op.written)(args, kwargs), device)
    grids = triton_launch.watching(detector.on_grid) if device.grid_limits else nullcontext()
    try:
        with triton_hooks.before_each_launch(detector.on_launch) as watching, grids, detector:
            if watching:
                call()
    except _WouldWrite:
        return False
    except Exception as again:
        return type(again) is type(error) and str(again) == str(error)
    return False
