"""Reaches offsets past 2^31 through a stride or an index, and touches few elements."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.exact import exact
from flagreg.testing.samples import indices
from flagreg.testing.samples.enlargement import ELEMENTS, Enlargement

_WIDEST_ELEMENT = 4  # bytes; wider ones would take 16 GiB


@dataclass(frozen=True)
class LargeStride(Enlargement):
    """Gives one dimension a stride that fits in 32 bits, though its last offset does not."""

    kind = "large-stride"
    place: str
    dim: int

    def _strides(self, tensor: Tensor) -> list[int]:
        strides = list(torch.empty_like(tensor.select(self.dim, 0), device="meta").stride())
        strides.insert(self.dim, (ELEMENTS // (tensor.size(self.dim) - 1) // 16 + 1) * 16)
        return strides

    def apply(self, call: Call) -> Call:
        tensor = call.operands[self.place]
        spread = tensor.new_empty_strided(tensor.shape, self._strides(tensor))
        return call.having({self.place: spread.copy_(tensor)})

    def parts(self, value: Tensor) -> list[Tensor]:
        return [value]

    def source(self, call: Call, names: Mapping[str, str]) -> tuple[list[str], str]:
        name, strides = names[self.place], self._strides(call.operands[self.place])
        return [f"{name} = {name}.new_empty_strided({name}.shape, {strides}).copy_({name})"], ""


@dataclass(frozen=True)
class LargeIndex(Enlargement):
    """Puts an operand's rows after many that are never used, and moves the indices with them."""

    kind = "large-index"
    place: str
    index: str
    rows: int

    def apply(self, call: Call) -> Call:
        tensor = call.operands[self.place]
        table = tensor.new_empty(self.rows + len(tensor), *tensor.shape[1:])
        table[self.rows :].copy_(tensor)
        return call.having({self.place: table, self.index: call.operands[self.index] + self.rows})

    def parts(self, value: Tensor) -> list[Tensor]:
        return [value[self.rows :] if value.ndim and len(value) > self.rows else value]

    def source(self, call: Call, names: Mapping[str, str]) -> tuple[list[str], str]:
        name, count = names[self.place], len(call.operands[self.place])
        lines = [
            f"rows, {name} = {name}, {name}.new_empty({self.rows + count}, *{name}.shape[1:])",
            f"{name}[{self.rows}:] = rows",
            f"{names[self.index]} += {self.rows}",
        ]
        return lines, f"[-{count}:]"


def large_strides(call: Call) -> Iterator[LargeStride]:
    """Spreads the first data along its outer and inner dimensions, and the last along its outer."""
    data = [at for at, t in call.operands.items() if at in call.data or at not in call.inputs]
    data = [place for place in data if max(call.operands[place].shape, default=0) > 2]
    data = [place for place in data if call.operands[place].element_size() <= _WIDEST_ELEMENT]
    for place in dict.fromkeys(data[:1] + data[-1:]):
        dims = [dim for dim, size in enumerate(call.operands[place].shape) if size > 2]
        both = place == data[0] and not call.op.is_pointwise
        yield from (LargeStride(place, dim) for dim in dict.fromkeys(dims[:1] + dims[-1:] * both))


def large_index(call: Call) -> LargeIndex | None:
    """A way to index past 2^31 elements, if the op's first index selects rows of its first data."""
    # A gradient's kernel would not refuse an index that does not select rows.
    checked = indices.places(call)[:1] * ("backward" not in call.key)
    for place, index in zip(call.data, checked, strict=False):
        tensor, few = call.data[place], LargeIndex(place, index, 2**8)
        with suppress(Exception):
            moved = exact(few.apply(call))
            for name, value in exact(call).items():
                torch.testing.assert_close(few.parts(moved[name])[0], value)
            if tensor[0].numel() > 1:
                return LargeIndex(place, index, ELEMENTS // tensor[0].numel() + 1)
    return None
