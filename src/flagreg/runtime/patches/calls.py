"""Patches that act on each routed call."""

from functools import partial
from typing import Any

from flagreg.manifest.patches import CpuArithmetic, DeviceGuard, FastLaunch
from flagreg.runtime import gems
from flagreg.runtime.cpu import run_on_cpu
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.operands import finder
from flagreg.runtime.patches.context import Context, missing
from flagreg.runtime.predicates import torch_dtypes
from flagreg.runtime.router import Detour

# Moving data is no arithmetic, and it is how operands get to the CPU.
_TRANSFERS = ("_to_copy.default", "copy_.default", "_local_scalar_dense.default")


def device_guard(spec: DeviceGuard, context: Context) -> None:
    name, host = context.device.name, context.host
    for method in ("current_device", "set_device"):
        if not hasattr(host, method):
            raise missing(f"torch.{name}.{method}")

    def guard(op: Op, kernel: Kernel) -> Kernel:
        operands = finder(op.signature)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            devices = [*(t.device for t in operands(args, kwargs)), kwargs.get("device")]
            index = next((d.index for d in devices if d is not None and d.type == name), None)
            current = host.current_device()
            if index is None or index == current:
                return kernel(*args, **kwargs)
            host.set_device(index)
            try:
                return kernel(*args, **kwargs)
            finally:
                host.set_device(current)

        return guarded

    context.wrappers.append(guard)
    context.changes.note("every routed op: launches on its operands' device")


def fast_launch(spec: FastLaunch, context: Context) -> None:
    from flagreg.runtime import triton_launch
    from flagreg.runtime.fast_launch import Cache

    if target := triton_launch.missing():
        raise missing(target)
    context.launches = cache = Cache(context.device.name, spec.capacity)
    try:
        gems.bound_launch_caches(context.changes, spec.capacity)
        gems.wrap_pointwise(context.changes, cache.wrap_pointwise)
    except LookupError as error:
        raise missing(error.args[0]) from None
    # A row with further dispatch keys may build its own autograd graph.
    keys = {key for key, row in gems.rows().items() if not row.extra_keys}
    context.wrappers.append(lambda op, kernel: cache.wrap(op, kernel) if op.key in keys else kernel)
    context.changes.note("every routed op: repeats a known call's launches directly", cache.clear)


def cpu_arithmetic(spec: CpuArithmetic, context: Context) -> None:
    dtypes, effect = torch_dtypes(spec.dtypes), f"{' or '.join(spec.dtypes)} data goes to the CPU"

    def detour(op: Op) -> Detour | None:
        if op.is_view or op.key in _TRANSFERS:
            return None
        inputs = [a for a in op.signature if a.is_tensor and not a.is_out]
        data = [a for a in inputs if not a.is_index]
        find = finder(data or inputs or op.signature)
        requested = [op.getter(a) for a in op.signature if a.type == "ScalarType"]

        def match(args: Args, kwargs: Kwargs) -> str | None:
            found = [get(args, kwargs) for get in requested] + [t.dtype for t in find(args, kwargs)]
            return None if dtypes.isdisjoint(found) else effect

        return Detour(match, partial(run_on_cpu, op))

    context.detours.append(detour)
    context.changes.note(f"every routed op: {effect}")
