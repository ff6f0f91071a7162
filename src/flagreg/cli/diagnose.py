"""`flagreg diagnose`."""

import tempfile
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flagreg import files
from flagreg.cli import tools
from flagreg.cli.options import (
    DefectOption,
    JsonOption,
    ManifestArgument,
    NoExclusionsOption,
    SimulateOption,
    checked_defects,
    fail,
    load,
)
from flagreg.cli.tools import INTERRUPTED, CommandArgument, OpsOption, ProposeOption, TimeoutOption
from flagreg.text import inert_dump, say


class Method(str, Enum):
    both = "both"
    shadow = "shadow"
    bisect = "bisect"


def diagnose(
    manifest: ManifestArgument,
    command: CommandArgument,
    method: Annotated[
        Method, typer.Option(help="Compare each call, bisect by the exit status, or both in turn.")
    ] = Method.both,
    ops: OpsOption = None,
    simulate: SimulateOption = False,
    defect: DefectOption = None,
    no_exclusions: NoExclusionsOption = False,
    every_call: Annotated[
        bool, typer.Option("--every-call", help="Compare every call, and not a sample of repeats.")
    ] = False,
    timeout: TimeoutOption = 60,
    repeats: Annotated[
        int, typer.Option(min=1, max=100, help="Runs that must agree on a verdict, in bisection.")
    ] = 3,
    variations: Annotated[
        int,
        typer.Option(min=0, max=10_000, help="The most variations of a failing call to run."),
    ] = 120,
    save_values: Annotated[
        float,
        typer.Option(
            min=0, max=2**20, metavar="MB", help="Save a culprit's operands, if they fit in this."
        ),
    ] = 0,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FOLDER", help="Where the results, reproducers and logs go."
        ),
    ] = None,
    propose: ProposeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the ops that break an unmodified program."""
    from flagreg.launch.settings import FOLDER_VARIABLE, for_manifest
    from flagreg.review.results.diagnose import Diagnosis
    from flagreg.testing import orphans, reproducer_files
    from flagreg.testing.program.options import RunOptions
    from flagreg.testing.program.supervisor import CannotStart, Program
    from flagreg.tools.diagnose import summary
    from flagreg.tools.diagnose.run import Diagnoser

    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    policy, name = checked.manifest, tools.portable_name(manifest, checked)
    _, keys = tools.chosen_ops(ops, checked)
    flags = ["--simulate"] * simulate + ["--no-exclusions"] * no_exclusions
    flags += [f"--defect={each}" for each in defects]
    again = ["flagreg", "diagnose", name, *flags, "--", *command]
    scope = repr((again, method.value, sorted(keys or ())))
    folder = output or tools.default_folder(f"{policy.name}-diagnose", scope)
    options = RunOptions(
        manifest=name,
        only=None if keys is None else frozenset(keys),
        every_call=every_call,
        most_saved=int(save_values * 1e6),
        timeout=timeout,
    )
    settings = for_manifest(
        policy, simulate=simulate, exclusions=not no_exclusions, defects=defects
    )
    diagnosis = Diagnosis(
        manifest=policy.name,
        command=tools.as_text(command),
        with_exclusions=not no_exclusions,
    )

    with ExitStack() as stack:
        tools.prepare_output(stack, folder, propose, checked)
        reproducer_files.clear(folder, ".py", ".pt", ".sh")
        scratch = tempfile.TemporaryDirectory(prefix="flagreg-", ignore_cleanup_errors=True)
        program = Program(command, settings, folder, Path(stack.enter_context(scratch)))
        stack.enter_context(orphans.guarded(program.scratch, FOLDER_VARIABLE))
        diagnoser = Diagnoser(
            program, options, diagnosis, policy.provider, folder, again, variations
        )
        say(f"the program's output goes to {folder}")
        try:
            diagnoser.run(
                shadow=method != Method.bisect, bisect=method != Method.shadow, repeats=repeats
            )
        except CannotStart as error:
            fail(str(error), 2)
        except KeyboardInterrupt:
            say("interrupted")
        text = diagnosis.model_dump_json(indent=1)
        print(inert_dump(text) if as_json else summary.text(diagnosis, folder), flush=True)
        files.replace(folder / "diagnosis.json", f"{text}\n".encode())
        if propose and (diagnosis.culprits or diagnosis.clean):
            tools.propose(propose, checked, diagnoser.proposals())
    raise typer.Exit(not diagnosis.clean if diagnosis.complete else INTERRUPTED)
