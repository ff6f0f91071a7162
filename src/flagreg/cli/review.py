"""The commands that read a manifest. None of them needs torch."""

import json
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
    chosen_manifests,
    emit,
    fail,
    load,
)
from flagreg.errors import ManifestError, Problem
from flagreg.manifest.loading import shipped
from flagreg.manifest.models import json_schema
from flagreg.provenance import audit, location
from flagreg.review.annotations import annotation
from flagreg.rules import check as checking
from flagreg.text import count, inert, inert_json, one_line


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

    def problems_of(reference: str) -> Sequence[Problem]:
        try:
            return checking.check(reference, inventory).problems
        except ManifestError as error:
            return error.problems

    references = chosen_manifests(manifests, everything=everything)
    results = [(reference, problems_of(reference)) for reference in references]
    local = Path("vendor").resolve()
    if not manifests and local != shipped("vendor") and location.has_records(local):
        results.append(("vendor", list(audit.root(local))))
    failed = False
    annotated: set[str] = set()  # manifests that share a parent share its problems
    for reference, problems in results:
        findings = sum(problem.severity != "warning" for problem in problems)
        verdict = count(findings, "problem") if findings else "ok"
        if warnings := len(problems) - findings:
            verdict += f", {count(warnings, 'warning')}"
        lines = list(map(str, problems))
        if form is Format.github:
            lines = [line for line in map(annotation, problems) if line not in annotated]
            annotated.update(lines)
        print(*lines, inert(f"{one_line(reference)}: {verdict}"), sep="\n")
        failed = failed or findings > 0
    raise typer.Exit(failed)


def plan(
    manifest: ManifestArgument,
    as_json: JsonOption = False,
    inventory: InventoryOption = None,
) -> None:
    """Show what a manifest would register, exclude and patch."""
    built = load(manifest, inventory).table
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
    built = load(manifest, inventory).table
    if not (text := render.explanation(built, op, built.inventory.resolve(op))):
        fail("{}; {}".format(*built.inventory.diagnose(op, built.manifest.provider.backend)), 2)
    print(text)


def schema(output: OutputOption = None) -> None:
    """Write the JSON Schema of a manifest, for editors."""
    emit(json.dumps(json_schema(), indent=2) + "\n", output)
