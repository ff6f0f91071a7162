"""`flagreg diff`."""

import os
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagreg.cli import runs
from flagreg.cli.options import (
    InventoryOption,
    JsonOption,
    OutputOption,
    emit,
    fail,
    warn_of_differences,
)
from flagreg.errors import ManifestError
from flagreg.manifest.loading import bundled
from flagreg.provenance.git import GitError
from flagreg.rules import inventory as inventories

if TYPE_CHECKING:
    from flagreg.review.diff.model import Diff

_BUNDLED = "bundled"


class Format(str, Enum):
    text = "text"
    markdown = "markdown"
    json = "json"


def diff(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OLD NEW | MANIFEST...]",
            help="Two manifests, two results of verify, two usage files, or two inventories, each "
            "a file, a version or `bundled`. "
            "With --base, the manifests to compare: by default, all in the repository.",
        ),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="REV", help="Compare the working tree with a git revision."),
    ] = None,
    manifest: Annotated[
        list[str] | None,
        typer.Option(
            "--manifest", metavar="MANIFEST", help="With two inventories, the manifest to apply."
        ),
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.text,
    as_json: JsonOption = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit with 1 if a change is called out or a regression."),
    ] = False,
    inventory: InventoryOption = None,
    output: OutputOption = None,
) -> None:
    """Show what a change to a manifest, or an upgrade, does, or how two runs differ."""
    from flagreg.review.diff import render

    if as_json and form is Format.markdown:
        fail("give --json or --format markdown, not both", 2)
    files = files or []
    if any(map(runs.kind_of, files)):
        if base is not None or manifest or inventory:
            fail("results and usage files take no --base, --manifest or --inventory", 2)
        runs.compare(files, "json" if as_json else form.value, output, strict=strict)
    try:
        found = _compare(files, base, manifest or [], inventory)
    except ManifestError:
        raise
    except (GitError, OSError, ValueError) as error:
        fail(str(error), 2)
    if as_json or form is Format.json:
        emit(render.as_json(found), output)
    elif form is Format.markdown:
        emit(render.as_markdown(found), output)
    elif output:
        emit("".join(f"{lines}\n" for lines, _ in render.as_text(found)), output)
    else:
        for lines, colour in render.as_text(found):
            typer.secho(lines, fg=None if os.environ.get("NO_COLOR") else colour)
    raise typer.Exit(not found.is_valid or (strict and bool(found.callouts)))


def _compare(
    files: list[str], base: str | None, manifests: list[str], inventory: Path | None
) -> "Diff":
    from flagreg.review.diff import compare, revision
    from flagreg.review.diff.model import Diff

    snapshots = [name for name in files if name == _BUNDLED or _is_inventory(name)]
    if manifests and (base is not None or not snapshots):
        fail("--manifest goes with two inventories", 2)
    named = [name for name in (*files, *manifests) if name not in snapshots]
    if base is not None:
        if snapshots:
            fail("--base takes manifests, and finds each one's inventory at the revision", 2)
        return revision.since(base, files, inventory)
    warn_of_differences(named or (bundled() if snapshots else ()))
    if len(files) != 2:
        fail("give OLD and NEW, or --base REV", 2)
    old, new = files
    if not snapshots:
        sides = compare.old_side(old, inventory), compare.new_side(new, inventory)
        return Diff(old=old, new=new, comparisons=[compare.sides(new, *sides)])
    if len(snapshots) == 1 or inventory:
        fail("compare two manifests, or two inventories with a --manifest", 2)
    before, after = (
        inventories.load(inventories.BUNDLED if f == _BUNDLED else Path(f)) for f in files
    )
    return Diff(old=old, new=new, comparisons=compare.upgrade(before, after, manifests))


def _is_inventory(name: str) -> bool:
    return name.lower().endswith(".json") or inventories.is_version(Path(name))
