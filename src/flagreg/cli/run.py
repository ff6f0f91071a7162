"""`flagreg run`."""

import sys
from typing import Annotated

import typer

from flagreg import check as checking
from flagreg.cli.options import ManifestArgument, fail
from flagreg.sim import DEFECTS
from flagreg.text import choose_from


def run(
    manifest: ManifestArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    simulate: Annotated[bool, typer.Option("--simulate", help="Use the simulator.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Print, for each process, which ops ran where.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the manifest cannot be activated.")
    ] = False,
    no_exclusions: Annotated[
        bool, typer.Option("--no-exclusions", help="Register every op, as stock FlagGems does.")
    ] = False,
    defect: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"With --simulate, model one of: {', '.join(DEFECTS)}."),
    ] = None,
) -> None:
    """Run an unmodified program with a manifest active, in its child processes too."""
    from flagreg.launch import parent
    from flagreg.launch.settings import Settings

    for name in defect or ():
        if name not in DEFECTS:
            fail(f"unknown defect model `{name}`; {choose_from(name, DEFECTS)}", 2)
        if not simulate:
            fail("--defect needs --simulate", 2)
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
        defects=defect or [],
    )
    raise typer.Exit(parent.run(command, settings))
