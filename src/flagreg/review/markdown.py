"""Puts users' text into GitHub's Markdown so that it shows as it was written."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from flagreg.manifest.entries import Evidence
from flagreg.text import printable

# No character of a word can end a code span or a table's cell.
_WORD = r"[\w@#$%&+,./:=?~-]+"
# GitHub finds mentions, references, emoji, links and maths after it has undone the escapes, and
# leaves them alone only in code.
_LIVE = re.compile(r"[@$]|#\d|\bGH-\d|:[\w+-]+:|://|www\.", re.IGNORECASE)
_SYNTAX = re.compile(r"[\\*\[\]<>|~&#!]|(?<![^\W_])_|_(?![^\W_])")


def text(value: str) -> str:
    """Escapes text for use inside a line or a cell, after something of our own."""

    def piece(match: re.Match[str]) -> str:
        if _LIVE.search(match[0]):
            return f"`{match[0]}`"
        return _SYNTAX.sub(r"\\\g<0>", match[0]).replace("`", "&#96;")

    lines = (" ".join(line.split()) for line in printable(value).strip().split("\n"))
    return "<br>".join(re.sub(f"{_WORD}|.", piece, line) for line in lines)


def code(value: str) -> str:
    return f"`{value}`" if re.fullmatch(_WORD, value) else text(value)


def codes(values: Iterable[str]) -> str:
    return ", ".join(map(code, values))


def evidence(found: Evidence | None) -> str:
    if found is None:
        return "none"
    words = text(str(found.model_copy(update={"url": None})))
    return f"{words}, <{quote(found.url, safe='%/:=&?~#+!$,;@')}>" if found.url else words


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Builds a table from cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
