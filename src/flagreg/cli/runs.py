"""`flagreg diff`, for two results of `verify` or two usage files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer

from flagreg.cli.options import emit, fail
from flagreg.text import inert_json

_KINDS = {"fingerprint": "results", "calls": "usage"}
"""A field that only each kind of file has."""


def kind_of(name: str) -> str | None:
    """`results` or `usage`, if a file is one."""
    with suppress(OSError, ValueError, RecursionError):
        path = Path(name)
        data = json.loads((path / "results.json" if path.is_dir() else path).read_bytes())
        return next((_KINDS[key] for key in _KINDS if isinstance(data, dict) and key in data), None)
    return None


def compare(files: list[str], form: str, output: Path | None, *, strict: bool) -> NoReturn:
    from flagreg.review import trend
    from flagreg.review.results import usage, verify

    kinds = set(map(kind_of, files)) - {None}
    if len(files) != 2 or len(kinds) != 1:
        fail("give two results of verify, or two usage files", 2)
    old, new = files
    try:
        if kinds == {"usage"}:
            found = trend.of_usage(usage.load(Path(old)), usage.load(Path(new)), (old, new))
        else:
            found = trend.of_results(verify.load(Path(old)), verify.load(Path(new)), (old, new))
    except ValueError as error:
        fail(str(error), 2)
    if form == "json":
        emit(inert_json(found.model_dump(), indent=2) + "\n", output)
    else:
        emit(found.as_markdown() if form == "markdown" else found.as_text(), output)
    raise typer.Exit(strict and bool(found.regressions))
