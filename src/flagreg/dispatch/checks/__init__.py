"""Refuses the values that PyTorch refuses, such as an index out of range, without synchronising.

In front of a kernel, another one scans the argument. It notes a bad value in the device's record,
and makes a copy that is safe to use. The host looks at the record whenever it waits for the device.
"""

import math
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.compat import torch_runtime, triton_hooks
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.checks import faults, scan, words
from flagreg.dispatch.checks.allowed import Allowed, Describe, describer, division_describer
from flagreg.dispatch.checks.faults import Complaint
from flagreg.dispatch.operands import is_dense
from flagreg.dispatch.replay import tracing
from flagreg.errors import BadValueError, FlagregWarning


class _Thread(threading.local):
    is_scanning = False
    reports: "list[Report] | None" = None
    """What the kernel that is running has found out about its indices."""


_thread = _Thread()


def is_scanning() -> bool:
    """Whether the launches that this thread makes now are a check's, which write no operand."""
    return _thread.is_scanning


class Report(NamedTuple):
    """A flag on the device, which is 0 only if all of some indices lie within bounds."""

    places: Tensor
    low: int
    high: int
    flag: Tensor

    def covers(self, index: Tensor, allowed: Allowed) -> bool:
        own = self.places
        return (
            allowed.low <= self.low <= self.high <= allowed.high
            and torch_runtime.shares_storage(own, index)
            and is_dense(own)
            and is_dense(index)
            and (own.storage_offset(), own.numel()) == (index.storage_offset(), index.numel())
        )


def report_strays(index: Tensor, low: int, high: int, flag: Tensor) -> None:
    """Spares `index` a second reading by the check that follows a `stays-in-bounds` kernel.

    Args:
        flag: an int32 on the device, which a launch has left at 0 only if every element of `index`
            is from `low` to `high`.
    """
    if _thread.reports is not None:
        _thread.reports.append(Report(index, low, high, flag))


@cache
def _defaults(op: Op) -> Kwargs:
    return op.with_defaults({})


class Checks:
    def __init__(self, accelerator: Accelerator, *, enabled: bool = True) -> None:
        self._accelerator, self._enabled, self._compiles = accelerator, enabled, True
        self._programs = min(faults.SLOTS, *(accelerator.device.grid_limits or [faults.SLOTS])[:1])

    def applies(self, op: Op) -> bool:
        return self._describer(op) is not None

    def _describer(self, op: Op) -> Describe | None:
        if not self._enabled:
            return None
        is_cuda = self._accelerator.device.dispatch_key == "CUDA"
        return describer(op.key) or (None if is_cuda else division_describer(op.key))

    def before(self, op: Op, kernel: Step) -> Step:
        """Puts an op's checks in front of a kernel."""
        if not self.applies(op):
            return kernel
        kernel = tracing.launching(kernel)  # the checks' launches do not vouch for it

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            given = op.bind(args, kwargs)
            if (safe := self.sanitised(op, given)) is given:
                return kernel(keyset, args, kwargs)
            values = list(safe.values())
            args, kwargs = tuple(values[: len(args)]), {name: safe[name] for name in kwargs}
            return kernel(keyset, args, kwargs)

        return self.settling(op, run)

    def settling(self, op: Op, step: Step) -> Step:
        """Makes a checked call that fails raise its bad value, if it has one.

        Otherwise a fallback would get that value, or the program a second error for one call.
        """

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            try:
                return step(keyset, args, kwargs)
            except Exception as error:
                if not isinstance(error, BadValueError):
                    faults.raise_pending(wait=True)
                raise

        return run if self.applies(op) else step

    def around(self, op: Op, given: Kwargs, kernel: Callable[[Kwargs], Any]) -> Any:
        """Runs a kernel that no index can mislead, and then checks its indices with no copy."""
        later: list[tuple[Tensor, Allowed]] = []
        safe, before, reports = self.sanitised(op, given, later), _thread.reports, list[Report]()
        _thread.reports = reports
        try:
            result = kernel(safe)
        finally:
            _thread.reports = before
        for index, allowed in later:
            flag = next((each.flag for each in reports if each.covers(index, allowed)), None)
            self._checked(op.key, index, allowed, copies=False, flag=flag)
        return result

    def sanitised(
        self, op: Op, given: Kwargs, later: list[tuple[Tensor, Allowed]] | None = None
    ) -> Kwargs:
        """A call's arguments, with safe copies of those that may hold bad values.

        Indices on the device are added to `later` instead, if that is given.

        Raises:
            BadValueError: a value that the host has at hand is bad.
        """
        if not (describe := self._describer(op)):
            return given
        try:
            ranges = list(describe(call := _defaults(op) | given))
        except IndexError:  # its shapes are at fault, and not its values
            return given
        for allowed in ranges:
            name, item = allowed.argument, allowed.item
            value = call[name] if item is None else call[name][item]
            is_index = allowed.kind == "index" and allowed.complaint and not allowed.total
            if later is not None and is_index and self._can_scan(value, allowed):
                later.append((value, allowed))
            elif (safe := self._checked(op.key, value, allowed)) is not value:
                if item is not None:
                    safe = [*given[name][:item], safe, *given[name][item + 1 :]]
                given = given | {name: safe}
        return given

    def _can_scan(self, value: Any, allowed: Allowed) -> bool:
        if not (self._compiles and _is_checkable(value, allowed)):
            return False
        is_on_device = value.device.type == self._accelerator.device.name
        return is_on_device and allowed.low <= allowed.high and scan.fits(value, allowed)

    def _checked(self, key: str, value: Any, allowed: Allowed, **how: Any) -> Any:
        if isinstance(value, int | float) and (
            value == allowed.but or not allowed.low <= value <= allowed.high
        ):
            _refuse(key, allowed, value)
        if not _is_checkable(value, allowed):
            return value
        if self._can_scan(value, allowed):
            try:
                return self._on_device(key, value, allowed, **how)
            except Exception as error:
                if not triton_hooks.is_compile_error(error):
                    raise
                self._compiles, cause = False, triton_hooks.describe_error(error)
            message = f"checks of indices will synchronise, because their kernel raised {cause}"
            warnings.warn(message, FlagregWarning, stacklevel=2)
        tracing.refuse()
        return _on_host(key, value, allowed)

    def _on_device(self, key: str, tensor: Tensor, allowed: Allowed, **how: Any) -> Tensor:
        _thread.is_scanning = True
        try:
            with self._accelerator.on(tensor.get_device()):
                record = faults.record_of(self._accelerator, tensor.device).tensor
                tracing.hold([record])
                return scan.sanitised(key, tensor, allowed, record, self._programs, **how)
        finally:
            _thread.is_scanning = False


def _is_checkable(value: Any, allowed: Allowed) -> bool:
    if not (isinstance(value, Tensor) and value.layout is torch.strided and value.numel()):
        return False
    is_float = allowed.kind == "float"
    return value.dtype in words.CARRIERS and value.is_floating_point() == is_float


def _on_host(key: str, tensor: Tensor, allowed: Allowed) -> Tensor:
    """Checks a tensor that the kernels cannot, and raises at once."""
    values = tensor.cpu().to(torch.float64 if tensor.is_floating_point() else torch.int64)
    low, high = (words.decode(words.encode(n, values.dtype), values.dtype) for n in allowed[1:3])
    is_good = (values >= low) & (values <= high)
    if allowed.also is not None:
        is_good |= values == allowed.also
    if allowed.but is not None:
        is_good &= values != allowed.but
    if not is_good.all():
        _refuse(key, allowed, values[~is_good][0].item())
        values = values.clamp(low, high)
        tensor = values.to(tensor.device, tensor.dtype)
    if total := allowed.total:
        rows = torch.atleast_1d(values) if total.spread_over is None else values.flatten()
        sums = (rows > 0 if total.counts else rows).sum(-1).flatten()
        scale = (total.spread_over or 1) // (rows.numel() if total.spread_over else 1)
        for found in (scale * each for each in sums.tolist()):
            if not total.low <= found <= total.high:
                raise Complaint(key, total.complaint, torch.int64, False).error(found, total.high)
    if allowed.wraps and not tensor.is_cpu:
        return values.remainder(math.floor(high) + 1).to(tensor.device, tensor.dtype)
    return tensor


def _refuse(key: str, allowed: Allowed, value: float) -> None:
    if allowed.complaint:
        complaint = Complaint(key, allowed.complaint, torch.int64, allowed.kind == "index")
        raise complaint.error(value, allowed.high)
