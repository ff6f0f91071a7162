"""Builds the function that the dispatcher calls for one op."""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from flagreg.errors import FlagregWarning
from flagreg.runtime import dispatcher, recovery
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op, Previous
from flagreg.runtime.operands import finder
from flagreg.runtime.predicates import Matcher
from flagreg.text import one_line

Around = Callable[[Kernel, Kernel, Args, Kwargs], Any]
"""Takes the calls that would reach FlagGems, along with that kernel and the previous one."""


@dataclass(slots=True)
class Tally:
    """Where one op's calls went."""

    kernel: int = 0
    diverted: int = 0
    fallback: int = 0
    vendored: int = 0
    causes: set[str] = field(default_factory=set)
    """Why calls were diverted."""
    error: str = ""
    """The error behind the first fallback."""
    warned: threading.Lock = field(default_factory=threading.Lock)
    """Taken once, by the thread that gives the warning."""


@dataclass(frozen=True)
class Detour:
    """Calls that a patch takes away from the kernel."""

    match: Matcher
    run: Callable[[Args, Kwargs], Any]


def _unboxed(previous: Previous) -> Kernel:
    return lambda keyset, /, *args, **kwargs: previous(keyset, args, kwargs)


@dataclass(frozen=True)
class Router:
    op: Op
    kernel: Kernel | None
    """FlagGems' function. Without one, the op is registered only for `vendored`."""
    tally: Tally
    excluded: Matcher | None = None
    detours: tuple[Detour, ...] = ()
    fault_messages: tuple[str, ...] = ()
    fall_back: bool = False
    record: bool = False
    vendored: tuple[Callable[[Args, Kwargs], Any], ...] = ()
    """Each runs a call on a vendored kernel, or returns None."""
    around: Around | None = None

    def entries(
        self, dispatch_key: str, extra_keys: tuple[str, ...]
    ) -> Iterator[tuple[str, Kernel, bool]]:
        """What to register: each dispatch key, its function, and whether that takes the key set.

        Read them all before registering any, since they hold on to the kernels that are there now.
        """
        wrapped = self.excluded or self.detours or self.fall_back or self.record or self.vendored
        if wrapped or self.around or self.kernel is None:
            yield dispatch_key, self._route(self.op.previous(dispatch_key)), True
        else:
            yield dispatch_key, self.kernel, False

        # A composite op gets its gradient by decomposing, which a backend kernel turns off. A row
        # that asks for the Autograd key says that its function is differentiable.
        autograd, differentiable = f"Autograd{dispatch_key}", "Autograd" in extra_keys
        if differentiable or self.op.decomposes_at(autograd):
            yield autograd, self._above_autograd(dispatch_key, differentiable=differentiable), True
        for key in extra_keys:
            if key != "Autograd":
                yield key, self._shared(key, dispatch_key), True

    def _route(self, previous: Previous) -> Kernel:
        otherwise = self._to_gems(self.kernel, previous) if self.kernel else _unboxed(previous)
        vendored, tally = self.vendored, self.tally

        def vendored_first(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            for attempt in vendored:
                if (result := attempt(args, kwargs)) is not None:
                    tally.vendored += 1
                    return result
            return otherwise(keyset, *args, **kwargs)

        return vendored_first if vendored else otherwise

    def _to_gems(self, kernel: Kernel, previous: Previous) -> Kernel:
        excluded, detours, tally, around = self.excluded, self.detours, self.tally, self.around
        if around is not None:
            bare = replace(self, excluded=None, detours=(), around=None)._to_gems(kernel, previous)
            as_before = _unboxed(previous)

        def route(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if excluded is not None and (cause := excluded(args, kwargs)):
                tally.diverted += 1
                tally.causes.add(cause)
                return previous(keyset, args, kwargs)
            for detour in detours:
                if cause := detour.match(args, kwargs):
                    tally.diverted += 1
                    tally.causes.add(cause)
                    return detour.run(args, kwargs)
            if around is not None:
                return around(partial(bare, keyset), partial(as_before, keyset), args, kwargs)
            try:
                result = kernel(*args, **kwargs)
            except Exception as caught:
                if not self.fall_back:
                    raise
                error = caught
            else:
                tally.kernel += 1
                return result
            # Outside the handler, so that an error from `previous` reads as it would without us.
            try:
                return self._recover(error, kernel, partial(previous, keyset), args, kwargs)
            finally:
                del error  # its traceback holds this frame, and with it the operands

        return route

    def _recover(
        self, error: Exception, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs
    ) -> Any:
        try:
            if recovery.is_fault(error, self.fault_messages):
                raise error
            if not recovery.wrote_nothing(self.op, kernel, args, kwargs, error):
                raise error
            cause = one_line(f"{type(error).__name__}: {error}", 200)
        finally:
            del error
        # If this raises too, the call was at fault rather than the kernel.
        result = previous(args, kwargs)
        self.tally.fallback += 1
        if self.tally.warned.acquire(blocking=False):
            self.tally.error = cause
            message = f"{self.op.key} fell back, because its FlagGems kernel raised {cause}"
            warnings.warn(message, FlagregWarning, stacklevel=4 if self.vendored else 3)
        return result

    def _above_autograd(self, dispatch_key: str, *, differentiable: bool) -> Kernel:
        previous = self.op.previous(f"Autograd{dispatch_key}")
        route, is_plain = self._route(previous), dispatcher.is_plain(dispatch_key)
        operands, written, tally = finder(self.op.signature), finder(self.op.written), self.tally

        def above_autograd(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_plain(keyset) or (
                not differentiable and dispatcher.needs_gradient(operands(args, kwargs))
            ):
                tally.diverted += 1
                tally.causes.add("a composite op decomposes under autograd, modes and subclasses")
                return previous(keyset, args, kwargs)
            result = route(keyset, *args, **kwargs)
            if not differentiable:
                torch.autograd.graph.increment_version(written(args, kwargs))
            return result

        return above_autograd

    def _shared(self, key: str, dispatch_key: str) -> Kernel:
        """A route for a key such as Conjugate, which other devices' tensors reach too."""
        previous = self.op.previous(key)
        route, backend = self._route(previous), getattr(torch.DispatchKey, dispatch_key)

        def shared(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if keyset.has(backend):
                return route(keyset, *args, **kwargs)
            return previous(keyset, args, kwargs)

        return shared
