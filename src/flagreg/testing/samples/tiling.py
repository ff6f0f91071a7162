"""Tests offsets past 2^31, with no reference of that size.

For many ops, repeating the operands along their first dimension repeats the result. Such an op
runs on one small sample repeated past 2^31 elements, and its first and last tiles must be right.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.exact import exact
from flagreg.testing.samples.enlargement import ELEMENTS, Enlargement

_MOST_BYTES = 18 * 2**30


@dataclass(frozen=True)
class Tiling(Enlargement):
    kind = "past-2^31"
    places: tuple[str, ...]
    repeats: int

    def apply(self, call: Call) -> Call:
        tensors = {place: call.operands[place] for place in self.places}
        return call.having(
            {at: t.repeat(self.repeats, *[1] * (t.ndim - 1)) for at, t in tensors.items()}
        )

    def parts(self, value: Tensor) -> list[Tensor]:
        is_whole = value.ndim and not len(value) % self.repeats
        return [value.unflatten(0, (self.repeats, -1))[n] if is_whole else value for n in (0, -1)]

    def source(self, call: Call, names: Mapping[str, str]) -> tuple[list[str], str]:
        repeats = {at: [self.repeats, *[1] * (call.operands[at].ndim - 1)] for at in self.places}
        lines = [f"{names[at]} = {names[at]}.repeat({repeats[at]})" for at in self.places]
        return lines, f".unflatten(0, ({self.repeats}, -1))[[0, -1]]"


def find_tiling(call: Call) -> Tiling | None:
    """A way to take a call past 2^31 elements, if repeating its operands repeats its result."""
    ranked = {place: t for place, t in call.operands.items() if t.ndim and t.numel()}
    if not ranked.keys() & call.inputs.keys():
        return None
    first = max((at for at in ranked if at in call.inputs), key=lambda at: ranked[at].numel())
    alike = tuple(place for place, t in ranked.items() if len(t) == len(ranked[first]))
    once = exact(call)
    for places in dict.fromkeys([alike, (first, *(at for at in ranked if at not in call.inputs))]):
        with suppress(Exception):
            thrice = exact(Tiling(places, 3).apply(call))
            for name, tile in once.items():
                torch.testing.assert_close(thrice[name], torch.cat([tile] * 3), equal_nan=True)
            repeats = ELEMENTS // ranked[first].numel() + 2
            width = ranked[first].element_size()
            made = [
                t for name, t in once.items() if name.startswith("result") and not call.op.mutates
            ]
            nbytes = sum(
                t.numel() * (width if t.is_floating_point() else t.element_size()) for t in made
            )
            if (nbytes + sum(ranked[at].nbytes for at in places)) * repeats <= _MOST_BYTES:
                return Tiling(places, repeats)
    return None
