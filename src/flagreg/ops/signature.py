"""The arguments of an aten overload, read from its schema string."""

import re
from dataclasses import dataclass
from functools import cache

# A type, its alias annotation, its list and optional marks, the name, and perhaps a default.
_ARGUMENT = re.compile(
    r"\*|(?P<type>[\w.]+)(?P<alias>\([^)]*\))?(?P<marks>(?:\?|\[\d*\])*)(?P<outer>\([^)]*\))?"
    r' (?P<name>\w+)(?:=(?:\[[^\]]*\]|"(?:[^"\\]|\\.)*"|[^,]*))?'
)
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
    is_list: bool
    is_optional: bool
    is_written: bool

    @property
    def is_tensor(self) -> bool:
        return self.type == "Tensor"

    @property
    def is_index(self) -> bool:
        return _INDEX.fullmatch(self.name) is not None

    @property
    def is_out(self) -> bool:
        return self.is_written and self.position is None


Signature = tuple[Argument, ...]


@cache
def parse(schema: str) -> Signature:
    """Read `(Tensor self, *, Scalar alpha=1) -> Tensor`, with or without a name before it."""
    inside = schema[schema.index("(") + 1 : schema.index(") -> ")]
    arguments: list[Argument] = []
    keyword_only = False
    for match in _ARGUMENT.finditer(inside):
        if match[0] == "*":
            keyword_only = True
            continue
        arguments.append(
            Argument(
                name=match["name"],
                type=match["type"],
                position=None if keyword_only else len(arguments),
                is_list="[" in match["marks"],
                is_optional=match["marks"].endswith("?"),
                is_written="!" in f"{match['alias']}{match['outer']}",
            )
        )
    return tuple(arguments)
