"""The Python route's traces, by signature."""

from collections.abc import Iterator
from contextlib import contextmanager

from flagreg.dispatch.replay.trace import Trace
from flagreg.dispatch.signature import Key


class TraceTable:
    """Each dict is emptied when it is full. Every use of one is one step, so none has a lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._seen: set[int] = set()
        self.traces: dict[Key, Trace | None] = {}
        """None for a signature that was traced, and cannot be replayed."""
        self.replays = 0
        """The calls that were replayed."""
        self.is_paused = False

    def clear(self) -> None:
        self._seen.clear()
        self.traces.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Neither replays nor traces for a block, in any thread."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def was_seen(self, key: Key) -> bool:
        """Whether a signature has come before. From now on it has."""
        if (digest := hash(key)) in self._seen:
            return True
        if len(self._seen) >= self._capacity:
            self._seen.clear()
        self._seen.add(digest)
        return False

    def keep(self, key: Key, trace: Trace | None) -> None:
        if len(self.traces) >= self._capacity:
            self.traces.clear()
        self.traces[key] = trace
