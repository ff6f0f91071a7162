"""`flagreg vendor`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli.options import fail
from flagreg.provenance import record as records
from flagreg.provenance.git import VendorError
from flagreg.provenance.record import Origin
from flagreg.text import count, inert, one_line

app = typer.Typer(
    help="Keep kernels under vendor/, with a record of where they came from.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A folder of vendor/.")]
Commit = Annotated[str, typer.Option("--commit", help="A full commit hash.")]
Root = Annotated[Path, typer.Option("--vendor-dir", help="Where the folders are.")]
_LICENCE = typer.Option("--licence", "--license", help="An SPDX name, such as Apache-2.0.")


@contextmanager
def _folder(name: str, root: Path) -> Iterator[Path]:
    if not name.isidentifier():
        fail(f"`{name}` cannot be a folder of vendor/: use a Python name, like my_kernels", 2)
    folder = root / name
    if folder.is_symlink() or (folder / records.NAME).is_symlink():
        fail(f"{folder} is, or has, a link that leads out of {root}", 1)
    try:
        yield folder
    except (VendorError, OSError) as error:
        fail(str(error), 1)
    recorded, _ = records.read(folder)
    print(
        inert(
            one_line(f"{folder}: {count(len(recorded.files), 'file')} recorded; {recorded.origin}")
        )
    )


def _full(commit: str) -> str:
    if not records.is_commit(commit.lower()):
        fail(f"`{commit}` is not a full commit hash; a branch, a tag or a prefix can move", 2)
    return commit.lower()


def _given(option: str, value: str | None) -> str:
    if not (value and value.strip()):
        fail(f"{option} is needed, and cannot be empty", 2)
    return value


def _inside(path: str) -> str:
    path = path.removeprefix("./").removesuffix("/")
    if not records.stays_inside(path):
        fail(f"`{path}` is not a path inside the repository; write it like ops/add.py", 2)
    return path


@app.command()
def add(
    name: Name,
    url: Annotated[str, typer.Option("--url", help="A git repository.")],
    commit: Commit,
    licence: Annotated[str, _LICENCE],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Files and folders to take. By default, all."),
    ] = None,
    subdir: Annotated[
        str | None, typer.Option("--subdir", help="The repository's folder that NAME stands for.")
    ] = None,
    root: Root = Path("vendor"),
) -> None:
    """Take files from a git repository at one commit, and record them."""
    from flagreg.provenance import vendoring

    if re.match(r"https?://[^/]*@", url):
        fail("the URL has credentials, and would be recorded; use a git credential helper", 2)
    origin = Origin(
        url=str(Path(url).resolve()) if Path(_given("--url", url)).exists() else url,
        commit=_full(commit),
        subdir=_inside(subdir) if subdir else None,
        paths=tuple(map(_inside, paths or ())),
    )
    with _folder(name, root) as folder:
        vendoring.add(folder, origin, _given("--licence", licence))


@app.command()
def update(
    name: Name,
    commit: Commit,
    drop: Annotated[
        list[str] | None, typer.Option("--drop", metavar="PATCH", help="Give up a local change.")
    ] = None,
    root: Root = Path("vendor"),
) -> None:
    """Move to another commit, and apply the local changes again."""
    from flagreg.provenance import vendoring

    with _folder(name, root) as folder:
        for patch in vendoring.update(folder, _full(commit), drop or ()):
            print(inert(one_line(f"{patch} is upstream now, and has been removed")))


@app.command()
def record(
    name: Name,
    reason: Annotated[
        str | None, typer.Option("--reason", help="Why the files differ from their origin.")
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--origin", help="For a first record: who wrote the files.")
    ] = None,
    licence: Annotated[str | None, _LICENCE] = None,
    root: Root = Path("vendor"),
) -> None:
    """Hash a folder's files again. What differs from a git origin is kept as a patch."""
    from flagreg.provenance import vendoring

    with _folder(name, root) as folder:
        if not folder.is_dir():
            fail(f"there is no folder {folder}", 2)
        if not (folder / records.NAME).exists():
            statement = _given("for a first record, --origin", origin)
            vendoring.adopt(folder, Origin(statement=statement), _given("--licence", licence))
        elif origin or licence:
            fail(f"{folder / records.NAME} exists; edit its origin and licence there", 2)
        elif patch := vendoring.record(folder, reason and reason.strip()):
            print(inert(one_line(f"wrote {folder / patch}")))
