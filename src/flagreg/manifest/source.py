"""Reads one manifest file, and says what is wrong with one that is not TOML."""

import io
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli

from flagreg.errors import ManifestError, Problem, Severity
from flagreg.manifest.positions import STRING, Location, locate

__all__ = ["MAX_BYTES", "MAX_DEPTH", "Location", "Source", "decode", "read", "read_text", "refusal"]

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 16
"""The deepest nesting of arrays and inline tables, and the most parts in a dotted key."""

_STRING_OR_COMMENT = re.compile(rf"#.*|{STRING}")
_STRUCTURE = re.compile(rf"#.*|{STRING}|[\[\]{{}}.,=\n]")
_WORD = re.compile(r"[A-Za-z_][\w.-]*")
_BOOLEANS = {"true": "true", "yes": "true", "false": "false", "no": "false"}

# What editors, chat tools and web pages do to TOML: a pattern, the cause, and the fix.
_ACCIDENTS = (
    (r"^\s*(```|~~~)", "a Markdown code fence", "delete the fence lines"),
    ("[\u2018\u2019\u201c-\u201e]", "a curly quote", 'retype it as a straight quote (")'),
    ("[\u00a0\u2007\u202f]", "a no-break space", "retype it as an ordinary space"),
    ("[\u2000-\u200d\u2060\u3000\ufeff]", "an invisible character", "retype the line"),
    (r"^\s*(?:- |[\w-]+:(?:\s|$))", "YAML syntax", "TOML has `key = value` and [[exclude]]"),
)


@dataclass(frozen=True, eq=False)
class Source:
    """A file's text and its parsed, unvalidated content."""

    path: Path
    text: str
    data: dict[str, Any]

    @cached_property
    def _positions(self) -> dict[Location, int]:
        return locate(self.text)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def get(self, location: Location, default: Any = None) -> Any:
        value: Any = self.data
        for part in location:
            try:
                value = value[part]
            except (LookupError, TypeError):
                return default
        return value

    def line(self, location: Location) -> int:
        """The line of `location`, or of the nearest thing around it that is in the file."""
        while location and location not in self._positions:
            location = location[:-1]
        return self._positions.get(location, 1)

    def problem(
        self, location: Location, message: str, suggestion: str, severity: Severity = "error"
    ) -> Problem:
        line = self.line(location)
        text = _excerpt(self._lines[line - 1])
        return Problem(self.path, line, text, message, suggestion, severity)


def read_text(path: Path) -> str:
    """A file's text, with no BOM and with Unix line endings. Raises `ManifestError`."""
    return decode(path, _read_bytes(path))


def read(path: Path) -> Source:
    """Parses a file, or raises `ManifestError`."""
    text = read_text(path)
    _limit_depth(path, text)
    try:
        data = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise _syntax_error(path, text, error) from None
    except ValueError as error:  # an integer with more digits than Python will convert
        raise refusal(path, f"invalid TOML: {error}", "use a smaller number") from None
    if not data:
        raise refusal(path, "the file is empty", 'start with schema = 1 and extends = "sm90"')
    return Source(path, text, data)


def _excerpt(line: str) -> str:
    return line.strip() if len(line) <= 160 else line[:160].strip() + "..."


def refusal(
    path: Path, message: str, suggestion: str, text: str = "", line: int | None = None
) -> ManifestError:
    """An error that quotes one line of a file's `text`."""
    excerpt = _excerpt(text.split("\n", line)[line - 1]) if line else ""
    return ManifestError([Problem(path, line, excerpt, message, suggestion)])


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
        raise refusal(path, message, "give the path of a readable file") from None
    if len(content) > MAX_BYTES:
        message = f"the file is larger than {MAX_BYTES // 2**20} MiB"
        raise refusal(path, message, "check that it is a manifest, or split it with `extends`")
    return content


def decode(path: Path, content: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and turns any line ending into a newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        encoding, byte = error.encoding.upper(), error.object[error.start]
        message = f"the file is not valid {encoding} (byte {byte:#04x})"
        text = error.object.decode(error.encoding, "replace")
        raise refusal(path, message, "save it as UTF-8", text, line) from None
    return text.removeprefix("\ufeff")  # converting a file to UTF-16 may leave it with two BOMs


def _limit_depth(path: Path, text: str) -> None:
    """Refuses deep nesting before tomli, whose time is quadratic in a key's depth, sees it."""
    depth = dots = 0
    for match in _STRUCTURE.finditer(text):
        char = text[match.start()]
        if char == ".":
            dots += 1
        elif char not in "\"'#":
            dots = 0
            depth = max(depth + (char in "[{") - (char in "]}"), 0)
        if depth > MAX_DEPTH or dots >= MAX_DEPTH:
            line = text.count("\n", 0, match.start()) + 1
            message = f"this is nested more than {MAX_DEPTH} levels deep"
            raise refusal(path, message, "look for an unclosed bracket", text, line)


def _bare_word(word: str) -> tuple[str, str]:
    """The message and the suggestion for a word that stands where a value should."""
    message = f"invalid TOML: `{_excerpt(word)}` is not a value"
    if meant := _BOOLEANS.get(word.lower()):
        return message, f"write `{meant}`, in lower case and with no quotes"
    if word.lower() in ("none", "null", "nil"):
        absent = 'to match an argument that is None, write absent = ["NAME"] in `when`'
        return message, f"TOML has no None, so leave the key or the item out; {absent}"
    return message, 'put text in straight quotes ("), and write true and false in lower case'


def _syntax_error(path: Path, text: str, error: tomli.TOMLDecodeError) -> ManifestError:
    lines = text.split("\n")
    number = min(error.lineno, len(lines))
    line = lines[number - 1]
    bare = _STRING_OR_COMMENT.sub("", line)
    message, suggestion = f"invalid TOML: {error.msg}", "correct this line, or the one before it"
    if table := re.match(r"\s*\[\[?\s*(exclude|supply|patch|drop)\s*\]", line):
        if re.search(rf"^[ \t]*\[[ \t]*{table[1]}[ \t]*\]", text, re.MULTILINE):
            message = f"[{table[1]}] is a single table, and a manifest has a list of them"
            suggestion = f"write [[{table[1]}]] for each entry"
    elif error.msg == "Invalid value" and (word := _WORD.match(text, error.pos)):
        message, suggestion = _bare_word(word[0])
    elif re.search(r"\b(date|review-by)\s*=\s*\d+[-/.]", bare) and "overwrite" not in error.msg:
        suggestion = "write a day that exists, like 2026-03-31, and read the rest of the line"
    elif "overwrite" in error.msg:
        suggestion = "a key appears twice in one table: is an [[exclude]] line missing?"
    elif "\\" in line:
        suggestion = "double each backslash, or use 'single quotes'"
    # Inside a well-formed string these characters are harmless.
    suspect = line if line.count('"') % 2 else bare
    for pattern, cause, fix in _ACCIDENTS:
        if re.search(pattern, suspect):
            message, suggestion = f"invalid TOML: this line has {cause}", fix
            break
    return refusal(path, message, suggestion, text, number)
