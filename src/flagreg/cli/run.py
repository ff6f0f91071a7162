"""`flagreg run`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli.options import (
    DefectOption,
    ManifestArgument,
    NoExclusionsOption,
    SimulateOption,
    checked_defects,
    emit,
    fail,
    load,
)
from flagreg.cli.tools import CommandArgument


def run(
    manifest: ManifestArgument,
    command: CommandArgument,
    simulate: SimulateOption = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print, for each process, which ops ran where.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the manifest cannot be activated.")
    ] = False,
    no_exclusions: NoExclusionsOption = False,
    defect: DefectOption = None,
    usage: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write, as JSON, where all processes' calls ran."),
    ] = None,
) -> None:
    """Run an unmodified program with a manifest active, in its child processes too."""
    from flagreg.launch import parent
    from flagreg.launch.settings import for_manifest

    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    settings = for_manifest(
        checked.manifest, simulate=simulate, exclusions=not no_exclusions, defects=defects
    )
    settings.update({"record": report or usage is not None, "strict": strict})
    if usage and (usage.is_dir() or not os.access(usage.resolve().parent, os.W_OK)):
        fail(f"cannot write {usage}: it is a folder, or its folder is missing or read-only", 2)
    status, calls = parent.run(command, settings, report=report)
    if usage:
        emit(json.dumps(calls, indent=1) + "\n", usage)
    raise typer.Exit(status)
