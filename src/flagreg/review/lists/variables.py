"""Reads names with commas between them, which may be the values of the plugins' variables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from flagreg.manifest.source import refusal
from flagreg.review.lists.comments import Commented
from flagreg.review.lists.listing import Item, Listing
from flagreg.text import one_line

ASSIGNMENT = re.compile(r"(?<!\S)(?:export +)?([A-Z][A-Z0-9_]*)=")
_PLUGINS_LIST = re.compile(r"FLAGOS_(WHITE|BLACK)LIST(_APPEND)?$")


@dataclass
class _Value:
    variable: str
    """Empty for the names that come before any assignment."""
    line: int
    parts: list[tuple[int, str]] = field(default_factory=list)
    """The text on each line that it covers."""


def read(path: Path, text: str, *, has_lines: bool = True) -> Listing:
    values, comments = [_Value("", 1)], {}
    for number, line in enumerate(text.split("\n"), 1):
        code, mark, comment = line.partition("#")
        if mark:
            comments[number] = comment
        continued, *assigned = ASSIGNMENT.split(code)
        values[-1].parts.append((number, continued))
        for variable, value in zip(assigned[::2], assigned[1::2], strict=True):
            values.append(_Value(variable, number, [(number, value)]))

    listing = Listing(path.name)
    # Beside one of the plugins' lists, any other variable is some other setting.
    is_environment = any(_PLUGINS_LIST.search(value.variable) for value in values)
    lists: dict[str, list[Item]] = {}
    others = []
    for value in values:
        if is_environment and value.variable and not _PLUGINS_LIST.search(value.variable):
            others.append(value.variable)
        elif "OOT" in value.variable.split("_"):
            message = f"{value.variable} is not a list of aten ops to exclude"
            suggestion = "give a FLAGOS_BLACKLIST or a FLAGOS_WHITELIST"
            raise refusal(path, message, suggestion, text, value.line)
        elif items := list(_items(value, path, text)):
            lists.setdefault(value.variable, []).extend(items)
    if others:
        names = ", ".join(dict.fromkeys(others))
        listing.notes.append(f"Passed over, as it is no list of aten ops: {names}.")
    every = [item for items in lists.values() for item in items]
    explained, listing.comments = Commented(text, comments).attach(every)
    found = {(i.name, i.line): i if has_lines else replace(i, line=None) for i in explained}
    _add(listing, {v: [found[i.name, i.line] for i in items] for v, items in lists.items()}, path)
    return listing


def _items(value: _Value, path: Path, text: str) -> Iterator[Item]:
    for number, code in value.parts:
        for name in filter(None, (part.strip(" \t\"'[]\\;") for part in code.split(","))):
            if not re.fullmatch(r"[\w.:]+", name):
                message = f"`{one_line(name, 60)}` is not an op's name"
                raise refusal(path, message, "separate names with commas", text, number)
            yield Item(name, path.name, number)


def _add(listing: Listing, lists: dict[str, list[Item]], path: Path) -> None:
    """Gives each variable the meaning that it has beside the others of its plugin."""
    for variable, items in lists.items():
        whitelist = variable.removesuffix("_APPEND").replace("BLACKLIST", "WHITELIST")
        if "WHITELIST" in variable:
            listing.whitelists.append(items)
        elif whitelist == variable or whitelist not in lists:
            listing.excluded += items
        elif variable.endswith("_APPEND"):
            listing.overruled += items
            listing.notes.append(f"{variable} is passed over, since {whitelist} overrides it.")
        else:
            message = f"{whitelist} and {variable} are both set, which the plugin refuses"
            raise refusal(path, message, "give only the one that is in use")
