"""The bounded cache for all that is remembered about calls."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(dict[K, V]):
    """A dict that is emptied when it is full.

    A lookup is a plain dict's, and no use takes more than one step that matters, so it has no lock.
    """

    def __init__(self, capacity: int = 4096) -> None:
        self._capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self._capacity and key not in self:
            self.clear()
        super().__setitem__(key, value)
