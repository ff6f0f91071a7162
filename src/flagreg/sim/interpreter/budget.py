"""Limits the steps that kernels take, and gives up as soon as it is clear that they need more."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flagreg.errors import NotSimulated

Program = tuple[int, int, int]

_STEPS_FOR_A_CORNER = 2000
_TOO_LONG = "the simulator would take too long over it"
_left = math.inf


@contextmanager
def at_most(steps: float) -> Iterator[None]:
    """Gives a block steps of its own. Unlike a time, that ignores the machine's load."""
    global _left
    before, _left = _left, steps
    try:
        yield
    finally:
        _left = before


def left() -> float:
    return _left


def step() -> None:
    global _left
    _left -= 1
    if _left < 0:
        raise NotSimulated(_TOO_LONG)


def iterations(indices: range) -> Iterator[int]:
    """Yields indices, and gives up if the rest would not fit even at the lowest cost so far."""
    cheapest = math.inf
    for done, index in enumerate(indices):
        if done > 1 and _left < math.inf and cheapest * (len(indices) - done) > _left:
            raise NotSimulated(_TOO_LONG)
        before = _left
        yield index
        cheapest = min(cheapest, before - _left)


def run_grid(grid: Program, run: Callable[[Program], None]) -> None:
    """Runs every program. If they do not fit, it runs the grid's corners and gives up.

    The corners have the lowest and highest addresses, so they show most writes out of bounds.
    """
    width, height, _ = grid
    count, started = math.prod(grid), 0
    try:
        for number in iterations(range(count)):
            started += 1
            run((number % width, number // width % height, number // (width * height)))
    except NotSimulated:
        for z, y, x in itertools.product(*(sorted({0, size - 1}) for size in reversed(grid))):
            if x + width * (y + height * z) >= started:
                with suppress(NotSimulated), at_most(_STEPS_FOR_A_CORNER):
                    run((x, y, z))
        raise
