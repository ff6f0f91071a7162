"""Reads Torch-FL's `.conf`: lines of `op.overload = backend` and `include PATH`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from flagreg.manifest.source import read_text, refusal
from flagreg.review.lists.comments import Commented
from flagreg.review.lists.listing import Item, Listing
from flagreg.text import count, one_line

VENDOR_BACKENDS = ("ascend", "cuda", "gcu", "metax", "musa", "tsingmicro")
"""Torch-FL takes a backend that it does not know for FlagGems."""
MAX_DEPTH = 8

_Table = dict[str, tuple[Item, str]]
"""Each op's last assignment, and the backend that it names."""


def read(path: Path, text: str) -> Listing:
    reader = _Reader()
    table = reader.table(path, text, ())
    listing = Listing(path.name, by_key=True, notes=reader.notes)
    unknown: dict[str, list[str]] = {}
    for item, backend in table.values():
        if not _is_gems(backend):
            listing.excluded.append(item)
            if backend not in VENDOR_BACKENDS:
                unknown.setdefault(backend, []).append(str(item))
    for backend, items in unknown.items():
        listing.notes.append(
            f"`{backend}` is none of Torch-FL's backends ({', '.join(VENDOR_BACKENDS)}), so it may "
            f"have left these on FlagGems. The overlay excludes them: {', '.join(items)}"
        )
    undone = {i.name: i for i in reader.held if _is_gems(table[i.name][1])}
    if undone:
        listing.notes.append(
            "Not excluded, because a later line gives them back to FlagGems: "
            + ", ".join(map(str, undone.values()))
        )
    if kept := len(table) - len(listing.excluded):
        listing.notes.append(f"It assigns {count(kept, 'op')} to FlagGems, which takes no entry.")
    return listing


def on_flaggems(path: Path, environment: Mapping[str, str]) -> set[str]:
    """The ops that a running Torch-FL gives to FlagGems. A variable overrides an op's line."""
    return {
        name
        for name, (_, backend) in _Reader().table(path, read_text(path), ()).items()
        if _is_gems(environment.get(f"FLAGOS_OP_{name.replace('.', '__')}", backend))
    }


def _is_gems(backend: str) -> bool:
    return backend.strip("\"'").lower().startswith(("flagos", "flaggems"))


class _Reader:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.held: list[Item] = []
        """Every assignment to a vendor's backend, with those that are overridden."""
        self._tables: dict[
            Path, _Table
        ] = {}  # so that a file is read once, however often it recurs

    def table(self, path: Path, text: str, chain: tuple[Path, ...]) -> _Table:
        lines = [line.partition("#") for line in text.split("\n")]
        comments = {n: rest.lstrip("#") for n, (_, mark, rest) in enumerate(lines, 1) if mark}
        statements = {n: code.strip() for n, (code, _, _) in enumerate(lines, 1) if code.strip()}
        backends, items = {}, []
        for number, statement in statements.items():
            name, _, backend = map(str.strip, statement.partition("="))
            if name and backend:
                backends[number] = backend
                items.append(Item(name, path.name, number, is_nested=bool(chain)))
        explained = {item.line: item for item in Commented(text, comments).attach(items)[0]}

        table: _Table = {}
        for number, statement in statements.items():
            if item := explained.get(number):
                table[item.name] = item, backends[number]
                if not _is_gems(backends[number]):
                    self.held.append(item)
            elif match := re.fullmatch(r"include[ \t]+([^=]+)", statement):
                table |= self._include(path.parent / match[1], (*chain, path), text, number)
            else:
                self.notes.append(
                    f"{path.name}:{number} is ignored, as Torch-FL ignores it, since it is not "
                    f"`op = backend`: {one_line(statement, 80)}"
                )
        return table

    def _include(self, target: Path, chain: tuple[Path, ...], text: str, line: int) -> _Table:
        path = chain[-1]
        if not os.path.isfile(target):  # noqa: PTH113  (Path.is_file raises on too long a name)
            self.notes.append(
                f"INCOMPLETE: {path.name}:{line} includes {target.name}, which is not there. "
                "Whatever that file excludes is missing from the overlay."
            )
            return {}
        if any(target.samefile(earlier) for earlier in chain):
            message = f"`include` forms a cycle: {' -> '.join(p.name for p in (*chain, target))}"
            raise refusal(path, message, "delete one of these includes", text, line)
        if len(chain) > MAX_DEPTH:
            message = (
                f"`include` is nested more than {MAX_DEPTH} deep, where Torch-FL stops reading"
            )
            raise refusal(path, message, "merge some of the files", text, line)
        if (key := target.resolve()) not in self._tables:
            self._tables[key] = self.table(target, read_text(target), chain)
        return self._tables[key]
