"""The model of `[device.tiles]`: the tile sizes that suit a chip, for each kernel template."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, Field, StrictInt

from flagreg.manifest.base import Id, Model, invalid
from flagreg.manifest.conditions import Range


def _power_of_2(value: int) -> int:
    if value & (value - 1):
        below = 1 << value.bit_length() - 1
        raise invalid(f"{value} is not a power of two", f"write {below} or {2 * below}")
    return value


PowerOf2 = Annotated[StrictInt, Field(ge=1), AfterValidator(_power_of_2)]
Sizes = tuple[tuple[int, ...], int, int]
"""A block, its warps and its stages."""


class Tile(Model):
    """How a template is launched for some range of problems."""

    when: dict[Id, Range] = Field(
        {}, description="Bounds on the problem, by the names that the template gives its sizes."
    )
    block: tuple[PowerOf2, ...] = Field(min_length=1, description="The tile's sizes.")
    warps: PowerOf2 = 4
    stages: Annotated[StrictInt, Field(ge=1)] = Field(2, description="The depth of its pipeline.")

    @property
    def sizes(self) -> Sizes:
        return self.block, self.warps, self.stages

    def holds(self, facts: Mapping[str, int]) -> bool:
        return all(b.bounds[0] <= facts[name] <= b.bounds[1] for name, b in self.when.items())
