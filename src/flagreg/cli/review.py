"""The commands that read a manifest. None of them needs torch."""

import datetime
import json
import shlex
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli import render
from flagreg.cli.options import (
    AllOption,
    InventoryOption,
    JsonOption,
    ManifestArgument,
    ManifestsArgument,
    OutputOption,
    answer_for,
    chosen_manifests,
    emit,
    fail,
    load,
)
from flagreg.errors import ManifestError, Problem
from flagreg.manifest.loading import shipped
from flagreg.manifest.models import json_schema
from flagreg.provenance import audit, location
from flagreg.review.annotations import Annotations
from flagreg.rules import check as checking
from flagreg.rules import precautions
from flagreg.text import count, inert, inert_json, one_line, say


class Format(str, Enum):
    text = "text"
    github = "github"


def check(
    manifests: ManifestsArgument = None,
    everything: AllOption = False,
    form: Annotated[
        Format, typer.Option("--format", help="With `github`, print problems as annotations.")
    ] = Format.text,
    inventory: InventoryOption = None,
) -> None:
    """Validate manifests and vendor/, and report every problem."""

    valid: dict[str, checking.Checked] = {}

    def problems_of(reference: str) -> Sequence[Problem]:
        try:
            valid[reference] = checking.check(reference, inventory, today=datetime.date.today())
        except ManifestError as error:
            return error.problems
        return valid[reference].problems

    references = chosen_manifests(manifests, everything=everything)
    results = [(reference, problems_of(reference)) for reference in references]
    local = Path("vendor").resolve()
    if not manifests and local != shipped("vendor") and location.has_records(local):
        results.append(("vendor", list(audit.root(local))))
    answer_for(valid.values())
    for reference, checked in valid.items():
        if checked.manifest.lock is None:
            command = shlex.join(["flagreg", "lock", reference])
            say(f"{reference} has no lock, so it trusts any upgrade. To add one, run: {command}")
        elif unreviewed := checked.table.unreviewed:
            say(f"warning: {precautions.notice(checked.manifest, len(unreviewed))}")
    failed = False
    annotations = Annotations()
    for reference, problems in results:
        findings = sum(problem.severity != "warning" for problem in problems)
        verdict = count(findings, "problem") if findings else "ok"
        if warnings := len(problems) - findings:
            verdict += f", {count(warnings, 'warning')}"
        lines = annotations.lines(problems) if form is Format.github else map(str, problems)
        print(*lines, inert(f"{one_line(reference)}: {verdict}"), sep="\n")
        failed = failed or findings > 0
    if rest := annotations.rest():
        print(rest)
    raise typer.Exit(failed)


def plan(
    manifest: ManifestArgument,
    as_json: JsonOption = False,
    inventory: InventoryOption = None,
) -> None:
    """Show what a manifest would register, exclude and patch."""
    answer_for([checked := load(manifest, inventory)])
    built = checked.table
    print(inert_json(render.plan_data(built), indent=2) if as_json else render.plan_text(built))


def explain(
    manifest: ManifestArgument,
    op: Annotated[
        str,
        typer.Argument(
            metavar="OP",
            help="An aten name like sort.stable, or attention.",
        ),
    ],
    inventory: InventoryOption = None,
) -> None:
    """Say which kernel an op gets, and why."""
    built = (checked := load(manifest, inventory)).table
    if not (text := render.explanation(built, op, built.inventory.resolve(op))):
        fail("{}; {}".format(*built.inventory.diagnose(op, built.manifest.provider.backend)), 2)
    answer_for([checked])
    print(text)


def schema(output: OutputOption = None) -> None:
    """Write the JSON Schema of a manifest, for editors."""
    emit(json.dumps(json_schema(), indent=2) + "\n", output)
