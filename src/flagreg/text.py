"""Helpers for text that people read."""

import difflib
import re
import sys
from collections.abc import Iterable, Sequence

# Control characters, line separators and bidirectional overrides. Tab and newline are allowed.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    """Tell the user something, on stderr."""
    print(printable(f"flagreg: {message}"), file=sys.stderr, flush=True)


def one_line(text: str, limit: int | None = None) -> str:
    """`text` on a single printable line of at most `limit` characters."""
    line = printable(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    word = word[:100].lower()
    matches = difflib.get_close_matches(word, list(candidates), n=5, cutoff=0.7)
    # difflib underrates two letters that have changed places.
    return min(matches, key=lambda match: sorted(match) != sorted(word), default=None)


def choose_from(word: str, candidates: Sequence[str]) -> str:
    """A suggestion for a `word` that is not among `candidates`."""
    if match := closest(word.replace("_", "-"), candidates):
        return f"did you mean `{match}`?"
    return f"use one of: {', '.join(candidates)}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns of printable text."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
