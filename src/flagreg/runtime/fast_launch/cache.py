"""The recipes of one activation, by call signature."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flagreg.runtime import dispatcher, triton_hooks
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.fast_launch import signature, tracing
from flagreg.runtime.fast_launch.recipe import Recipe

_Key = tuple[Any, ...]
_tracing = threading.Lock()


class Cache:
    """A call is traced the second time that it is seen, when its kernels are compiled and tuned.

    So shapes that never repeat cost little, and cannot push out the recipes of those that do.
    Each table is emptied when it is full. Every use of one is a single step, so none has a lock.
    """

    def __init__(self, device: str, capacity: int) -> None:
        self._device, self._capacity = device, capacity
        self._seen: set[int] = set()
        self._recipes: dict[_Key, Recipe | None] = {}
        self.followed = 0
        """The calls that a recipe has served."""

    def clear(self) -> None:
        self._seen.clear()
        self._recipes.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a block, in every thread, take the stock path."""
        kept, capacity = self._recipes, self._capacity
        self._recipes, self._capacity = {}, 0
        try:
            yield
        finally:
            self._recipes, self._capacity = kept, capacity

    def wrap(self, op: Op, kernel: Kernel) -> Kernel:
        if torch.Tag.nondeterministic_seeded in op.overload.tags:  # each launch has a new offset
            return kernel
        name, writes = op.key, op.mutates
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
                if (recipe := self._recipes.get(key := tuple(parts))) is None:
                    return self._learn(key, op, kernel, args, kwargs, tensors, index)
                self.followed += 1
                return recipe.follow(tensors, current_stream(index))
            return kernel(*args, **kwargs)

        return launch

    def _learn(
        self,
        key: _Key,
        op: Op,
        kernel: Kernel,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        index: int,
    ) -> Any:
        if key in self._recipes or not self._capacity or dispatcher.modes_are_off():
            return kernel(*args, **kwargs)
        # A kernel that is being traced may call another op, and another thread may be tracing.
        if hash(key) not in self._seen or not _tracing.acquire(blocking=False):
            result = kernel(*args, **kwargs)
            if len(self._seen) >= self._capacity:
                self._seen.clear()
            self._seen.add(hash(key))
            return result
        try:
            device = torch.device(self._device, index)
            result, recipe = tracing.trace(op, kernel, args, kwargs, tensors, device)
        finally:
            _tracing.release()
        if len(self._recipes) >= self._capacity:
            self._recipes.clear()
        self._recipes[key] = recipe
        return result
