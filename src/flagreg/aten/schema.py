"""The arguments of an aten overload."""

import re
from dataclasses import dataclass
from functools import cache

# How aten's schemas name the tensors that select or count, rather than hold data.
_INDEX = re.compile(
    r"(\w+_)?(index|indices|offsets?|lengths|targets?|repeats|sorter|pivots|seed)|cum_seq_\w"
)


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    """The element type, as in `Tensor`, `SymInt` or `ScalarType`."""
    position: int | None
    """None for a keyword-only argument."""
    is_list: bool = False
    is_optional: bool = False
    is_written: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.type == "Tensor"

    @property
    def is_index(self) -> bool:
        return _INDEX.fullmatch(self.name) is not None

    @property
    def is_mask(self) -> bool:
        return self.name in ("mask", "condition")

    @property
    def is_out(self) -> bool:
        return self.is_written and self.position is None

    def row(self) -> tuple[str, ...]:
        """The form that an inventory stores: the name, the type, and the flags that are set."""
        flags = {
            "keyword": self.position is None,
            "list": self.is_list,
            "optional": self.is_optional,
            "written": self.is_written,
        }
        return self.name, self.type, *(flag for flag, is_set in flags.items() if is_set)


Arguments = tuple[Argument, ...]


@cache
def from_rows(*rows: tuple[str, ...]) -> Arguments:
    """Builds arguments from what `Argument.row` returns."""
    return tuple(
        Argument(
            name,
            kind,
            position=None if "keyword" in flags else position,
            is_list="list" in flags,
            is_optional="optional" in flags,
            is_written="written" in flags,
        )
        for position, (name, kind, *flags) in enumerate(rows)
    )
