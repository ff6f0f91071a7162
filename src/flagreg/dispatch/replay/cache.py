"""The traces of one activation, and the wrappers that look a call up among them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime, triton_hooks
from flagreg.compat.ops import Args, Kernel, Kwargs, Op, Step
from flagreg.dispatch import signature
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.replay.trace import Trace
from flagreg.dispatch.replay.trace_table import TRACE_COST, TraceTable
from flagreg.dispatch.signature import specialisation


class _Thread(threading.local):
    in_op = False
    """Whether it is in a routed op's Python, and is not tracing that: tracing cannot see a
    replay."""


class ReplayCache:
    """Holds traces of whole ops, and of generated pointwise kernels.

    An op's Python may branch on a number, so its trace is for one value of each.

    A call that has none may still reach one of FlagGems' generated pointwise kernels. Those only
    pass their numbers on, so that a trace of theirs serves every learning rate.
    """

    def __init__(self, device: str, capacity: int, capturing: Callable[[], bool] = bool) -> None:
        self._device, self._capturing, self._thread = device, capturing, _Thread()
        self._current_device = torch_runtime.device_getter(getattr(torch, device))
        self.ops, self.kernels = TraceTable(capacity), TraceTable(capacity)

    def clear(self) -> None:
        self.ops.clear()
        self.kernels.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Takes the stock path for a block, in every thread."""
        with self.ops.paused(), self.kernels.paused():
            yield

    def wrap(self, op: Op, kernel: Step) -> Step:
        name, writes, table = op.key, op.mutates, self.ops
        has_out = any(argument.is_out for argument in op.arguments)
        extend, default_dtype = signature.extend, torch.get_default_dtype
        current_device, current_stream = self._current_device, triton_hooks.stream_getter()

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            index = current_device()
            tensors: list[Tensor] = []
            addresses: list[int] = []
            parts = [name, index, default_dtype()]
            extend(parts, args, tensors, addresses)
            if kwargs:
                parts += kwargs
                extend(parts, kwargs.values(), tensors, addresses)
            if writes and len(tensors) > 1:
                parts += signature.shared_storages(tensors)
            if (trace := table.traces.get(key := tuple(parts))) is None:
                call = partial(kernel, keyset, args, kwargs)
                if self._capturing():  # it may guess a configuration, or use another kernel
                    return call()
                record = partial(self._trace, call, tensors, index, has_out)
                return table.miss(key, partial(self._run_op, call), record)
            table.replays += 1
            return trace.replay(tensors, current_stream(index))

        return launch

    def wrap_pointwise(self, stock: Kernel) -> Kernel:
        """Wraps what takes a generated kernel, its inputs by position and its outputs by name."""
        thread, table = self._thread, self.kernels
        extend, default_dtype = signature.extend, torch.get_default_dtype
        current_device, current_stream = self._current_device, triton_hooks.stream_getter()

        @wraps(stock)
        def launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not thread.in_op:
                return stock(function, *args, **kwargs)
            index = current_device()
            tensors: list[Tensor] = []
            parts = [function, index, default_dtype(), *kwargs]
            extend(parts, (*map(specialisation, args), *kwargs.values()), tensors, [])
            if (trace := table.traces.get(key := tuple(parts))) is None:
                call = partial(stock, function, *args, **kwargs)
                record = partial(self._trace, call, tensors, index, True, args)
                return table.miss(key, lambda: (call(), TRACE_COST), record)
            table.replays += 1
            return trace.replay(tensors, current_stream(index), args)

        return launch

    def _run_op(self, call: Kernel) -> tuple[Any, int]:
        thread, replays = self._thread, self.kernels.replays
        before, thread.in_op = thread.in_op, True
        try:
            return call(), TRACE_COST if self.kernels.replays == replays else 1
        finally:
            thread.in_op = before

    def _trace(
        self, call: Kernel, tensors: list[Tensor], index: int, has_out: bool, inputs: Args = ()
    ) -> tuple[Any, Trace | None]:
        device, thread = torch.device(self._device, index), self._thread
        numbers = {
            at: value for at, value in enumerate(inputs) if specialisation(value) is not value
        }
        before, thread.in_op = thread.in_op, False
        try:
            return tracing.trace(call, tensors, numbers, device, has_out=has_out)
        finally:
            thread.in_op = before
