"""The commands that read a manifest. None of them needs torch."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from flagreg import check as checking
from flagreg import plan as planning
from flagreg.cli import render
from flagreg.cli.options import (
    InventoryOption,
    JsonOption,
    ManifestArgument,
    ManifestsArgument,
    OutputOption,
    emit,
    fail,
)
from flagreg.errors import ManifestError
from flagreg.manifest.loading import bundled
from flagreg.manifest.models import json_schema
from flagreg.text import count, one_line


def check(manifests: ManifestsArgument = None, inventory: InventoryOption = None) -> None:
    """Validate manifests, and report every problem."""
    failed = False
    for reference in manifests or bundled():
        try:
            problems = checking.check(reference, inventory).problems
        except ManifestError as error:
            problems = error.problems
        findings = sum(problem.severity != "warning" for problem in problems)
        verdict = count(findings, "problem") if findings else "ok"
        if warnings := len(problems) - findings:
            verdict += f", {count(warnings, 'warning')}"
        print(*problems, f"{one_line(reference)}: {verdict}", sep="\n")
        failed = failed or findings > 0
    raise typer.Exit(failed)


def _plan(manifest: str, inventory: Path | None) -> planning.Plan:
    checked = checking.check(manifest, inventory)
    for problem in checked.problems:
        print(problem, file=sys.stderr)
    return planning.build(checked.manifest, checked.inventory)


def plan(
    manifest: ManifestArgument,
    as_json: JsonOption = False,
    inventory: InventoryOption = None,
) -> None:
    """Show what a manifest would register, exclude and patch."""
    built = _plan(manifest, inventory)
    print(json.dumps(render.plan_data(built), indent=2) if as_json else render.plan_text(built))


def explain(
    manifest: ManifestArgument,
    op: Annotated[
        str, typer.Argument(metavar="OP", help="An aten name, like sort or sort.stable.")
    ],
    inventory: InventoryOption = None,
) -> None:
    """Say which kernel an op gets, and why."""
    built = _plan(manifest, inventory)
    keys = built.inventory.resolve(op)
    if not keys:
        fail("{}; {}".format(*built.inventory.diagnose(op, built.manifest.provider.backend)), 2)
    print(render.explanation(built, op, keys))


def schema(output: OutputOption = None) -> None:
    """Write the JSON Schema of a manifest, for editors."""
    emit(json.dumps(json_schema(), indent=2) + "\n", output)
