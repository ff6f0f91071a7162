"""Decides which entries of a list each comment is about.

A comment at the end of a line is about that line's entries. One on lines of its own is about the
entries below it, up to the next comment or blank line. If it opens with the names of entries, as in
`exp / log: ...`, it is about those alone. That is also how a comment above the whole list can give
reasons. In doubt an entry gets no reason, since a wrong one would mislead its reviewer.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from flagreg.aten.names import family
from flagreg.review.lists.listing import Item

_NAME = r"[A-Za-z_][\w.]*(?:\(_\))?"
_NAMES = rf"{_NAME}(?:(?: ?[,/] ?| and ){_NAME})*"
_LABEL = re.compile(rf"(?:[-*] )?({_NAMES})(?:,$|:| ?->| - | \()")
_DISABLED = re.compile(r"- ?[\w.]+(?: ?#.*)?|- name: .*|[\w.]+ ?= ?\w+")


@dataclass
class _Run:
    """A comment's lines, and the entries between it and the next comment or blank line."""

    after_blank: bool
    block: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)


class Commented:
    """A file's lines, and the text of the comment on each, both counted from 1."""

    def __init__(self, text: str, comments: dict[int, str]) -> None:
        self._lines = ["", *text.split("\n")]
        self._comments = comments

    def attach(self, items: list[Item], start: int = 0) -> tuple[list[Item], list[str]]:
        """Gives reasons to a list whose key is on line `start`. Also returns the other comments."""
        reasons: dict[Item, list[str]] = {item: [] for item in items}
        families: dict[str, list[Item]] = {}
        for item in items:
            families.setdefault(family(item.name), []).append(item)

        def label(block: list[str], below: list[Item]) -> str:
            """Assigns each labelled part of a comment to its entries, and returns the rest."""
            rest = []
            for names, text in _parts(block, families, below):
                for item in _named(names, families, below):
                    reasons[item].append(text)
                rest += [] if names else [text]
            return " ".join(rest)

        above = list(takewhile(self._stands_alone, range(start - 1, 0, -1)))[::-1]
        if start in self._comments and all(item.line != start for item in items):
            above.append(start)
        others = [label([self._comments[line] for line in above], [])]
        heading = ""
        for run in self._runs(items, start):
            text = label(run.block, run.items)
            if run.after_blank:
                heading = text
            # Under a heading, a remark on some entries leaves the others to the heading.
            remark = _leading(text.split()[:1], run.items) if heading else []
            for item in run.items:
                is_aside = bool(remark) and item not in remark
                reasons[item].insert(0, text if text and not is_aside else heading)
            others += [] if run.items else [text]

        def explained(item: Item) -> Item:
            parts = [item.reason, *reasons[item], self._comments.get(item.line or 0, "")]
            return replace(
                item, reason=" ".join(filter(None, (p and p.strip() for p in parts))) or None
            )

        return list(map(explained, items)), list(filter(None, others))

    def _stands_alone(self, line: int) -> bool:
        return line in self._comments and self._lines[line].lstrip().startswith("#")

    def _runs(self, items: list[Item], start: int) -> list[_Run]:
        by_line: dict[int, list[Item]] = {}
        for item in items:
            by_line.setdefault(item.line or 0, []).append(item)
        runs = [_Run(after_blank=False)]
        for line in range(start + 1, max(by_line, default=0) + 1):
            if not self._lines[line].strip():
                runs.append(_Run(after_blank=True))
            elif self._stands_alone(line):
                if runs[-1].items:
                    runs.append(_Run(after_blank=False))
                runs[-1].block.append(self._comments[line])
            else:
                runs[-1].items += by_line.get(line, [])
        for run in runs:  # a comment that is followed by a disabled entry was about that entry
            ends = [n for n, line in enumerate(run.block, 1) if _DISABLED.fullmatch(line.strip())]
            run.block = run.block[max(ends, default=0) :]
        return runs


def _leading(names: Sequence[str], below: list[Item]) -> list[Item]:
    """Selects the first entries below a comment, for as long as they are forms of these ops."""

    def is_form(item: Item) -> bool:
        return any(f"{family(item.name)}_".startswith(f"{family(name)}_") for name in names)

    return list(takewhile(is_form, below))


def _named(names: Sequence[str], families: dict[str, list[Item]], below: list[Item]) -> list[Item]:
    anywhere = [item for name in names for item in families.get(family(name), [])]
    return list(dict.fromkeys([*anywhere, *_leading(names, below)]))


def _parts(
    block: list[str], families: dict[str, list[Item]], below: list[Item]
) -> Iterator[tuple[list[str], str]]:
    """Splits a comment where a line opens with names of entries. Other parts have no names."""
    parts: list[tuple[list[str], list[str]]] = []
    margin = -1
    for number, line in enumerate(block):
        text, indent = " ".join(line.split()), len(line) - len(line.lstrip())
        match = _LABEL.match(text)
        names = re.findall(r"[\w.]+", match[1].replace("(_)", "")) if match else []
        if _named(names, families, below):
            if parts and parts[-1][0] and parts[-1][1][-1].endswith(",") and indent == margin:
                parts[-1][0].extend(names)
            else:
                parts.append((names, []))
            margin = indent if number else -1  # a row of a table ends where the indentation does
        elif not parts or (parts[-1][0] and indent <= margin):
            parts.append(([], []))
        parts[-1][1].append(text)
    for names, lines in parts:
        yield names, " ".join(line for line in lines if re.search(r"\w", line))
