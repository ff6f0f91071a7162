"""`flagreg warm` and `flagreg build`."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli import program, tools
from flagreg.cli.options import ManifestArgument, SimulateOption, fail, load
from flagreg.compat import modules
from flagreg.text import count, one_line, say


def warm(
    manifest: ManifestArgument,
    command: tools.RecordedArgument = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="For $FLAGREG_CACHE.")
    ] = Path("flagreg-cache"),
    calls: tools.CallsOption = None,
    workers: tools.WorkersOption = None,
    simulate: SimulateOption = False,
) -> None:
    """Compile and tune a program's kernels ahead of time, into a folder."""
    from flagreg.launch.settings import for_manifest
    from flagreg.testing import pool
    from flagreg.testing.rehearsal import Settings
    from flagreg.testing.samples import call_choice, call_file
    from flagreg.tools.record.run import Recording
    from flagreg.tools.warm import run

    checked, recording = load(manifest, None), Recording()
    if not (command or calls):
        fail("give a command after `--`, or --calls", 2)
    try:
        run.check_target(output)
        stored = call_file.read_all(calls or ())
    except ValueError as error:
        fail(str(error), 2)
    policy = checked.manifest
    logs = tools.default_folder(f"{policy.name}-warm", str(output.resolve()))

    with ExitStack() as stack, program.failures_reported():
        tools.prepare_output(stack, logs, None, checked)
        if command:
            settings = for_manifest(policy, simulate=simulate)
            recording.run(program.prepare(stack, command, settings, logs)[0])
        lines = call_choice.distinct([*stored, *recording.lines])
        if not lines:
            fail("the files have no call", 1)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flagreg-")))
        shared = Settings(tools.portable_name(manifest, checked), simulate, scratch)
        warming = run.Warming(shared, lines, min(workers or pool.default_workers(), len(lines) * 8))
        index = warming.fill(output, warming.tune())

    for key, cause in sorted(warming.failures.items()):
        say(f"a call to {key} failed: {cause}")
    made = f"{count(len(index.entries), 'kernel')} and {count(len(index.choices), 'choice')}"
    print(one_line(f"Wrote {made}. Run with FLAGREG_CACHE={output.resolve()}"))
    sys.exit(bool(warming.failures))


def build() -> None:
    """Build the compiled route and the device for the installed torch, ahead of their first use."""
    if not modules.find("torch"):
        fail("torch is not installed", 2)
    from flagreg.compat import device, route

    with ThreadPoolExecutor(1) as beside:
        other = beside.submit(device.extension().ready, retry=True)
        try:
            route.load(retry=True)
        except OSError as error:
            fail(f"cannot build the compiled route: {one_line(str(error), 500)}", 1)
    print(one_line(str(route.extension().path)))
    if why := other.exception():
        fail(f"cannot build the device for `device.runtime`: {one_line(str(why), 500)}", 1)
    say(f"the device for `device.runtime` is {other.result()}")
