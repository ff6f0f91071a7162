"""The traces of one activation, and the wrappers that look a call up among them."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import cuda_launch, deferred_launchers, flags, torch_runtime
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.compat.symbolic.numbers import Unsupported
from flagreg.compat.symbolic.program import Number
from flagreg.dispatch import signature
from flagreg.dispatch.replay import compiled, tracing
from flagreg.dispatch.replay.compiled import CompiledRoute
from flagreg.dispatch.replay.dry_run import Diverted, DryRun
from flagreg.dispatch.replay.families import Families, Family
from flagreg.dispatch.replay.trace import FAILED, Trace
from flagreg.dispatch.replay.trace_table import TraceTable

_log, _one_at_a_time = logging.getLogger("flagreg.replay"), threading.Lock()


class _Thread(threading.local):
    in_op = False
    """Whether it is in a routed op's Python."""


class ReplayCache:
    """Traces a signature the second time that it comes, when its kernels are compiled and tuned.

    Once a family has had a few new signatures, a dry run looks for a trace that serves many.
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
        self.ops, self.families = TraceTable(capacity), Families(capacity)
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
        self.families.known.clear()

    def paused(self) -> AbstractContextManager[None]:
        """Takes the stock path for a block, in every thread."""
        return (self.compiled or self.ops).paused()

    def diverted(self, op: Op, previous: Step, *, for_any_float: bool) -> Step:
        """Wraps an op's previous kernel, so that the compiled route calls it directly."""
        if (route := self.compiled) is None:
            return previous

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if tracing.is_dry():
                raise Diverted
            if route.take(id(op)) is None:
                return previous(keyset, args, kwargs)
            family, numbers, entry = route.family(op, self.families)
            with self._dry_run(op, family, numbers, args, kwargs) as dry_run:
                if dry_run:
                    route.divert_family(dry_run.guards(entry, keyset))
            result = previous(keyset, args, kwargs)
            route.divert(for_any_float)
            return result

        return run

    def left_to_python(self, op: Op, step: Step) -> Step:
        """Wraps what cannot be replayed, so that the compiled route does not ask again."""
        if (route := self.compiled) is None:
            return step

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if tracing.is_dry():
                tracing.refuse()
            is_asked, result = route.take(id(op)) is not None, step(keyset, args, kwargs)
            if is_asked:
                route.keep(None)
            return result

        return run

    def wrap(self, op: Op, kernel: Step) -> Step:
        """Wraps the provider's kernel or a repair, so that its calls are traced and replayed."""
        if self.compiled:
            return self._wrap_compiled(op, kernel, self.compiled)
        name, writes, table = (op.key, kernel), op.mutates, self.ops
        extend, current_device = signature.extend, self._current_device

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if table.is_paused or tracing.is_tracing():  # a tracer has to see every launch
                return kernel(keyset, args, kwargs)
            tensors: list[Tensor] = []
            parts: list[Any] = list(kwargs)
            extend(parts, (*args, *kwargs.values()), tensors, {})
            if writes and len(tensors) > 1:
                parts += signature.shared_storages(tensors)
            setting = *name, current_device(), *flags.current()
            registers: Sequence[Number] = ()
            if (trace := table.traces.get(key := (*setting, *parts))) is None:
                if key in table.traces or signature.OPAQUE in parts:
                    return kernel(keyset, args, kwargs)
                numbers = signature.numbers(op, args, kwargs)
                family = self.families.of((*setting, *signature.family(parts)), numbers)
                if (found := family.find(numbers)) is None:
                    if table.was_seen(key):
                        return self._exact(
                            op, kernel, keyset, args, kwargs, partial(table.keep, key)
                        )
                    how = family, numbers, kernel, family.keep
                    return self._general(op, kernel, keyset, args, kwargs, *how)
                trace, registers = found
            table.replays += 1
            result = trace.replay(tensors, registers)
            return kernel(keyset, args, kwargs) if result is FAILED else result

        return launch

    def _wrap_compiled(self, op: Op, kernel: Step, route: CompiledRoute) -> Step:
        take, tag, thread = route.take, id(op), self._thread

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            before, thread.in_op = thread.in_op, True
            try:
                if (was_seen := take(tag)) is None or tracing.is_tracing():
                    return kernel(keyset, args, kwargs)
                if was_seen:
                    return self._exact(op, kernel, keyset, args, kwargs, route.keep)
                how = *route.family(op, self.families), route.keep_for_family
                return self._general(op, kernel, keyset, args, kwargs, *how)
            finally:
                thread.in_op = before

        return launch

    def _start_tracing(self) -> bool:
        """Takes the lock, if a trace can be made now.

        Under capture a kernel may guess a configuration. A kernel that is being traced may call
        another op, and another thread may be tracing.
        """
        is_blind = self._capturing() or torch_runtime.modes_are_off()
        return not is_blind and _one_at_a_time.acquire(blocking=False)

    def _exact(
        self,
        op: Op,
        kernel: Step,
        keyset: Any,
        args: Args,
        kwargs: Kwargs,
        keep: Callable[[Trace | None], None],
    ) -> Any:
        """Makes a call whose signature has come before, and keeps its trace."""
        if not self._start_tracing():
            return kernel(keyset, args, kwargs)
        try:
            tracer = tracing.Tracer(op, args, kwargs, self._here())
            result, trace = tracer.trace(partial(kernel, keyset, args, kwargs))
        finally:
            _one_at_a_time.release()
        keep(trace)
        return result

    def _general(
        self,
        op: Op,
        kernel: Step,
        keyset: Any,
        args: Args,
        kwargs: Kwargs,
        family: Family,
        numbers: Sequence[Number],
        entry: Step,
        keep: Callable[[Trace], None],
    ) -> Any:
        """Makes a call whose signature is new. A dry run may follow, which starts at `entry`."""
        with self._dry_run(op, family, numbers, args, kwargs) as dry_run:
            if dry_run is None:
                return kernel(keyset, args, kwargs)
            tracer = tracing.Tracer(op, args, kwargs, self._here(), may_tune=False)
            result, trace = tracer.trace(partial(kernel, keyset, args, kwargs))
            keep(dry_run.generalised(trace, entry, keyset))
        return result

    @contextmanager
    def _dry_run(
        self, op: Op, family: Family, numbers: Sequence[Number], args: Args, kwargs: Kwargs
    ) -> Iterator[DryRun | None]:
        """Gives a dry run if one is due. A block that it fails in is left, with no error."""
        if not (family.is_due(numbers) and not torch_runtime.modes() and self._start_tracing()):
            yield None
            return
        family.attempted()
        try:
            yield DryRun(op, args, kwargs, numbers, family.varying, self._here())
            family.succeeded()
        except Unsupported as why:
            _log.debug("no trace of %s serves other sizes: %s", op.key, why, exc_info=True)
        finally:
            _one_at_a_time.release()

    def _here(self) -> torch.device:
        return torch.device(self._device, self._current_device())
