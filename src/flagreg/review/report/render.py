"""Writes a report as one self-contained HTML page, or as Markdown."""

import base64
import hashlib
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from flagreg.review import markdown as md
from flagreg.review.matrix.model import STATES
from flagreg.review.report.model import Cell, Column, Rationale, Report
from flagreg.review.report.usage import ProgramUsage
from flagreg.rules import envelope, ordinary
from flagreg.text import duration, printable, size


def as_html(report: Report) -> str:
    files = {
        kind: Path(__file__).with_name(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("css", "js")
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_literal,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        limits_of=envelope.of_kernel,
        states=STATES,
        places=ordinary.NAMES,
        duration=duration,
        size=size,
        assets={kind: Markup(files[kind]) for kind in ("css", "js")},
        hashes={kind: _hash(files[kind]) for kind in ("css", "js")},
    )


def _literal(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    # A browser shows these references as their characters, and a CI log does not obey them.
    escaped = str(Markup.escape(printable(str(value))))
    return Markup(escaped.replace("##[", "##&#91;").replace("::", "&#58;:"))


def _hash(text: str) -> str:
    """The hash by which a content security policy allows one script or style."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def as_markdown(report: Report) -> str:
    summary = (
        [
            md.code(column.name),
            md.text(f"{column.device}; {column.versions}"),
            *map(str, column.places.values()),
        ]
        for column in report.columns
    )
    blocks = [
        "# FlagGems registration",
        f"Written by `flagreg report` on {report.today}.",
        "The number of ops whose ordinary calls run in each place:",
        md.table(["Manifest", "Device", *ordinary.NAMES.values()], summary),
    ]
    if report.is_verified:
        blocks.append("## What verify found")
        blocks += [block for column in report.columns for block in _results(column)]
    if report.usage:
        blocks += _usage(report.usage)
    if report.rationales:
        head = ["Entry", "Applies to", "Reason", "Evidence"]
        blocks += ["## Exclusions and patches", md.table(head, map(_rationale, report.rationales))]
    if kernels := [row for column in report.columns for row in _kernels(column)]:
        head = ["Kernel", "Manifest", "Reason", "Takes a call only if"]
        blocks += ["## Vendored kernels", md.table(head, kernels)]
    head = ["Op", *(md.code(column.name) for column in report.columns)]
    rows = ([md.code(key), *map(_cell, cells)] for key, cells in report.rows.items())
    return "\n\n".join([*blocks, "## Ops", md.table(head, rows)]) + "\n"


def _results(column: Column) -> Iterator[str]:
    said = [f"{column.verdict or 'no results were given'}.", *column.caveats()]
    yield f"For {md.code(column.name)}: {md.text(' '.join(said))}"
    if column.results and column.results.findings:
        yield md.table(
            ["Op", "Symptom", "Call", "Detail"],
            (
                [md.code(found.op), found.symptom, md.text(found.call), md.text(found.detail)]
                for found in column.results.findings
            ),
        )


def _usage(usage: ProgramUsage) -> Iterator[str]:
    yield "## What left the device"
    yield f"In {md.code(usage.name)}, {usage.left} of {usage.total} calls did."
    rows = [
        [
            *(duration(line.calls.seconds), size(line.calls.bytes), str(line.calls.count)),
            *map(md.code, (line.calls.op, line.calls.source or "")),
            *map(md.text, (line.cause.entry, line.cause.advice)),
        ]
        for line in usage.lines
        if line.cause
    ]
    if rows:
        yield md.table(
            ["Time", "Operands", "Calls", "Op", "Line", "Because", "To bring it back"], rows
        )


def _rationale(rationale: Rationale) -> list[str]:
    entry, exclusion = rationale.entry, rationale.exclusion
    scope = [md.codes(exclusion.ops) if exclusion else "patch"]
    if rationale.condition:
        scope.append(md.text(f"when {rationale.condition}"))
    if rationale.instead:
        scope.append(md.text(f"instead: {rationale.instead}"))
    scope += [md.text(rationale.versions), f"in {md.codes(rationale.manifests)}"]
    evidence = [md.evidence(rationale.evidence), *map(md.text, rationale.notes)]
    if rationale.evidence:
        evidence.insert(1, str(rationale.age or "age unknown"))
    reason = [f"**{exclusion.symptom}**"] if exclusion and exclusion.symptom else []
    reason.append(md.text(entry.spec.reason))
    reason += [md.text(f"{key}: {value}") for key, value in entry.spec.upkeep().items()]
    name = [md.code(text) for text in dict.fromkeys([entry.label, entry.origin])]
    return ["<br>".join(filter(None, cell)) for cell in (name, scope, reason, evidence)]


def _kernels(column: Column) -> Iterator[list[str]]:
    for kernel in column.plan.manifest.kernels:
        limits = "<br>".join(md.text(str(limit)) for limit in envelope.of_kernel(kernel))
        yield [
            md.code(kernel.label),
            md.code(column.name),
            md.text(kernel.spec.reason or ""),
            limits,
        ]


def _cell(cell: Cell) -> str:
    labels = md.codes(rationale.entry.label for rationale in cell.rationales)
    verified = f"; verify: **{cell.verified}**" * bool(cell.verified)
    place = f"{ordinary.NAMES[cell.place]}; " if cell.place else ""
    return f"{place}{cell.status}{f' ({labels})' * bool(labels)}{verified}"
