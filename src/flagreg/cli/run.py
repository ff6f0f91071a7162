"""`flagreg run`."""

from typing import Annotated

import typer

from flagreg.cli.options import (
    DefectOption,
    ManifestArgument,
    NoExclusionsOption,
    SimulateOption,
    checked_defects,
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
) -> None:
    """Run an unmodified program with a manifest active, in its child processes too."""
    from flagreg.launch import parent
    from flagreg.launch.settings import for_manifest

    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    settings = for_manifest(
        checked.manifest, simulate=simulate, exclusions=not no_exclusions, defects=defects
    )
    settings.update({"record": report, "strict": strict})
    raise typer.Exit(parent.run(command, settings))
