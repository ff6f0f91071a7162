"""Lets gloo serve a device that it does not know, by staging tensors through the host."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flagreg.compat import ops
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Op, Step
from flagreg.compat.registration import Registrations
from flagreg.compat.torch_runtime import tree_leaves, tree_map

_RECEIVING = ("recv_", "recv_any_source_")
_OPS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "barrier", "send", *_RECEIVING),
)
"""Each takes its results first. Its inputs are next, unless it works in place."""
_GLOO = "gloo"


def stage_through_host(name: str, changes: Changes) -> None:
    """Applies to a PrivateUse1 device. A group with another backend for it is left alone."""
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    _offer_gloo(name, changes)
    changes.on_undo((registered := Registrations("c10d")).close)
    for op in (ops.op_of(getattr(torch.ops.c10d, each).default) for each in _OPS):
        kernel = partial(_route, name, op, op.previous("PrivateUse1"))
        registered.add(op, "PrivateUse1", kernel, with_keyset=True)


def _offer_gloo(name: str, changes: Changes) -> None:
    """Makes gloo the device's default until a vendor registers one, and part of gloo's groups."""
    defaults, register = dist.Backend.default_device_backend_map, dist.Backend.register_backend
    configure = dist.BackendConfig.__init__

    def withdraw() -> None:
        if defaults.get(name) == _GLOO:
            del defaults[name]

    @wraps(register)
    def registering(*args: Any, **kwargs: Any) -> None:
        withdraw()
        try:
            register(*args, **kwargs)
        finally:
            defaults.setdefault(name, _GLOO)

    @wraps(configure)
    def configuring(self: Any, *args: Any, **kwargs: Any) -> None:
        configure(self, *args, **kwargs)
        backends = self.device_backend_map
        if backends.get(name, backends.get("cpu")) == _GLOO:
            self.device_backend_map = dict.fromkeys(("cpu", name), _GLOO) | backends

    if name not in defaults:
        defaults[name] = _GLOO
        changes.on_undo(withdraw)
        changes.set(dist.Backend, "register_backend", staticmethod(registering))
    changes.set(dist.BackendConfig, "__init__", configuring)


def _route(name: str, op: Op, previous: Step, keyset: Any, /, *args: Any) -> Any:
    group = next(each for each in args if isinstance(each, torch.ScriptObject))
    if dist.ProcessGroup.unbox(group)._get_backend(torch.device(name)).name() != _GLOO:
        return previous(keyset, args, {})
    results, has_inputs = tree_leaves(args[0]), not isinstance(args[1], torch.ScriptObject)
    first = tree_map(_blank if has_inputs else _download, args[0])
    returned = op.overload(first, *tree_map(_download, args[1:]))
    work = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)

    def upload() -> None:
        for result, staged in zip(results, tree_leaves(first), strict=True):
            result.data.copy_(staged)  # a collective does not count as a change, for autograd

    # A rank may post a receive before the send that its peer is waiting for.
    if (action := op.overload.name().partition("::")[2]) in _RECEIVING:
        return _receipt(work, upload).boxed()
    if action in ("send", "barrier"):
        return returned
    work.wait()
    upload()
    (future := torch.futures.Future[list[Tensor]]()).set_result(results)
    done = vars(torch._C._distributed_c10d)["_create_work_from_future"](future).boxed()
    return (args[0], done) if isinstance(returned, tuple) else done


def _download(value: Any) -> Any:
    return value.detach().cpu().contiguous() if isinstance(value, Tensor) else value


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


_awaited: set[Any] = set()
"""C++ does not keep the Python half of a `Work` alive."""


def _receipt(work: Any, upload: Callable[[], None]) -> Any:
    class Receipt(dist.Work):
        def wait(self, *timeout: Any, **options: Any) -> bool:
            if self in _awaited:
                work.wait(*timeout, **options)
                upload()
                _awaited.remove(self)
            return True

        def is_completed(self) -> bool:
            return bool(work.is_completed()) and self.wait()

        def _source_rank(self) -> int:
            return int(work._source_rank())

    _awaited.add(receipt := Receipt())
    return receipt
