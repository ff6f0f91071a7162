"""`flagreg tune`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from flagreg import files
from flagreg.cli import program, tools
from flagreg.cli.options import JsonOption, ManifestArgument, fail, load
from flagreg.cli.tools import CommandArgument, ProposeOption
from flagreg.manifest import loading, source
from flagreg.rules.table import build_table
from flagreg.text import inert_dump, say


def tune(
    manifest: ManifestArgument,
    command: CommandArgument,
    repeats: Annotated[
        int, typer.Option(min=2, max=100, help="Timed runs with a proposal, and without it.")
    ] = 3,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Where the results and logs go."),
    ] = None,
    propose: ProposeOption = None,
    as_json: JsonOption = False,
    simulate: Annotated[bool, typer.Option("--simulate", hidden=True)] = False,
) -> None:
    """Rank ops by the time that they cost an unmodified program."""
    from flagreg.launch.settings import for_manifest
    from flagreg.review.results.tune import Tuning
    from flagreg.testing.proposals import writing
    from flagreg.tools.tune import run, summary

    if simulate:
        fail("the simulator's times say nothing about a device, so tune needs real hardware", 2)
    checked = load(manifest, None)
    if propose and propose.is_file() and not _is_overlay(propose):
        fail(f"exclusions for speed suit one program, so give them an overlay and not {propose}", 2)
    policy = checked.manifest
    scope = repr((str(policy.path.resolve()), command))
    folder = output or tools.default_folder(f"{policy.name}-tune", scope)
    result = Tuning(manifest=policy.name, command=tools.as_text(command))

    with ExitStack() as stack:
        tools.prepare_output(stack, folder, propose, checked)
        settings = for_manifest(policy, simulate=False)
        target, scratch = program.prepare(stack, command, settings, folder)
        try:
            with program.failures_reported():
                run.profile(target, build_table(policy, checked.inventory), result)
                if (proposals := run.proposals(result)) and propose:
                    writing.write(draft := scratch / "proposed.toml", checked, proposals)
                    result.trial = run.time_proposal(target, draft, repeats)
        finally:
            if result.ops:
                text = result.model_dump_json(indent=1)
                print(inert_dump(text) if as_json else summary.text(result), flush=True)
                files.replace(folder / "tuning.json", f"{text}\n".encode())
        if propose and result.trial and result.trial.faster:
            tools.propose(propose, checked, proposals)
        elif propose:
            why = "the proposal made no clear difference" if proposals else "every op can stay"
            say(f"{why}, so nothing is written to {propose}")


def _is_overlay(path: Path) -> bool:
    """Whether a manifest is neither bundled nor a vendor's own, which declares the device."""
    bundled = path.resolve().is_relative_to(loading.shipped("configs").resolve())
    return not bundled and (not path.stat().st_size or "device" not in source.read(path).data)
