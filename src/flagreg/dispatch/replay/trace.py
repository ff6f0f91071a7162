"""A trace: the allocations, launches and further calls of one call, to replay on other tensors.

Tensors are known by their number: the call's operands in order, and then each that a step makes.
`compat/route/trace.h` replays the same steps in C++.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.compat.cuda_launch import PackedLaunch
from flagreg.compat.ops import Op
from flagreg.compat.triton_launch import Grid, Pointer, Relaunch

Layout = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and a storage offset."""
FAILED = object()


def layout_of(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


class Use(NamedTuple):
    """One of the tensors, or a view of it."""

    number: int
    view: Layout | None = None

    def of(self, tensors: list[Tensor]) -> Tensor:
        tensor = tensors[self.number]
        return tensor if self.view is None else tensor.as_strided(*self.view)


class Address(NamedTuple):
    """A pointer into one of the tensors. With no dtype, the tensor serves as it is."""

    number: int
    offset: int = 0
    dtype: torch.dtype | None = None

    def of(self, tensors: list[Tensor]) -> Any:
        tensor = tensors[self.number]
        return tensor if self.dtype is None else Pointer(tensor, self.offset, self.dtype)


class Descriptor(NamedTuple):
    number: int
    rebase: Callable[[Tensor], Any]

    def of(self, tensors: list[Tensor]) -> Any:
        return self.rebase(tensors[self.number])


def filled(value: Any, tensors: list[Tensor]) -> Any:
    """Puts tensors in the places that a traced value has for them."""
    kind = type(value)
    if kind is Address or kind is Use or kind is Descriptor:
        return value.of(tensors)
    return kind(filled(item, tensors) for item in value) if kind in (list, tuple) else value


@dataclass(frozen=True, slots=True)
class Allocation:
    layout: Layout
    dtype: torch.dtype
    allocate: Callable[[], Tensor]

    @classmethod
    def like(cls, tensor: Tensor) -> "Allocation":
        return cls(layout_of(tensor), tensor.dtype, torch_runtime.allocator(tensor))

    def run(self, tensors: list[Tensor], given: Sequence[Any] = ()) -> None:
        tensors.append(self.allocate())


@dataclass(frozen=True, slots=True)
class Held:
    """A workspace's buffer, which serves every eager launch on one stream."""

    tensor: Tensor

    def run(self, tensors: list[Tensor], given: Sequence[Any] = ()) -> None:
        tensors.append(self.tensor)


@dataclass(frozen=True, slots=True)
class TracedCall:
    """A call to another op, which is routed afresh."""

    op: Op
    arguments: list[Any]
    """One for each of the schema's."""
    results: tuple[Allocation | None, ...]
    """With lists flattened. None stands for what is no new tensor."""

    def run(self, tensors: list[Tensor], given: Sequence[Any] = ()) -> None:
        names = (argument.name for argument in self.op.arguments)
        args, kwargs = self.op.unbind(
            dict(zip(names, filled(self.arguments, tensors), strict=True))
        )
        with torch_runtime.below_modes():
            returned = self.op.dispatch(*args, **kwargs)
            for traced, found in zip(self.results, flattened(returned), strict=True):
                if traced:
                    tensors.append(self._as_traced(traced, found))

    def _as_traced(self, traced: Allocation, found: Tensor) -> Tensor:
        """A kernel may choose its result's strides by a flag, and the next steps rely on them."""
        if found.shape != traced.layout[0]:
            raise RuntimeError(f"{self.op.key} gave another shape than when fast-launch traced it")
        is_same = (layout_of(found), found.dtype) == (traced.layout, traced.dtype)
        return found if is_same else traced.allocate().copy_(found)


def flattened(returned: Any) -> list[Any]:
    if not isinstance(returned, list | tuple):
        return [] if returned is None else [returned]
    return [item for each in returned for item in (each if isinstance(each, list) else [each])]


@dataclass(frozen=True, slots=True)
class TracedLaunch:
    relaunch: Relaunch
    grid: Grid
    arguments: list[Any]
    pointers: tuple[int, ...]
    """The positions of the arguments that have places for tensors."""
    numbers: tuple[int, ...]
    """The positions that take what the call has at the same position."""
    packed: PackedLaunch | None

    def run(self, tensors: list[Tensor], given: Sequence[Any] = ()) -> None:
        arguments = self.arguments.copy()
        for position in self.pointers:
            arguments[position] = filled(arguments[position], tensors)
        for position in self.numbers:
            arguments[position] = given[position]
        self.relaunch(self.grid, arguments)


TracedStep = Allocation | Held | TracedCall | TracedLaunch


@dataclass(frozen=True, slots=True)
class Trace:
    device: torch.device
    operands: int
    steps: tuple[TracedStep, ...]
    returned: Any
    """What the call returns, with a `Use` for each tensor."""
    harmless: int
    """How many steps come before the first that could change an operand."""

    @property
    def results(self) -> tuple[Any, ...]:
        """One for each of the schema's."""
        if type(self.returned) is tuple:
            return self.returned
        return () if self.returned is None else (self.returned,)

    def replay(self, tensors: list[Tensor], given: Sequence[Any] = ()) -> Any:
        """Returns `FAILED` if a harmless step raises, so that the call can be made afresh."""
        for done, step in enumerate(self.steps):
            try:
                step.run(tensors, given)
            except Exception:
                if done >= self.harmless:
                    raise
                return FAILED
        return filled(self.returned, tensors)
