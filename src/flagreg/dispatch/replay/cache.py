"""Wraps an op's steps, so that they answer the compiled route's questions with traces."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from flagreg.compat import cuda_launch, deferred_launchers, torch_runtime
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.compat.symbolic.numbers import Unsupported
from flagreg.compat.symbolic.program import Number
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.replay.compiled import CompiledRoute
from flagreg.dispatch.replay.dry_run import Diverted, DryRun
from flagreg.dispatch.replay.families import Families, Family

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
        module: Any,
        device: str,
        capacity: int,
        capturing: Callable[[], bool],
        changes: Changes,
    ) -> None:
        self._device, self._capturing, self._thread = device, capturing, _Thread()
        self._current_device = torch_runtime.device_getter(getattr(torch, device))
        self.families = Families(capacity)
        self.compiled = CompiledRoute(
            module, device, capacity, self._current_device, capturing, changes
        )
        self.paused = self.compiled.paused
        if cuda_launch.driver(device):
            deferred_launchers.install(changes, lambda: self._thread.in_op)

    def clear(self) -> None:
        self.compiled.clear()
        self.families.known.clear()

    def diverted(self, op: Op, previous: Step, *, for_any_float: bool) -> Step:
        """Wraps an op's previous kernel, so that the compiled route calls it directly."""
        route = self.compiled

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
        route = self.compiled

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
        route = self.compiled
        take, tag, thread = route.take, id(op), self._thread

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            before, thread.in_op = thread.in_op, True
            try:
                if (was_seen := take(tag)) is None or tracing.is_tracing():
                    return kernel(keyset, args, kwargs)
                if was_seen:
                    return self._exact(op, kernel, keyset, args, kwargs)
                return self._general(op, kernel, keyset, args, kwargs)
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

    def _exact(self, op: Op, kernel: Step, keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call whose signature has come before, and keeps its trace."""
        if not self._start_tracing():
            return kernel(keyset, args, kwargs)
        try:
            tracer = tracing.Tracer(op, args, kwargs, self._here())
            result, trace = tracer.trace(partial(kernel, keyset, args, kwargs))
        finally:
            _one_at_a_time.release()
        self.compiled.keep(trace)
        return result

    def _general(self, op: Op, kernel: Step, keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call whose signature is new. A dry run may follow, from where it entered."""
        family, numbers, entry = self.compiled.family(op, self.families)
        with self._dry_run(op, family, numbers, args, kwargs) as dry_run:
            if dry_run is None:
                return kernel(keyset, args, kwargs)
            tracer = tracing.Tracer(op, args, kwargs, self._here(), may_tune=False)
            result, trace = tracer.trace(partial(kernel, keyset, args, kwargs))
            self.compiled.keep_for_family(dry_run.generalised(trace, entry, keyset))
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
