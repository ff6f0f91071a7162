"""The recipes of one activation, and the functions that look a call up among them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from flagreg.runtime import dispatcher, triton_hooks
from flagreg.runtime.dispatcher import Args, Kernel, Op
from flagreg.runtime.fast_launch import signature, tracing
from flagreg.runtime.fast_launch.recipe import Recipe
from flagreg.runtime.fast_launch.table import PRICE, Table


class _Thread(threading.local):
    in_op = False
    """Whether it is in a routed op's Python, and is not tracing that: a trace cannot see a recipe
    being followed."""


class Cache:
    """An op's Python may branch on a number, so its recipe is for one value of each.

    A call that has none may still reach one of FlagGems' generated pointwise kernels. Those only
    pass their numbers on, so that a recipe of theirs serves every learning rate.
    """

    def __init__(self, device: str, capacity: int) -> None:
        self._device, self._thread = device, _Thread()
        self.ops, self.kernels = Table(capacity), Table(capacity)

    def clear(self) -> None:
        self.ops.clear()
        self.kernels.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a block, in every thread, take the stock path."""
        with self.ops.paused(), self.kernels.paused():
            yield

    def wrap(self, op: Op, kernel: Kernel) -> Kernel:
        if torch.Tag.nondeterministic_seeded in op.overload.tags:  # each launch has a new offset
            return kernel
        name, writes, table = op.key, op.mutates, self.ops
        has_out = any(argument.is_out for argument in op.signature)
        extend, default_dtype = signature.extend, torch.get_default_dtype
        current_device = dispatcher.device_getter(getattr(torch, self._device))
        current_stream = triton_hooks.stream_getter()

        def launch(*args: Any, **kwargs: Any) -> Any:
            index = current_device()
            tensors: list[Tensor] = []
            addresses: list[int] = []
            parts = [name, index, default_dtype()]
            try:
                extend(parts, args, tensors, addresses)
                if kwargs:
                    parts += kwargs
                    extend(parts, kwargs.values(), tensors, addresses)
            except signature.Unusual:
                pass
            else:
                if writes and len(tensors) > 1:
                    parts += signature.sharing(tensors)
                if (recipe := table.recipes.get(key := tuple(parts))) is None:
                    call = partial(kernel, *args, **kwargs)
                    trace = partial(self._trace, call, tensors, index, has_out)
                    return table.miss(key, partial(self._run_op, call), trace)
                table.followed += 1
                return recipe.follow(tensors, current_stream(index))
            return kernel(*args, **kwargs)

        return launch

    def wrap_pointwise(self, stock: Kernel) -> Kernel:
        """`stock` takes a generated kernel, its inputs by position and its outputs by name."""
        thread, table = self._thread, self.kernels
        extend, blur, default_dtype = signature.extend, signature.blur, torch.get_default_dtype
        current_device = dispatcher.device_getter(getattr(torch, self._device))
        current_stream = triton_hooks.stream_getter()

        @wraps(stock)
        def launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not thread.in_op:
                return stock(function, *args, **kwargs)
            index = current_device()
            tensors: list[Tensor] = []
            parts = [function, index, default_dtype(), *kwargs]
            try:
                extend(parts, (*map(blur, args), *kwargs.values()), tensors, [])
            except signature.Unusual:
                pass
            else:
                if (recipe := table.recipes.get(key := tuple(parts))) is None:
                    call = partial(stock, function, *args, **kwargs)
                    trace = partial(self._trace, call, tensors, index, True, args)
                    return table.miss(key, lambda: (call(), PRICE), trace)
                table.followed += 1
                return recipe.follow(tensors, current_stream(index), args)
            return stock(function, *args, **kwargs)

        return launch

    def _run_op(self, call: Kernel) -> tuple[Any, int]:
        thread, followed = self._thread, self.kernels.followed
        before, thread.in_op = thread.in_op, True
        try:
            return call(), PRICE if self.kernels.followed == followed else 1
        finally:
            thread.in_op = before

    def _trace(
        self, call: Kernel, tensors: list[Tensor], index: int, has_out: bool, inputs: Args = ()
    ) -> tuple[Any, Recipe | None]:
        device, thread = torch.device(self._device, index), self._thread
        numbers = {
            at: value for at, value in enumerate(inputs) if signature.blur(value) is not value
        }
        before, thread.in_op = thread.in_op, False
        try:
            return tracing.trace(call, tensors, numbers, device, has_out=has_out)
        finally:
            thread.in_op = before
