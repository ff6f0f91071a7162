"""`flagreg tune`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from flagreg import files
from flagreg.cli import program, tools
from flagreg.cli.options import JsonOption, ManifestArgument, fail, load
from flagreg.cli.tools import ProposeOption
from flagreg.text import inert_dump, say


def tune(
    manifest: ManifestArgument,
    command: tools.RecordedArgument = None,
    calls: tools.CallsOption = None,
    tile_seconds: Annotated[
        float, typer.Option(min=0, help="How long to search for tiles. With 0 they stay.")
    ] = 600,
    repeats: Annotated[
        int,
        typer.Option(
            min=0, max=100, help="Timed runs with a proposal, and without it. 0 trusts it."
        ),
    ] = 3,
    workers: tools.WorkersOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Where the results and logs go."),
    ] = None,
    propose: ProposeOption = None,
    as_json: JsonOption = False,
    simulate: Annotated[bool, typer.Option("--simulate", hidden=True)] = False,
) -> None:
    """Choose the fastest right kernels and tiles for a program's calls."""
    from flagreg.launch.settings import for_manifest
    from flagreg.review.results.tune import Tuning
    from flagreg.testing import pool
    from flagreg.testing.proposals import writing
    from flagreg.testing.rehearsal import Settings
    from flagreg.testing.samples import call_choice, call_file
    from flagreg.tools.record.run import Recording
    from flagreg.tools.tune import candidates, proposing, run, summary

    if simulate:
        fail("the simulator's times say nothing about a device, so tune needs real hardware", 2)
    checked, recording = load(manifest, None), Recording()
    if repeats == 1:
        fail("one run shows no spread, so --repeats must be 0, or 2 or more", 2)
    if not (command or calls):
        fail("give a command after `--`, or --calls", 2)
    try:
        stored = call_file.read_all(calls or ())
    except ValueError as error:
        fail(str(error), 2)
    policy = checked.manifest
    scope = repr((str(policy.path.resolve()), command or calls))
    folder = output or tools.default_folder(f"{policy.name}-tune", scope)
    result = Tuning(manifest=policy.name, command=tools.as_text(command or ()))

    with ExitStack() as stack:
        tools.prepare_output(stack, folder, propose, checked)
        (scratch := folder / "drafts").mkdir(exist_ok=True)
        reaching = candidates.write_manifest(checked, scratch)
        try:
            with program.failures_reported():
                if command:
                    settings = for_manifest(policy, simulate=False)
                    target, _ = program.prepare(stack, command, settings, folder)
                    recording.run(target, reaching)
                if not (lines := call_choice.distinct([*stored, *recording.lines])):
                    fail("the files have no call", 1)
                call_file.write(folder / "calls.jsonl", lines)
                tuner = run.Tuner(Settings(str(reaching), simulate=False))
                size = min(workers or pool.default_workers(), 4 * len(lines))
                tuner.tune(lines, size, tile_seconds, result)
                proposal = proposing.entries(result, checked), proposing.tiles(result)
                if any(proposal) and propose and command and repeats:
                    writing.write(
                        draft := scratch / f"tuned-{policy.name}.toml", checked, *proposal
                    )
                    result.trial = run.time_proposal(target, draft, repeats)
        finally:
            if result.ops:
                text = result.model_dump_json(indent=1, exclude_none=True)
                print(inert_dump(text) if as_json else summary.text(result), flush=True)
                files.replace(folder / "tuning.json", f"{text}\n".encode())
        if propose and any(proposal) and (result.trial is None or result.trial.faster):
            tools.propose(propose, checked, *proposal)
        elif propose:
            why = "the proposal made no clear difference" if any(proposal) else "all can stay"
            say(f"{why}, so nothing is written to {propose}")
