"""Registers Python kernels with the dispatcher, and removes them safely."""

import warnings
from typing import Any

import torch

from flagreg.compat import backports
from flagreg.compat.ops import Kernel, Op
from flagreg.compat.torch_runtime import untraced

# The dispatcher holds no reference to a kernel while it runs, or while its thread waits for the
# GIL. So no moment is provably safe for freeing one, and a handle to each is kept for good.
_kept: list[Any] = []
# Older releases say that every Python kernel is from /dev/null. A line that no file has marks ours.
_LINE = 1_000_000_007


class _Forwarder:
    """Calls a function that can be replaced. As a slot, `__call__` adds no Python frame."""

    __slots__ = ("__call__",)
    __call__: Kernel


class Registrations:
    """Kernels that stay registered until `close`."""

    def __init__(self, namespace: str = "aten") -> None:
        self._library = torch.library.Library(namespace, "IMPL")
        self._library.m = torch._C._dispatch_library("IMPL", namespace, "", __file__, _LINE)
        self._forwarders: list[tuple[_Forwarder, Kernel]] = []
        self._routes: list[Any] = []
        self._ops: list[Op] = []

    def add(
        self, op: Op, dispatch_key: str, kernel: Kernel, *, with_keyset: bool, route: Any = None
    ) -> None:
        """`route` is a compiled one, to go in front of the kernel."""
        forwarder = _Forwarder()
        forwarder.__call__ = untraced(kernel)
        self._forwarders.append((forwarder, op.redispatch if with_keyset else op.dispatch))
        # This is `allow_override=True`, which torch 2.7 lacks.
        torch.library._impls.discard(f"{op.overload.name().replace('::', '/')}/{dispatch_key}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(op.overload, forwarder, dispatch_key, with_keyset=with_keyset)
        _kept.append(backports.get_kernel(op.overload, dispatch_key))
        self._ops.append(op)
        _resolve_again(op)
        if route:
            route.install(f"registered at {__file__}:{_LINE}")
            self._routes.append(route)
            _kept.append(backports.get_kernel(op.overload, dispatch_key))

    def close(self) -> None:
        """Removes the kernels, and frees what they refer to. A late call is dispatched again."""
        while self._routes:
            self._routes.pop().remove()
        self._library._destroy()
        while self._ops:
            _resolve_again(self._ops.pop())
        for forwarder, again in self._forwarders:
            forwarder.__call__ = again
        self._forwarders.clear()


def _resolve_again(op: Op) -> None:
    """The dispatcher that `torch.compile` traces with remembers which kernel each key led to."""
    op.overload._dispatch_cache.clear()


def is_ours(owner: str) -> bool:
    """Whether `Op.owner` names a kernel from `Registrations`."""
    return f":{_LINE} " in owner
