"""The Python route's traces, by signature."""

from collections.abc import Iterator
from contextlib import contextmanager

from flagreg.cache import Cache
from flagreg.dispatch.replay.trace import Trace
from flagreg.dispatch.signature import Key


class TraceTable:
    """The signatures that have come once, and the traces of those that have come again."""

    def __init__(self, capacity: int) -> None:
        self._seen = Cache[int, None](capacity)
        self.traces = Cache[Key, Trace | None](capacity)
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
        self._seen[digest] = None
        return False

    def keep(self, key: Key, trace: Trace | None) -> None:
        self.traces[key] = trace
