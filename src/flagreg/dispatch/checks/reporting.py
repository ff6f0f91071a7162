"""The moments at which a bad value is raised: whenever the host has waited for the device."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import ops, waiting
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kernel, Kwargs, Op, Step
from flagreg.dispatch.checks import faults
from flagreg.dispatch.operands import finder
from flagreg.dispatch.replay.cache import ReplayCache


def _copies_to_host(args: Args, kwargs: Kwargs) -> bool:
    is_blocking = len(args) < 3 or not args[2]
    return bool(args[0].is_cpu and is_blocking and isinstance(args[1], Tensor))


def _moves_to_host(args: Args, kwargs: Kwargs) -> bool:
    device = kwargs.get("device")
    return device is not None and device.type == "cpu" and not kwargs.get("non_blocking")


_READS: dict[str, Callable[[Args, Kwargs], bool]] = {
    "copy_.default": _copies_to_host,
    "_to_copy.default": _moves_to_host,
    **dict.fromkeys(
        (f"{name}.default" for name in ("_local_scalar_dense", "allclose", "equal", "is_nonzero")),
        lambda args, kwargs: True,
    ),
}
"""The ops that may hand a device's data to the host, and whether a call does."""


def reading_ops(backend: str, routed: Collection[str]) -> list[Op]:
    """Those that must be watched. With no kernel of its own, one ends in a copy or another."""
    found = map(ops.op, _READS)
    return [op for op in found if op.key in (*routed, "copy_.default") or op.has_kernel(backend)]


def after_reads(op: Op, kernel: Kernel, replay: ReplayCache | None, *, with_keyset: bool) -> Kernel:
    """Wraps a registered kernel. The compiled route still takes the calls that read nothing."""
    reads, skipped, operands = _READS[op.key], int(with_keyset), finder(op.arguments)

    def read(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        result = kernel(*args, **kwargs)
        faults.raise_pending(
            next((t.device.index for t in operands(args[skipped:], kwargs) if not t.is_cpu), None)
        )
        return result

    step: Step = replay.left_to_python(op, read) if replay else read

    def run(*args: Any, **kwargs: Any) -> Any:
        if reads(args[skipped:], kwargs):
            return step(None, args, kwargs)
        return kernel(*args, **kwargs)

    return run


def after_waits(host: Any, changes: Changes) -> None:
    """Wraps the functions that wait for a device, a stream or an event."""

    def reporting(wait: Kernel) -> Kernel:
        @wraps(wait)
        def synchronize(*args: Any, **kwargs: Any) -> Any:
            result = wait(*args, **kwargs)
            faults.raise_pending(_index_of(*args, *kwargs.values()))
            return result

        return synchronize

    waiting.wrap_each(host, reporting, changes)


def _index_of(awaited: Any = None, *others: Any) -> int | None:
    """That of a device, however it is spelt, or of a stream or an event. None is the current."""
    device = getattr(awaited, "device", awaited)
    if isinstance(device, str | torch.device):
        return torch.device(device).index
    return device if isinstance(device, int) and device >= 0 else None
