"""`flagreg run`."""

import sys
from typing import Annotated

import typer

from flagreg import check as checking
from flagreg.cli.options import (
    DefectOption,
    ManifestArgument,
    NoExclusionsOption,
    SimulateOption,
    checked_defects,
)


def run(
    manifest: ManifestArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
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
    from flagreg.launch.settings import Settings

    defects = checked_defects(defect, simulate=simulate)
    checked = checking.check(manifest)
    for problem in checked.problems:
        print(problem, file=sys.stderr)
    device = checked.manifest.device
    settings = Settings(
        manifest=str(checked.manifest.path.resolve()),
        host=None if simulate else device.host,
        wait_for_cuda=device.dispatch_key == "CUDA" and not simulate,
        simulate=simulate,
        record=report,
        strict=strict,
        exclusions=not no_exclusions,
        defects=list(defects),
    )
    raise typer.Exit(parent.run(command, settings))
