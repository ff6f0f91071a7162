"""`flagreg report`."""

import datetime
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagreg.cli.options import (
    AllOption,
    InventoryOption,
    ManifestsArgument,
    OutputOption,
    chosen_manifests,
    emit,
    fail,
    load,
)

if TYPE_CHECKING:
    from flagreg.review.results.verify import Results


class Format(str, Enum):
    html = "html"
    markdown = "markdown"


def report(
    manifests: ManifestsArgument = None,
    everything: AllOption = False,
    results: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A results.json from `flagreg verify`, or its folder."),
    ] = None,
    usage: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A file from `flagreg run --usage`, of the first manifest."
        ),
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", help="By default html, unless --output ends in .md."),
    ] = None,
    inventory: InventoryOption = None,
    output: OutputOption = None,
) -> None:
    """Write one page with every op's status under each manifest, and the reasons."""
    from flagreg.review.report import render
    from flagreg.review.report.model import Column, Report
    from flagreg.review.report.usage import ProgramUsage
    from flagreg.review.results.usage import load as load_usage

    plans = {}
    for reference in chosen_manifests(manifests, everything=everything):
        checked = load(reference, inventory)
        plans[reference] = checked.table
    names = [plan.manifest.name for plan in plans.values()]
    found = _results(results or [], names)
    columns = [
        Column(name if names.count(name) == 1 else reference, plan, found.get(name))
        for name, (reference, plan) in zip(names, plans.items(), strict=True)
    ]
    try:
        program = ProgramUsage(usage.name, load_usage(usage), columns[0].plan) if usage else None
    except ValueError as error:
        fail(str(error), 2)
    page = Report(columns, datetime.datetime.now(datetime.timezone.utc).date(), program)
    if form is None and output and output.suffix.lower() in (".md", ".markdown"):
        form = Format.markdown
    emit(render.as_markdown(page) if form is Format.markdown else render.as_html(page), output)


def _results(files: list[Path], names: list[str]) -> "dict[str, Results]":
    """Loads result files, and matches each to the manifest whose name it carries."""
    from flagreg.review.results.verify import load as load_results

    found: dict[str, Results] = {}
    for file in files:
        try:
            loaded = load_results(file)
        except ValueError as error:
            fail(str(error), 2)
        name = loaded.manifest
        if names.count(name) != 1:
            fail(
                f"{file} needs one manifest named {name}, and the report has {', '.join(names)}", 2
            )
        if found.setdefault(name, loaded) is not loaded:
            fail(f"two results are for {name}; give one, or join shards with `flagreg merge`", 2)
    return found
