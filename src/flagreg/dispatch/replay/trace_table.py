"""Traces by signature, and the rule for when a signature is worth tracing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flagreg.compat import torch_runtime
from flagreg.dispatch.replay.trace import Trace
from flagreg.dispatch.signature import OPAQUE, Key

TRACE_COST = 16
"""An estimate of what a trace costs, in calls that only a pointwise kernel's trace speeds up. One
call on the stock path is taken to lose as much."""

_tracing = threading.Lock()


class TraceTable:
    """Traces a signature once its untraced calls have cost as much, and never the first time.

    So its kernels are compiled and tuned by then, and signatures that never repeat cost little and
    cannot push out the rest. Each dict is emptied when it is full. Every use of one is a single
    step, so none has a lock.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._losses: dict[int, int] = {}
        self.traces: dict[Key, Trace | None] = {}
        """None for a signature that was traced, and cannot be replayed."""
        self.replays = 0
        """The calls that were replayed."""

    def clear(self) -> None:
        self._losses.clear()
        self.traces.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Neither replays nor traces for a block, in any thread."""
        kept, capacity = self.traces, self._capacity
        self.traces, self._capacity = {}, 0
        try:
            yield
        finally:
            self.traces, self._capacity = kept, capacity

    def miss(
        self,
        key: Key,
        run: Callable[[], tuple[Any, int]],
        record: Callable[[], tuple[Any, Trace | None]],
    ) -> Any:
        """Makes a call that has no trace: with `record`, or with `run`, which returns its cost."""
        if (
            key in self.traces
            or not self._capacity
            or OPAQUE in key
            or torch_runtime.modes_are_off()
        ):
            return run()[0]
        lost = self._losses.get(digest := hash(key), 0)
        # A kernel that is being traced may call another op, and another thread may be tracing.
        if lost < TRACE_COST or not _tracing.acquire(blocking=False):
            result, loss = run()
            self._put(self._losses, digest, lost + loss)
            return result
        try:
            result, trace = record()
        finally:
            _tracing.release()
        self._put(self.traces, key, trace)
        return result

    def _put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if len(table) >= self._capacity and key not in table:
            table.clear()
        table[key] = value
