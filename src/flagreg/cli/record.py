"""`flagreg record`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli import program, tools
from flagreg.cli.options import ManifestArgument, SimulateOption, fail, load
from flagreg.cli.tools import CommandArgument


def record(
    manifest: ManifestArgument,
    command: CommandArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where the calls go.")
    ] = Path("calls.jsonl"),
    per_op: Annotated[int, typer.Option(min=1, help="The most calls to keep of one op.")] = 32,
    simulate: SimulateOption = False,
) -> None:
    """Record an unmodified program's calls, for `verify --calls`."""
    from flagreg.launch.settings import for_manifest
    from flagreg.testing.samples import call_file
    from flagreg.tools.record.run import Recording

    checked = load(manifest, None)
    try:
        call_file.check_target(output)
    except ValueError as error:
        fail(str(error), 2)
    policy, recording = checked.manifest, Recording()
    folder = tools.default_folder(f"{policy.name}-record", str(output.resolve()))

    with ExitStack() as stack:
        tools.prepare_output(stack, folder, None, checked)
        target, _ = program.prepare(stack, command, for_manifest(policy, simulate=simulate), folder)
        try:
            with program.failures_reported():
                recording.run(target)
        finally:
            if recording.lines:
                print(recording.save(output, per_op), flush=True)
