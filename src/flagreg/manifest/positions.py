"""Finds the line of each key and array item in valid TOML, which tomli does not report."""

import re
from collections import Counter
from collections.abc import Iterator

import tomli

Location = tuple[str | int, ...]
"""A path of keys and array indices from the top of a document."""

STRING = (
    r'"""(?:[^"\\]+|\\[\s\S]|"(?!""))*(?:"{3,5}|\\?\Z)'
    r"|'''[\s\S]*?(?:'{3,5}|\Z)"
    r'|"(?:[^"\\\n]+|\\.)*"?'
    r"|'[^'\n]*'?"
)
"""Any TOML string. It also matches an unterminated one, so that it never backtracks."""

_TOKEN = re.compile(rf"\n|#.*|{STRING}|[\[\]{{}},=.]|[^\s\[\]{{}},=.#\"']+")


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] != "#":
            yield token, line
        line += token.count("\n")


class _Scanner:
    def __init__(self, text: str) -> None:
        self.lines: dict[Location, int] = {}
        self._tokens = _tokens(text)
        self._tables: Counter[Location] = Counter()
        self._advance()

    def _advance(self) -> None:
        self._token, self._line = next(self._tokens, ("", 0))

    def _skip(self, *tokens: str) -> None:
        while self._token in tokens:
            self._advance()

    def document(self) -> None:
        table: Location = ()
        self._skip("\n")
        while self._token:
            if self._token == "[":
                table = self._header()
            else:
                self._pair(table)
            self._skip("\n")

    def _header(self) -> Location:
        line = self._line
        self._advance()
        repeated = self._token == "["
        self._skip("[")
        location: Location = ()
        keys = self._keys()
        for number, key in enumerate(keys, 1):
            location += (key,)
            self.lines.setdefault(location, line)
            if repeated and number == len(keys):
                self._tables[location] += 1
            if location in self._tables:
                location += (self._tables[location] - 1,)
                self.lines.setdefault(location, line)
        self._skip("]")
        return location

    def _keys(self) -> list[str]:
        keys = []
        while self._token not in ("=", "]", ""):
            if self._token[0] in "\"'":
                keys.append(tomli.loads(f"key = {self._token}")["key"])
            elif self._token != ".":
                keys.append(self._token)
            self._advance()
        return keys

    def _pair(self, location: Location) -> None:
        line = self._line
        for key in self._keys():
            location += (key,)
            self.lines.setdefault(location, line)
        self._advance()
        self._value(location)

    def _value(self, location: Location) -> None:
        self.lines.setdefault(location, self._line)
        closer = {"[": "]", "{": "}"}.get(self._token)
        if closer is None:
            while self._token not in (",", "]", "}", "\n", ""):
                self._advance()
            return
        self._advance()
        self._skip("\n")
        index = 0
        while self._token not in (closer, ""):
            if closer == "]":
                self._value((*location, index))
            else:
                self._pair(location)
            index += 1
            self._skip(",", "\n")
        self._advance()


def locate(text: str) -> dict[Location, int]:
    """The line, counted from 1, at which each location in a valid document starts."""
    scanner = _Scanner(text)
    scanner.document()
    return scanner.lines
