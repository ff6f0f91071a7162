"""A trace: the allocations and launches of one call, which can be replayed on other tensors.

Tensors are known by their number: the call's operands in order, and then each that it allocates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flagreg.compat.triton_launch import Relaunch

Use = tuple[int, Callable[[Any], Any] | None]
"""A tensor's number, and what makes the wanted view of it, unless it serves as it is."""


@dataclass(frozen=True, slots=True)
class TracedLaunch:
    relaunch: Relaunch
    arguments: list[Any]
    """With None for each pointer, so that no tensor is kept alive."""
    pointers: tuple[tuple[int, Use], ...]
    """By position among the arguments."""
    numbers: tuple[int, ...]
    """The positions that take what the call has at the same position."""


@dataclass(frozen=True, slots=True)
class Trace:
    allocations: tuple[Callable[[], Tensor], ...]
    launches: tuple[TracedLaunch, ...]
    results: tuple[Use | None, ...]
    container: type | None
    """What holds the results, if there may be several."""

    def replay(self, tensors: list[Tensor], stream: Any, given: Sequence[Any] = ()) -> Any:
        for allocate in self.allocations:
            tensors.append(allocate())
        for launch in self.launches:
            arguments = launch.arguments.copy()
            for position, (number, view) in launch.pointers:
                arguments[position] = tensors[number] if view is None else view(tensors[number])
            for position in launch.numbers:
                arguments[position] = given[position]
            launch.relaunch(stream, arguments)
        if self.container is None:
            return _take(self.results[0], tensors)
        return self.container(_take(use, tensors) for use in self.results)


def _take(use: Use | None, tensors: list[Tensor]) -> Any:
    if use is None:
        return None
    number, view = use
    return tensors[number] if view is None else view(tensors[number])
