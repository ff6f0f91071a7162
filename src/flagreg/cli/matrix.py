"""`flagreg matrix`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli.options import JsonOption, OutputOption, emit, fail
from flagreg.text import say


class Format(str, Enum):
    csv = "csv"
    markdown = "markdown"
    json = "json"


_BY_SUFFIX = {".md": Format.markdown, ".markdown": Format.markdown, ".json": Format.json}


def matrix(
    results: Annotated[
        Path,
        typer.Argument(
            metavar="RESULTS", help="A results.json from `flagreg verify`, or its folder."
        ),
    ],
    form: Annotated[
        Format | None,
        typer.Option("--format", help="By default csv, unless --output ends in .md or .json."),
    ] = None,
    as_json: JsonOption = False,
    output: OutputOption = None,
) -> None:
    """Show where each of PyTorch's ops runs, in each dtype, or else each of its modules."""
    from flagreg.review.matrix import modules, render
    from flagreg.review.matrix.model import Matrix
    from flagreg.review.results.verify import load

    if as_json and form not in (None, Format.json):
        fail("give --json or another --format, not both", 2)
    try:
        found = load(results)
    except ValueError as error:
        fail(str(error), 2)
    if output and output.resolve() in (results.resolve(), results.resolve() / "results.json"):
        fail(f"{output} holds the results; write the matrix to another file", 2)
    by_suffix = _BY_SUFFIX.get(output.suffix.lower()) if output else None
    form = Format.json if as_json else form or by_suffix or Format.csv
    writer, shown = (render, Matrix(found)) if found.modules is None else (modules, found)
    emit(getattr(writer, f"as_{form.value}")(shown), output)
    for caveat in found.caveats() if form is Format.csv else ():
        say(caveat)
