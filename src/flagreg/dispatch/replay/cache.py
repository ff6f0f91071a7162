"""The traces of one activation, and the wrappers that look a call up among them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import cuda_launch, deferred_launchers, flags, torch_runtime
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kernel, Kwargs, Op, Step
from flagreg.dispatch import signature
from flagreg.dispatch.operands import finder
from flagreg.dispatch.replay import compiled, flat, tracing
from flagreg.dispatch.replay.compiled import CompiledRoute
from flagreg.dispatch.replay.flat import FlatTrace
from flagreg.dispatch.replay.trace import FAILED, Trace
from flagreg.dispatch.replay.trace_table import TRACE_COST, TraceTable, run_or_record
from flagreg.dispatch.signature import specialisation


class _Thread(threading.local):
    in_op = False
    """Whether it is in a routed op's Python."""


class ReplayCache:
    """Holds traces of whole ops, and of generated pointwise kernels.

    An op's Python may branch on a number, so its trace is for one value of each.

    A call that has none may still reach one of FlagGems' generated pointwise kernels. Those only
    pass their numbers on, so a trace of theirs serves every learning rate, and often every size.
    """

    def __init__(
        self,
        device: str,
        capacity: int,
        capturing: Callable[[], bool] = bool,
        *,
        compiles: bool = False,
    ) -> None:
        self._device, self._capturing, self._thread = device, capturing, _Thread()
        self._capacity, self.compiles = capacity, compiles
        self._current_device = torch_runtime.device_getter(getattr(torch, device))
        self.ops, self.kernels = TraceTable(capacity), TraceTable(capacity)
        self.compiled: CompiledRoute | None = None
        """If there is one, it takes the place of `ops`."""

    def start_compiled(self, changes: Changes, prebuilt: Path | None) -> None:
        """Has the ops that are wrapped from now on use the compiled route, if it can be built."""
        if self.compiles and (module := compiled.load(prebuilt)):
            how = self._device, self._capacity, self._current_device, self._capturing
            changes.set(self, "compiled", CompiledRoute(module, *how, changes))
            if cuda_launch.driver(self._device):
                deferred_launchers.install(changes, lambda: self._thread.in_op)

    def clear(self) -> None:
        (self.compiled or self.ops).clear()
        self.kernels.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Takes the stock path for a block, in every thread."""
        with (self.compiled or self.ops).paused(), self.kernels.paused():
            yield

    def diverted(self, op: Op, previous: Step, *, for_any_float: bool) -> Step:
        """Wraps an op's previous kernel, so that the compiled route calls it directly."""
        route = self.compiled
        return route.answering(op, previous, route.divert, for_any_float) if route else previous

    def left_to_python(self, op: Op, step: Step) -> Step:
        """Wraps what cannot be replayed, so that the compiled route does not ask again."""
        route = self.compiled
        return route.answering(op, step, route.keep, None) if route else step

    def wrap(self, op: Op, kernel: Step) -> Step:
        """Wraps the provider's kernel or a repair, so that its calls are traced and replayed."""
        has_out = any(argument.is_out for argument in op.arguments)
        if self.compiled:
            return self._wrap_compiled(op, kernel, self.compiled, has_out)
        name, writes, table = (op.key, kernel), op.mutates, self.ops
        extend, current_device, written = signature.extend, self._current_device, finder(op.written)

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if tracing.launches() is not None:  # a repair is being traced, and has to see this
                return kernel(keyset, args, kwargs)
            tensors: list[Tensor] = []
            addresses: list[int] = []
            parts = [*name, current_device(), *flags.current()]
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
                record = partial(self._trace, call, tensors, written(args, kwargs), has_out)
                return table.miss(key, partial(self._run_op, call), record)
            table.replays += 1
            result = trace.replay(tensors)
            return kernel(keyset, args, kwargs) if result is FAILED else result

        return launch

    def _wrap_compiled(self, op: Op, kernel: Step, route: CompiledRoute, has_out: bool) -> Step:
        take, tag, operands = route.take, id(op), finder(op.arguments)
        written = finder(op.written)

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            # Only a signature that was seen before pays for more than this.
            if not (lost := take(tag)) or self._capturing() or tracing.launches() is not None:
                result, loss = self._run_op(kernel, keyset, args, kwargs)
                if lost == 0:
                    route.lose(loss)
                return result
            call = partial(kernel, keyset, args, kwargs)
            record = partial(
                self._trace, call, operands(args, kwargs), written(args, kwargs), has_out
            )
            return run_or_record(lost, partial(self._run_op, call), record, route.lose, route.keep)

        return launch

    def wrap_pointwise(self, stock: Kernel, most_programs: Callable[[Any], int]) -> Kernel:
        """Wraps what takes a generated kernel, its inputs by position and its outputs by name.

        `most_programs` gives the largest grid in which each program of a kernel takes one tile.
        """
        thread, table = self._thread, self.kernels
        extend, default_dtype = signature.extend, torch.get_default_dtype
        current_device = self._current_device

        @wraps(stock)
        def launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not thread.in_op or tracing.launches() is not None:  # a tracer sees no replay
                return stock(function, *args, **kwargs)
            tensors: list[Tensor] = []
            parts = [function, current_device(), default_dtype(), *kwargs]
            extend(parts, (*map(specialisation, args), *kwargs.values()), tensors, [])
            key = tuple(parts)
            # Where no trace can serve every size, each size has its own.
            if (shared := flat.key(key, tensors)) and table.traces.get(shared, True):
                key = shared
            if (trace := table.traces.get(key)) is None:
                call = partial(stock, function, *args, **kwargs)
                if self._capturing():
                    return call()

                def record() -> tuple[Any, Trace | FlatTrace | None]:
                    result, made = self._trace(call, tensors, tensors, True, args)
                    if key is not shared:
                        return result, made
                    return result, flat.generalised(made, tensors[0], most_programs(function))

                return table.miss(key, lambda: (call(), TRACE_COST), record)
            table.replays += 1
            result = trace.replay(tensors, args)
            return stock(function, *args, **kwargs) if result is FAILED else result

        return launch

    def _run_op(self, call: Kernel, *args: Any) -> tuple[Any, int]:
        thread, replays = self._thread, self.kernels.replays
        before, thread.in_op = thread.in_op, True
        try:
            return call(*args), TRACE_COST if self.kernels.replays == replays else 1
        finally:
            thread.in_op = before

    def _trace(
        self,
        call: Kernel,
        tensors: list[Tensor],
        written: list[Tensor],
        has_out: bool,
        inputs: Args = (),
    ) -> tuple[Any, Trace | None]:
        device = torch.device(self._device, self._current_device())
        numbers = {
            at: value for at, value in enumerate(inputs) if specialisation(value) is not value
        }
        return tracing.trace(call, tensors, written, numbers, device, has_out=has_out)
