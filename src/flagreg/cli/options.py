"""Arguments that several commands take."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from flagreg import files
from flagreg.manifest.loading import bundled, draft
from flagreg.rules import installed
from flagreg.rules import inventory as inventories
from flagreg.rules.check import Checked, check
from flagreg.sim import MODELS
from flagreg.text import choose_from, one_line, say

_MANIFEST = "A bundled name (gcu300, gfx950, sm90, torch-gcu) or a path."

ManifestArgument = Annotated[str, typer.Argument(metavar="MANIFEST", help=_MANIFEST)]
ManifestsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MANIFEST]...", help=f"{_MANIFEST} By default, all that are bundled."),
]
AllOption = Annotated[
    bool, typer.Option("--all", help="Take every manifest in this git repository.")
]
InventoryOption = Annotated[
    Path | None,
    typer.Option(
        "--inventory", help="A file from `flagreg inventory`, or a version such as 5.3.4."
    ),
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write to this file, not to stdout.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SimulateOption = Annotated[bool, typer.Option("--simulate", help="Use the simulator.")]
NoExclusionsOption = Annotated[
    bool, typer.Option("--no-exclusions", help="Divert nothing, as stock FlagGems does.")
]
DefectOption = Annotated[
    list[str] | None,
    typer.Option(
        "--defect", metavar="NAME", help=f"With --simulate, model one of: {', '.join(MODELS)}."
    ),
]


def load(manifest: str, inventory: Path | None) -> Checked:
    """Loads a valid manifest, and prints `check`'s warnings on stderr."""
    checked = check(manifest, inventory)
    for problem in checked.problems:
        print(problem, file=sys.stderr)
    return checked


def answer_for(manifests: Iterable[Checked]) -> None:
    """Says on stderr which FlagGems an answer is for, and warns if another is installed."""
    lines = (line for checked in manifests for line in _answer(checked))
    for line in dict.fromkeys(lines):
        say(line)


def _answer(checked: Checked) -> Iterator[str]:
    provider, inventory = checked.manifest.provider, checked.inventory
    if provider.is_none:
        return
    version = inventory.versions.get(provider.name, "unknown")
    answer = one_line(f"this answers for {provider.title} {version}")
    if (root := installed.root(provider.name)) is None:
        yield f"{answer}; none is installed"
        return
    other = inventories.version_of(root)
    if inventory.source == installed.fingerprint(root) or (
        other == version and not inventory.source
    ):
        yield f"{answer}, which is installed"
        return
    found = "another build of it" if other == version else other or "a build with no version"
    yield (
        f"warning: {answer}, but {found} is installed, in {root}. For that one, write an "
        "inventory with `flagreg inventory -o FILE`, and add `--inventory FILE`"
    )


def warn_of_differences(references: Iterable[str]) -> None:
    """For commands that do not `load`: says where a bundled name is not the checkout's file."""
    found = (problem for reference in references for problem in draft(reference).differences())
    for problem in dict.fromkeys(found):
        print(problem, file=sys.stderr)


def chosen_manifests(named: list[str] | None, *, everything: bool) -> list[str]:
    if not everything:
        return named or list(bundled())
    if named:
        fail("give --all or some manifests, not both", 2)
    from flagreg.provenance.git import GitError
    from flagreg.provenance.history import Repository
    from flagreg.review import discovery

    try:
        repository = Repository(Path.cwd())
        found = discovery.manifests(repository.files)
    except GitError as error:
        fail(str(error), 2)
    if not found:
        fail(f"there is no manifest in {repository.root}", 2)
    return [os.path.relpath(path) for path in found]


def checked_defects(names: list[str] | None, *, simulate: bool) -> tuple[str, ...]:
    for name in names or ():
        if name not in MODELS:
            fail(f"unknown defect model `{name}`; {choose_from(name, MODELS)}", 2)
        if not simulate:
            fail("--defect needs --simulate", 2)
    return tuple(sorted(set(names or ())))


def fail(message: str, status: int) -> NoReturn:
    say(message)
    raise typer.Exit(status)


def emit(text: str, output: Path | None) -> None:
    """Writes a document, which is UTF-8 whatever the locale."""
    if output is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    else:
        files.replace(output, text.encode())
