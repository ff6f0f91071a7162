"""A trace: the allocations, launches and further calls of one call, to replay on other tensors.

Tensors are known by their number: the call's operands in order, and then each that a step makes.
`compat/route/trace.h` replays the same steps in C++.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.compat.cuda_launch import PackedLaunch
from flagreg.compat.ops import Op
from flagreg.compat.symbolic.program import Number, Program, Register
from flagreg.compat.triton_launch import Grid, Pointer, Relaunch

Layout = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and a storage offset."""
Registers = Sequence[Number]
FAILED = object()


def layout_of(tensor: Tensor) -> Layout:
    offset: Any = tensor.storage_offset()
    return tuple(tensor.shape), tensor.stride(), offset


class Use(NamedTuple):
    """One of the tensors, or a view of it."""

    number: int
    view: Layout | None = None

    def of(self, tensors: list[Tensor], registers: Registers) -> Tensor:
        tensor = tensors[self.number]
        return tensor.as_strided(*filled(self.view, tensors, registers)) if self.view else tensor


class Address(NamedTuple):
    """A pointer into one of the tensors. With no dtype, the tensor serves as it is."""

    number: int
    offset: int = 0
    dtype: torch.dtype | None = None

    def of(self, tensors: list[Tensor], registers: Registers) -> Any:
        if self.dtype is None:
            return tensors[self.number]
        return Pointer(tensors[self.number], filled(self.offset, tensors, registers), self.dtype)


class Descriptor(NamedTuple):
    number: int
    rebase: Callable[[Tensor], Any]

    def of(self, tensors: list[Tensor], registers: Registers) -> Any:
        return self.rebase(tensors[self.number])


def filled(value: Any, tensors: list[Tensor], registers: Registers) -> Any:
    """Puts tensors and numbers in the places that a traced value has for them."""
    kind = type(value)
    if kind is Register:
        return registers[value.at]
    if kind is Address or kind is Use or kind is Descriptor:
        return value.of(tensors, registers)
    if kind is list or kind is tuple:
        return kind([filled(item, tensors, registers) for item in value])
    return value


@dataclass(frozen=True, slots=True)
class Allocation:
    layout: Layout
    dtype: torch.dtype
    allocate: Callable[[Any, Any], Tensor] = field(compare=False)

    @classmethod
    def like(cls, tensor: Tensor) -> "Allocation":
        return cls(layout_of(tensor), tensor.dtype, torch_runtime.allocator(tensor))

    def run(self, tensors: list[Tensor], registers: Registers) -> None:
        sizes, strides, _ = filled(self.layout, tensors, registers) if registers else self.layout
        tensors.append(self.allocate(sizes, strides))


@dataclass(frozen=True, slots=True, eq=False)
class Held:
    """A workspace's buffer, which serves every eager launch on one stream."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.tensor is self.tensor

    def run(self, tensors: list[Tensor], registers: Registers) -> None:
        tensors.append(self.tensor)


@dataclass(frozen=True, slots=True)
class Release:
    """Frees scratch that no later step uses."""

    released: int

    def run(self, tensors: list[Any], registers: Registers) -> None:
        tensors[self.released] = None


@dataclass(frozen=True, slots=True)
class TracedCall:
    """A call to another op, which is routed afresh."""

    op: Op
    arguments: list[Any]
    """One for each of the schema's."""
    results: tuple[Allocation | None, ...]
    """With lists flattened. None stands for what is no new tensor."""

    def run(self, tensors: list[Tensor], registers: Registers) -> None:
        names = (argument.name for argument in self.op.arguments)
        values = filled(self.arguments, tensors, registers)
        args, kwargs = self.op.unbind(dict(zip(names, values, strict=True)))
        with torch_runtime.below_modes():
            returned = self.op.dispatch(*args, **kwargs)
            for traced, found in zip(self.results, flattened(returned), strict=True):
                if traced:
                    layout = filled(traced.layout, tensors, registers)
                    tensors.append(self._as_traced(traced, layout, found))

    def _as_traced(self, traced: Allocation, layout: Layout, found: Tensor) -> Tensor:
        """A kernel may choose its result's strides by a flag, and the next steps rely on them."""
        if found.shape != layout[0]:
            raise RuntimeError(f"{self.op.key} gave another shape than when fast-launch traced it")
        is_same = (layout_of(found), found.dtype) == (layout, traced.dtype)
        return found if is_same else traced.allocate(*layout[:2]).copy_(found)


def flattened(returned: Any) -> list[Any]:
    if not isinstance(returned, list | tuple):
        return [] if returned is None else [returned]
    return [item for each in returned for item in (each if isinstance(each, list) else [each])]


@dataclass(frozen=True, slots=True)
class TracedLaunch:
    kernel: Any = field(compare=False)
    relaunch: Relaunch = field(compare=False)
    packed: PackedLaunch | None = field(compare=False)
    grid: Grid
    arguments: list[Any]
    places: tuple[int, ...] = field(compare=False)
    """The positions of the arguments that have to be filled."""

    def run(self, tensors: list[Tensor], registers: Registers) -> None:
        arguments = self.arguments.copy()
        for position in self.places:
            arguments[position] = filled(arguments[position], tensors, registers)
        self.relaunch(filled(self.grid, tensors, registers) if registers else self.grid, arguments)


TracedStep = Allocation | Held | Release | TracedCall | TracedLaunch


@dataclass(frozen=True, slots=True)
class Trace:
    device: torch.device
    operands: int
    steps: tuple[TracedStep, ...]
    returned: Any
    """What the call returns, with a `Use` for each tensor."""
    harmless: int
    """How many steps come before the first that could change an operand."""
    program: Program = field(default_factory=Program)
    """If it serves many sizes: its guards, and what works out each `Register` in it."""

    @property
    def results(self) -> tuple[Any, ...]:
        """One for each of the schema's."""
        if type(self.returned) is tuple:
            return self.returned
        return () if self.returned is None else (self.returned,)

    def replay(self, tensors: list[Tensor], registers: Registers = ()) -> Any:
        """Returns `FAILED` if a harmless step raises, so that the call can be made afresh."""
        for done, step in enumerate(self.steps):
            try:
                step.run(tensors, registers)
            except Exception:
                if done >= self.harmless:
                    raise
                return FAILED
        return filled(self.returned, tensors, registers)
