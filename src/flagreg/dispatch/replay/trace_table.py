"""Traces by signature, and the rule for when a signature is worth tracing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from flagreg.compat import torch_runtime
from flagreg.dispatch.signature import OPAQUE, Key

T = TypeVar("T")

TRACE_COST = 16
"""An estimate of what a trace costs, in calls that only a pointwise kernel's trace speeds up. One
call on the stock path is taken to lose as much."""

_tracing = threading.Lock()


def run_or_record(
    lost: int,
    run: Callable[[], tuple[Any, int]],
    record: Callable[[], tuple[Any, T]],
    lose: Callable[[int], None],
    keep: Callable[[T], None],
) -> Any:
    """Traces a signature once its untraced calls have cost as much, and never the first time.

    So its kernels are compiled and tuned by then, and signatures that never repeat cost little and
    cannot push out the rest.
    """
    # A kernel that is being traced may call another op, and another thread may be tracing.
    if lost < TRACE_COST or torch_runtime.modes_are_off() or not _tracing.acquire(blocking=False):
        result, loss = run()
        lose(min(lost + loss, TRACE_COST))
        return result
    try:
        result, trace = record()
    finally:
        _tracing.release()
    keep(trace)
    return result


class TraceTable:
    """Each dict is emptied when it is full. Every use of one is one step, so none has a lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._losses: dict[int, int] = {}
        self.traces: dict[Key, Any] = {}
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
        record: Callable[[], tuple[Any, Any]],
    ) -> Any:
        """Makes a call that has no trace: with `record`, or with `run`, which returns its cost."""
        if key in self.traces or not self._capacity or OPAQUE in key:
            return run()[0]
        lose, keep = (
            partial(self._put, self._losses, hash(key)),
            partial(self._put, self.traces, key),
        )
        return run_or_record(self._losses.get(hash(key), 0), run, record, lose, keep)

    def _put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if len(table) >= self._capacity and key not in table:
            table.clear()
        table[key] = value
