"""A trace: the allocations, launches and further calls of one call, to replay on other tensors.

Tensors are known by their number: the call's operands in order, and then each that a step makes.
`compat/route/trace.h` replays the steps, and calls `TracedLaunch.run` where it cannot launch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.compat.cuda_launch import PackedLaunch
from flagreg.compat.ops import Op
from flagreg.compat.symbolic.program import Number, Program, Register
from flagreg.compat.torch_runtime import untraced
from flagreg.compat.triton_launch import Grid, Pointer, Relaunch

Layout = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and a storage offset."""
Registers = Sequence[Number]


def layout_of(tensor: Tensor) -> Layout:
    offset: Any = tensor.storage_offset()
    return tuple(tensor.shape), tensor.stride(), offset


class Use(NamedTuple):
    """One of the tensors, or a view of it."""

    number: int
    view: Layout | None = None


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
    if kind is Address or kind is Descriptor:
        return value.of(tensors, registers)
    if kind is list or kind is tuple:
        return kind([filled(item, tensors, registers) for item in value])
    return value


@dataclass(frozen=True, slots=True)
class Allocation:
    layout: Layout
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> "Allocation":
        return cls(layout_of(tensor), tensor.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Held:
    """A workspace's buffer, which serves every eager launch on one stream."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.tensor is self.tensor


@dataclass(frozen=True, slots=True)
class Release:
    """Frees scratch that no later step uses."""

    released: int


@dataclass(frozen=True, slots=True)
class TracedCall:
    """A call to another op, which is routed afresh."""

    op: Op
    arguments: list[Any]
    """One for each of the schema's."""
    results: tuple[Allocation | None, ...]
    """With lists flattened. None stands for what is no new tensor."""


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

    @untraced  # the compiled route calls it with no Python kernel above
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
