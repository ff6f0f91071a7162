"""Runs a composite op's kernel, and intercepts the calls that it makes.

Such kernels branch on the device: `dropout` calls `native_dropout` only on an accelerator. So the
kernel is given tensors that claim to be on one, and whose values are on the CPU. No library that a
machine may lack, such as cuDNN or oneDNN, takes part in the choice.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from flagreg.compat import backports
from flagreg.compat.numbers import with_numbers
from flagreg.compat.ops import Args, Kwargs, Op, op_of
from flagreg.compat.torch_runtime import DispatchMode

Handler = Callable[[Op, Args, Kwargs], Any]
"""Makes one call, on the CPU."""

_IMPLICIT = "CompositeImplicitAutograd"
_EXPLICIT = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd")
_CPU = torch.device("cpu")


@cache
def composite_key(op: Op) -> str | None:
    """The dispatch key of the kernel that turns an op into others, if that is all that it has."""
    if op.has_kernel("CPU"):
        return None
    # A view's explicit kernel sets sizes and strides, and calls nothing.
    return next(filter(op.has_kernel, (_IMPLICIT, *(() if op.is_view else _EXPLICIT))), None)


@cache
def accelerator() -> torch.device:
    """Registers the device that tensors claim to be on. A process can do this only once."""
    backports.register_device()
    return torch.device(torch._C._get_privateuse1_backend_name(), 0)


class _OnAccelerator(torch.Tensor):
    on_cpu: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *call: Any) -> Any:
        # The mode takes every call first, except this one, which setting `data` makes.
        return func is torch.ops.aten._has_compatible_shallow_copy_type.default or NotImplemented


def _to_accelerator(value: Any) -> Any:
    if isinstance(value, torch.device):
        return accelerator()
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    tensor = torch.Tensor._make_wrapper_subclass(
        _OnAccelerator,
        value.shape,
        value.stride(),
        value.storage_offset(),
        dtype=value.dtype,
        device=accelerator(),
    )
    tensor.on_cpu = value
    return tensor


def _to_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _CPU
    return value.on_cpu if isinstance(value, _OnAccelerator) else value


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _follow_resize(value: Any) -> None:
    if isinstance(value, _OnAccelerator) and _geometry(value) != _geometry(value.on_cpu):
        value.data = _to_accelerator(value.on_cpu)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """As `tree_map`, which would take most of the time."""
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, v) for v in value)
    return function(value)


class Intercepted(DispatchMode):
    """Gives each aten call to a handler. Enter it below autograd, which would decompose first."""

    def __init__(self, handler: Handler, *, on_accelerator: bool = False) -> None:
        super().__init__()
        self._handler, self._on_accelerator = handler, on_accelerator

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if not self._on_accelerator:
            return self._handler(op_of(func), args, kwargs or {})
        op = op_of(func)
        result = self._handler(op, *_mapped(_to_cpu, (args, kwargs or {})))
        if op.mutates:
            _mapped(_follow_resize, (args, kwargs))
        return _mapped(_to_accelerator, result)


def decompose(
    op: Op, args: Args, kwargs: Kwargs, handler: Handler, *, on_accelerator: bool
) -> None:
    """Runs a composite op on arguments from the CPU, with `handler` making each of its calls."""
    key = composite_key(op)
    assert key is not None
    if on_accelerator:
        args, kwargs = _mapped(_to_accelerator, (args, kwargs))
    with Intercepted(handler, on_accelerator=on_accelerator):
        with_numbers(partial(op.run_kernel, key, *args, **kwargs))
