"""Reads an op's arguments from its schema text, for an inventory that lacks `arguments`.

torch parses the schemas when an inventory is taken. An older file must open without torch.
"""

import re

from flagreg.aten.schema import Argument, Arguments

# A type, its alias annotation, its list and optional marks, the name, and perhaps a default.
_ARGUMENT = re.compile(
    r"\*|(?P<type>[\w.]+)(?P<alias>\([^)]*\))?(?P<marks>(?:\?|\[\d*\])*)(?P<outer>\([^)]*\))?"
    r' (?P<name>\w+)(?:=(?:\[[^\]]*\]|"(?:[^"\\]|\\.)*"|[^,]*))?'
)


def arguments(schema: str) -> Arguments:
    """Parses text such as `(Tensor self, *, Scalar alpha=1) -> Tensor`."""
    found: list[Argument] = []
    keyword_only = False
    for match in _ARGUMENT.finditer(schema, 1, schema.index(") -> ")):
        if match[0] == "*":
            keyword_only = True
            continue
        found.append(
            Argument(
                name=match["name"],
                type=match["type"],
                position=None if keyword_only else len(found),
                is_list="[" in match["marks"],
                is_optional=match["marks"].endswith("?"),
                is_written="!" in f"{match['alias']}{match['outer']}",
            )
        )
    return tuple(found)
