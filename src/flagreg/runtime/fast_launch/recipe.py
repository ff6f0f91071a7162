"""What a kernel did for one call, in a form that can be done again for other tensors.

Tensors are known by their number: the call's operands in order, and then each that it allocates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flagreg.runtime.triton_launch import Relaunch

Use = tuple[int, Callable[[Any], Any] | None]
"""A tensor's number, and what makes the wanted view of it, unless it serves as it is."""


@dataclass(frozen=True, slots=True)
class Step:
    relaunch: Relaunch
    arguments: list[Any]
    """With None for each pointer, so that no tensor is kept alive."""
    pointers: tuple[tuple[int, Use], ...]
    """By position among the arguments."""
    numbers: tuple[int, ...]
    """The positions that take what the call has at the same position."""


@dataclass(frozen=True, slots=True)
class Recipe:
    allocations: tuple[Callable[[], Tensor], ...]
    steps: tuple[Step, ...]
    results: tuple[Use | None, ...]
    container: type | None
    """What holds the results, if there may be several."""

    def follow(self, tensors: list[Tensor], stream: Any, given: Sequence[Any] = ()) -> Any:
        for allocate in self.allocations:
            tensors.append(allocate())
        for step in self.steps:
            arguments = step.arguments.copy()
            for position, (number, view) in step.pointers:
                arguments[position] = tensors[number] if view is None else view(tensors[number])
            for position in step.numbers:
                arguments[position] = given[position]
            step.relaunch(stream, arguments)
        if self.container is None:
            return _take(self.results[0], tensors)
        return self.container(_take(use, tensors) for use in self.results)


def _take(use: Use | None, tensors: list[Tensor]) -> Any:
    if use is None:
        return None
    number, view = use
    return tensors[number] if view is None else view(tensors[number])
