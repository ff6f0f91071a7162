"""Formats problems as GitHub Actions annotations, which a pull request shows beside their lines."""

import os
from pathlib import Path

from flagreg.errors import Problem
from flagreg.text import printable

_IN_MESSAGE = {"%": "%25", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def annotation(problem: Problem) -> str:
    root = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    path = Path(os.path.realpath(problem.path))
    properties = {
        "file": (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(),
        "line": problem.line,
        "title": f"flagreg check ({problem.severity})",
    }
    listed = ",".join(f"{k}={_escape(str(v), _IN_PROPERTY)}" for k, v in properties.items() if v)
    message = _escape(f"{problem.message}\nhelp: {problem.suggestion}", _IN_MESSAGE)
    return f"::{'warning' if problem.severity == 'warning' else 'error'} {listed}::{message}"


def _escape(text: str, escapes: dict[str, str]) -> str:
    return "".join(escapes.get(char, char) for char in printable(text))
