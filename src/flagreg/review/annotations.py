"""Formats problems as GitHub Actions annotations, which a pull request shows beside their lines."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from flagreg.errors import Problem
from flagreg.text import count, inert, printable

_IN_MESSAGE = {"%": "%25", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}
MAX_SHOWN = 10
"""How many errors, and how many warnings, GitHub shows for one step."""


class Annotations:
    """Annotates each problem once. Those that GitHub would hide are plain text, and are counted."""

    def __init__(self) -> None:
        self._seen: set[str] = set()  # manifests that share a parent share its problems
        self._counts: Counter[str] = Counter()

    def lines(self, problems: Iterable[Problem]) -> Iterator[str]:
        for problem in problems:
            if (line := _annotation(problem)) not in self._seen:
                self._seen.add(line)
                self._counts[_kind(problem)] += 1
                yield line if self._counts[_kind(problem)] <= MAX_SHOWN else str(problem)

    def rest(self) -> str | None:
        """A notice, which is a kind of its own, of how many problems have no annotation."""
        hidden = [(kind, total - MAX_SHOWN) for kind, total in sorted(self._counts.items())]
        if more := " and ".join(count(n, f"more {kind}") for kind, n in hidden if n > 0):
            limit = f"GitHub shows {MAX_SHOWN} annotations of a kind"
            return f"::notice title=flagreg check::{limit}. This step's log has {more}."
        return None


def _kind(problem: Problem) -> str:
    return "warning" if problem.severity == "warning" else "error"


def _annotation(problem: Problem) -> str:
    root = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    path = Path(os.path.realpath(problem.path))
    properties = {
        "file": (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
        "line": problem.line,
        "title": f"flagreg check ({problem.severity})",
    }
    listed = ",".join(f"{k}={_escape(str(v), _IN_PROPERTY)}" for k, v in properties.items() if v)
    message = _escape(f"{problem.message}\nhelp: {problem.suggestion}", _IN_MESSAGE)
    return "::" + inert(f"{_kind(problem)} {listed}::{message}")


def _escape(text: str, escapes: dict[str, str]) -> str:
    return "".join(escapes.get(char, char) for char in printable(text))
