"""Helpers for text that people read."""

import difflib
import json
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence

# Control characters, line separators, bidirectional overrides, and code points that are not
# characters. Tab and newline are allowed.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# GitHub Actions obeys a line of a log that starts with `::`, or has `##[` anywhere.
_LOG_COMMAND = re.compile(r"^[^\S\n]*(?=::)|##(?=\[)", re.MULTILINE)


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def inert(lines: str) -> str:
    """Escapes whole lines, so that neither a terminal nor a CI log takes them for commands."""
    return _LOG_COMMAND.sub(r"\g<0>\\", printable(lines))


def inert_json(value: object, *, indent: int | None = None, only_ascii: bool = True) -> str:
    """Writes JSON that a CI log does not obey. Without `only_ascii`, it suits TOML and YAML."""
    return inert_dump(json.dumps(value, indent=indent, ensure_ascii=only_ascii))


def inert_dump(dumped: str) -> str:
    """Escapes JSON text for a CI log, and keeps its value."""
    return dumped.replace("##[", "##\\u005b")


def say(message: str) -> None:
    """Tells the user something, on stderr."""
    print(inert(f"flagreg: {message}"), file=sys.stderr, flush=True)


def one_line(text: str, limit: int | None = None) -> str:
    """`text` on a single printable line of at most `limit` characters."""
    line = printable(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


def wrap(text: str, first: str = "", rest: str = "") -> str:
    """Wraps and escapes text at 100 columns, with these prefixes. Its own line breaks stay."""
    lines: list[str] = []
    for line in text.strip().split("\n"):
        lines += textwrap.wrap(
            one_line(line).replace(" ::", "\0::"),  # no line may come to start with `::`
            width=100,
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return inert("\n".join(lines).replace("\0", " "))


def paragraph(text: str, indent: int = 0) -> str:
    """`text` wrapped as one paragraph, with a hanging indent."""
    return wrap(one_line(text), " " * indent, " " * (indent + 4))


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


def unused(name: str, taken: Collection[str | None]) -> str:
    """The first of `name`, `name-2`, `name-3` and so on that is not taken."""
    names = (name + f"-{n}" * (n > 1) for n in range(1, len(taken) + 2))
    return next(each for each in names if each not in taken)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def size(number_of_bytes: int) -> str:
    from rich.filesize import decimal

    return decimal(number_of_bytes)


def possessive(name: str) -> str:
    return name + ("'" if name.endswith("s") else "'s")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns of printable text."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
