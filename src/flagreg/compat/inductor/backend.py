"""Makes a PrivateUse1 device one that Inductor generates Triton kernels for."""

from functools import partial, wraps
from typing import Any

import torch
from torch._dynamo import device_interface
from torch._inductor import config, scheduler, utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.output_code import CompiledFxGraph
from torch.utils import _triton

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.compat.inductor import Policy
from flagreg.compat.inductor.graphs import with_graphs
from flagreg.compat.inductor.kernel import GeneratedKernel

_MANY_CORES = 16


class _Scheduling(TritonScheduling):
    @classmethod
    def get_backend_features(cls, device: torch.device) -> Any:
        """Scans and sorts are left out, since their kernels may wait for one another."""
        kept = ("FOREACH", "INPLACE_BUFFERS", "TUPLE_REDUCTION")
        return type(cls.backend_features)(common.BackendFeature[name] for name in kept)


class _Statements(common.DeviceOpOverrides):
    """What the generated Python says to the device's module."""

    def __init__(self, name: str) -> None:
        self._host = f"torch.{name}"

    def import_get_raw_stream_as(self, name: str) -> str:
        return f"{name} = lambda index: None"  # Triton's driver finds the current stream

    def set_device(self, device_idx: int) -> str:
        return "pass"

    def synchronize(self) -> str:
        return f"{self._host}.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"{self._host}.device({device_idx})"

    def current_stream(self) -> str:
        return f"{self._host}.current_stream()"


def _interface(host: Any) -> type[device_interface.DeviceInterface]:
    def properties(device: Any = None) -> Any:
        index = device.index if isinstance(device, torch.device) else device
        known = getattr(host, "get_device_properties", lambda index: None)(index)
        cores = getattr(known, "multi_processor_count", _MANY_CORES)
        return type("Properties", (), {"multi_processor_count": cores})

    def exchange(index: int) -> int:
        before = int(host.current_device())
        host.set_device(index)
        return before

    names = "current_device", "set_device", "device_count", "is_available", "synchronize"
    functions = {name: getattr(host, name) for name in names}
    functions |= {"get_device_properties": properties, "get_compute_capability": lambda _=None: 0}
    functions |= {"exchange_device": exchange, "maybe_exchange_device": exchange}
    functions |= dict.fromkeys(("is_bf16_supported", "is_triton_capable"), lambda *_, **__: True)
    members = {name: staticmethod(function) for name, function in functions.items()}
    bases = (device_interface.DeviceInterface,)
    return type("Interface", bases, members | {"Worker": type("Worker", (), members)})


def _put(table: dict[str, Any], name: str, value: Any, changes: Changes) -> None:
    if name not in table:
        table[name] = value
        changes.on_undo(lambda: table.pop(name, None))


def register(policy: Policy, changes: Changes) -> bool:
    """Returns False, and changes nothing, if the vendor has registered a backend."""
    name = policy.device.name
    common.init_backend_registration()
    if common.get_scheduling_for_device(name):
        return False
    _put(
        common.device_codegens,
        name,
        common.DeviceCodegen(_Scheduling, PythonWrapperCodegen),
        changes,
    )
    common.get_device_op_overrides("cpu")  # it loads the built-in ones only while it has none
    _put(common.device_op_overrides_dict, name, _Statements(name), changes)
    _put(device_interface.device_interfaces, name, _interface(policy.host), changes)
    _make_the_gpu(name, changes)
    for module in (scheduler, _triton):
        changes.set(module, "has_triton", lambda: True)
    # The driver's target may be one that only the vendor's own Triton has a backend for.
    changes.set(_triton, "triton_hash_with_backend", lambda: modules.version("triton"))
    _launch_through_triton(policy, changes)
    _capture_in_hosts_graphs(policy, changes)
    return True


def _make_the_gpu(name: str, changes: Changes) -> None:
    """Inductor remembers the one kind of GPU that is available, and raises if CUDA is too."""

    def remember(kinds: list[str]) -> None:
        utils.GPU_TYPES[:] = kinds
        utils.get_gpu_type.cache_clear()

    changes.on_undo(partial(remember, others := list(utils.GPU_TYPES)))
    remember([name])
    utils.get_gpu_type()
    utils.GPU_TYPES[:] = dict.fromkeys([*others, name])


def _launch_through_triton(policy: Policy, changes: Changes) -> None:
    """Inductor's own launcher, and its pool of compilers, know only the devices that it does."""
    original = AsyncCompile.triton

    @wraps(original)
    def load(self: Any, name: str, source: str, device_str: str = "cuda") -> Any:
        if f"type={policy.device.name!r}" in source:
            return GeneratedKernel(name, source, policy)
        return original(self, name, source, device_str)

    changes.set(AsyncCompile, "triton", load)
    changes.set(AsyncCompile, "use_process_pool", classmethod(lambda cls: False))


def _capture_in_hosts_graphs(policy: Policy, changes: Changes) -> None:
    original = CompiledFxGraph.post_compile

    @wraps(original)
    def post_compile(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if config.triton.cudagraphs and policy.device.name in self.device_types:
            self.current_callable = with_graphs(self, policy)

    changes.set(CompiledFxGraph, "post_compile", post_compile)
