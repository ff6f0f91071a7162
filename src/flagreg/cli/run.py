"""`flagreg run`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from flagreg.text import count, say

if TYPE_CHECKING:
    from flagreg.launch.reports import Report


def run(
    manifest: ManifestArgument,
    command: CommandArgument,
    simulate: SimulateOption = False,
    report: Annotated[
        bool,
        typer.Option("--report", help="Print which ops ran where, and rank what left the device."),
    ] = False,
    strict: Annotated[
        bool, typer.Option(help="Fail if a process cannot apply the manifest, or none does.")
    ] = True,
    no_exclusions: NoExclusionsOption = False,
    defect: DefectOption = None,
    usage: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write, as JSON, where all processes' calls ran."),
    ] = None,
    max_host_calls: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Exit with 1 if more calls leave the device."),
    ] = None,
) -> None:
    """Run an unmodified program with a manifest active, in its child processes too."""
    from flagreg.launch import parent
    from flagreg.launch.settings import for_manifest
    from flagreg.review.results import usage as usages
    from flagreg.review.usage import ranking

    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    settings = for_manifest(
        checked.manifest, simulate=simulate, exclusions=not no_exclusions, defects=defects
    )
    is_counted = report or usage is not None or max_host_calls is not None
    settings.update({"record": is_counted, "strict": strict})
    if usage and (usage.is_dir() or not os.access(usage.resolve().parent, os.W_OK)):
        fail(f"cannot write {usage}: it is a folder, or its folder is missing or read-only", 2)
    status, reports = parent.run(command, settings)
    data = usages.merge(each.usage for each in reports if each.usage)
    calls = usages.Usage.model_validate(data)
    is_over = max_host_calls is not None and usages.total(calls.on_host) > max_host_calls
    if report:
        _summarise(reports)
    if (report or is_over) and (text := ranking.as_text(calls, checked.table)):
        say(text)
    uncounted = [each for each in reports if each.problem] if is_counted else []
    for each in uncounted:
        say(f"{each.name}: {each.problem}")
    if usage:
        emit(json.dumps(data, indent=1) + "\n", usage)
    if is_over:
        left = count(usages.total(calls.on_host), "call")
        fail(f"{left} left the device, and --max-host-calls is {max_host_calls}", status or 1)
    if max_host_calls is not None and (uncounted or not reports):
        fail("--max-host-calls cannot pass, since some calls were not counted", status or 1)
    raise typer.Exit(status)


def _summarise(reports: "list[Report]") -> None:
    """Prints one table for all processes, and with several, each one's share."""
    from flagreg.review.usage import summary

    counted = {each.name: each.summary for each in reports if each.summary}
    if not counted:
        return
    whose = next(iter(counted)) if len(counted) == 1 else f"{len(counted)} processes"
    lines = [f"{whose}: {summary.merge(list(counted.values()))}"]
    for name, part in counted.items() if len(counted) > 1 else ():
        totals = part.totals()
        ran = f"{totals['kernel']} on {part.provider}, " * bool(part.provider)
        lines.append(f"{name}: {ran}{totals['host']} on the host")
    say("\n".join(lines))
