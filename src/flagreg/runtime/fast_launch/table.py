"""Recipes by signature, and the rule for when a signature has earned one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flagreg.runtime import dispatcher
from flagreg.runtime.fast_launch.recipe import Recipe

Key = tuple[Any, ...]
PRICE = 16
"""An estimate of what a trace costs, in calls that only a pointwise kernel's recipe speeds up. One
call on the stock path is taken to lose as much."""

_tracing = threading.Lock()


class Table:
    """A signature is traced once it has lost what that costs, and never the first time.

    So its kernels are compiled and tuned by then, and signatures that never repeat cost little and
    cannot push out the rest. Each dict is emptied when it is full. Every use of one is a single
    step, so none has a lock.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._losses: dict[int, int] = {}
        self.recipes: dict[Key, Recipe | None] = {}
        """None for a signature that was traced, and can have no recipe."""
        self.followed = 0
        """The calls that a recipe has served."""

    def clear(self) -> None:
        self._losses.clear()
        self.recipes.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a block, in every thread, know nothing and learn nothing."""
        kept, capacity = self.recipes, self._capacity
        self.recipes, self._capacity = {}, 0
        try:
            yield
        finally:
            self.recipes, self._capacity = kept, capacity

    def miss(
        self,
        key: Key,
        run: Callable[[], tuple[Any, int]],
        trace: Callable[[], tuple[Any, Recipe | None]],
    ) -> Any:
        """Make a call that has no recipe, with `trace` or with `run`, which says what it lost."""
        if key in self.recipes or not self._capacity or dispatcher.modes_are_off():
            return run()[0]
        lost = self._losses.get(digest := hash(key), 0)
        # A kernel that is being traced may call another op, and another thread may be tracing.
        if lost < PRICE or not _tracing.acquire(blocking=False):
            result, loss = run()
            self._put(self._losses, digest, lost + loss)
            return result
        try:
            result, recipe = trace()
        finally:
            _tracing.release()
        self._put(self.recipes, key, recipe)
        return result

    def _put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        if len(table) >= self._capacity and key not in table:
            table.clear()
        table[key] = value
