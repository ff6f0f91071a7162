"""Replays a generated pointwise kernel at other sizes, as when a server's dimension grows.

For contiguous operands of one shape, the generator launches over their elements in tiles. Between
two powers of two it picks the same tile, so only the count and the grid differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flagreg.dispatch.replay.trace import Allocation, Trace, TracedLaunch, Use, filled
from flagreg.dispatch.signature import Key


def key(exact: Key, tensors: list[Tensor]) -> Key | None:
    """A signature with its sizes replaced by what Triton specialises on, if the call is flat."""
    if not tensors or not (count := tensors[0].numel()) & (count - 1):
        return None  # a power of two could be mistaken for the tile
    shape = tensors[0].shape
    if not all(tensor.shape == shape and tensor.is_contiguous() for tensor in tensors):
        return None
    # What follows a tensor's layout: its dtype, device, alignment and sign, and its aliasing.
    rest = [(*part[2:-2], part[-1]) if type(part) is tuple else part for part in exact]
    return count.bit_length(), count % 16 == 0, *rest


@dataclass(frozen=True, slots=True)
class FlatTrace:
    dtypes: tuple[torch.dtype, ...]
    """Of the results that it allocates."""
    launch: TracedLaunch
    counts: tuple[int, ...]
    """The positions of the arguments that are the number of elements."""
    tile: int
    returned: Any

    def replay(self, tensors: list[Tensor], given: Sequence[Any]) -> Any:
        first, launch = tensors[0], self.launch
        count, arguments = first.numel(), launch.arguments.copy()
        tensors += [torch.empty_like(first, dtype=dtype) for dtype in self.dtypes]
        for position in self.counts:
            arguments[position] = count
        grid = -(-count // self.tile), 1, 1
        replace(launch, arguments=arguments, grid=grid).run(tensors, given)
        return filled(self.returned, tensors)


def generalised(trace: Trace | None, first: Tensor, most_programs: int) -> FlatTrace | None:
    """The trace for every size with the same key, provided that it has the expected form."""
    if trace is None or not trace.steps:
        return None
    count, (*allocations, launch) = first.numel(), trace.steps
    dtypes = tuple(each.dtype for each in allocations if isinstance(each, Allocation))
    results: tuple[Use, ...] = trace.results
    if not isinstance(launch, TracedLaunch) or len(dtypes) < len(allocations):
        return None
    numbers = {at: each for at, each in enumerate(launch.arguments) if type(each) is int}
    counts = tuple(at for at, number in numbers.items() if number == count)
    # FlagGems may leave the tile out of the arguments, but only one power of two gives this grid.
    programs = launch.grid[0]
    tile = 2 ** (-(-count // programs) - 1).bit_length()
    if not counts or set(numbers.values()) - {0, 1, count, tile} or any(r.view for r in results):
        return None
    if launch.grid != (-(-count // tile), 1, 1) or 2 * programs > most_programs:
        return None
    return FlatTrace(dtypes, launch, counts, tile, trace.returned)
