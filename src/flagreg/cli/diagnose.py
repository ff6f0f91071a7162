"""`flagreg diagnose`."""

import tempfile
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flagreg import files
from flagreg.cli import investigating
from flagreg.cli.investigating import (
    INTERRUPTED,
    CommandArgument,
    OpsOption,
    ProposeOption,
    TimeoutOption,
)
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
from flagreg.text import say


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
    from flagreg.launch.settings import for_manifest
    from flagreg.verify.diagnose import exhibits, summary
    from flagreg.verify.diagnose.investigation import Investigation
    from flagreg.verify.diagnose.results import Diagnosis
    from flagreg.verify.program.orders import Orders
    from flagreg.verify.program.supervisor import CannotStart, Program

    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    policy, name = checked.manifest, investigating.portable_name(manifest, checked)
    _, keys = investigating.chosen_ops(ops, checked)
    flags = ["--simulate"] * simulate + ["--no-exclusions"] * no_exclusions
    flags += [f"--defect={each}" for each in defects]
    again = ["flagreg", "diagnose", name, *flags, "--", *command]
    scope = repr((again, method.value, sorted(keys or ())))
    folder = output or investigating.default_folder(f"{policy.name}-diagnose", scope)
    orders = Orders(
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
        command=investigating.as_text(command),
        with_exclusions=not no_exclusions,
    )

    with ExitStack() as stack:
        investigating.claim(stack, folder, propose, checked)
        exhibits.clear(folder)
        scratch = tempfile.TemporaryDirectory(prefix="flagreg-", ignore_cleanup_errors=True)
        program = Program(command, settings, folder, Path(stack.enter_context(scratch)))
        investigation = Investigation(program, orders, diagnosis, folder, again)
        say(f"the program's output goes to {folder}")
        try:
            investigation.run(
                shadow=method != Method.bisect, bisect=method != Method.shadow, repeats=repeats
            )
        except CannotStart as error:
            fail(str(error), 2)
        except KeyboardInterrupt:
            say("interrupted")
        text = diagnosis.model_dump_json(indent=1)
        try:
            print(text if as_json else summary.text(diagnosis, folder), flush=True)
        finally:
            files.replace(folder / "diagnosis.json", f"{text}\n".encode())
            if propose and (diagnosis.culprits or diagnosis.clean):
                investigating.propose(propose, checked, investigation.proposals())
    raise typer.Exit(not diagnosis.clean if diagnosis.complete else INTERRUPTED)
