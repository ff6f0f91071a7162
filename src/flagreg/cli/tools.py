"""What the commands that test kernels share: their output folder, `--ops` and `--propose`."""

import fcntl
import hashlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagreg import files
from flagreg.cli.options import fail
from flagreg.errors import ManifestError
from flagreg.rules import composites
from flagreg.rules.check import Checked
from flagreg.text import count, say

if TYPE_CHECKING:
    from flagreg.testing.proposals.writing import Proposal, Tiles

INTERRUPTED = 130
_STATE = Path(".flagreg")

CommandArgument = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")]
RecordedArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="What to record.")
]
CallsOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Calls that `flagreg record` wrote.")
]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="By default, one per core.")]
OpsOption = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Test only these aten ops or families.")
]
ProposeOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write exclusions for the findings to this manifest."),
]
TimeoutOption = Annotated[
    float, typer.Option(min=0.1, max=86400, help="Seconds until a call counts as hung.")
]


def portable_name(manifest: str, checked: Checked) -> str:
    """A name for the manifest that works from any folder."""
    path = checked.manifest.path
    return str(path.resolve()) if Path(manifest) == path else manifest


def as_text(command: Sequence[str]) -> list[str]:
    """A command's words, with the bytes that JSON cannot hold escaped."""
    return [os.fsencode(word).decode(errors="backslashreplace") for word in command]


def chosen_ops(ops: list[str] | None, checked: Checked) -> tuple[list[str], set[str] | None]:
    """The names in `--ops`, and their keys. A composite op stands for the ops that it becomes."""
    from flagreg.tools.verify import selection

    names = [name.strip() for name in ",".join(ops or ()).split(",") if name.strip()]
    if ops and not names:
        fail("--ops names no op", 2)
    names = list(dict.fromkeys(part for name in names for part in _with_kernels(name, checked)))
    try:
        return names, selection.named(names, checked.manifest, checked.inventory) if names else None
    except ValueError as error:
        fail(str(error), 2)


def _with_kernels(name: str, checked: Checked) -> list[str]:
    inventory, backend = checked.inventory, checked.manifest.provider.backend
    if not (parts := composites.of_name(name, inventory, backend).keys):
        return [name]
    say(f"PyTorch turns `{name}` into other ops, so it stands for {', '.join(parts)}")
    has_kernel = not checked.table.all_routes.keys().isdisjoint(inventory.resolve(name))
    return [*[name] * has_kernel, *parts]


def default_folder(name: str, scope: str) -> Path:
    """The output folder under .flagreg. Runs of the same scope share one."""
    try:
        _STATE.mkdir(exist_ok=True)
        files.replace(_STATE / ".gitignore", b"*\n")
    except OSError as error:
        fail(f"cannot write to {_STATE}: {error.strerror}; give an --output", 2)
    return _STATE / f"{name}-{hashlib.sha256(scope.encode()).hexdigest()[:8]}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of an output folder. Raises `ValueError` if it cannot be used."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another run is writing to {folder}; give this one an --output"
            ) from None
        yield


def prepare_output(
    stack: ExitStack, folder: Path, proposals: Path | None, checked: Checked
) -> None:
    """Locks the output folder and checks the proposals' file. SIGTERM then acts as Ctrl-C does."""
    from flagreg.testing.proposals import writing

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        if proposals:
            writing.check_target(proposals, checked)
        stack.enter_context(_locked(folder))
    except ManifestError:
        raise
    except ValueError as error:
        fail(str(error), 2)


def propose(
    path: Path, checked: Checked, proposals: "Sequence[Proposal]", tiles: "Tiles | None" = None
) -> None:
    from flagreg.testing.proposals import writing

    added, redundant = writing.write(path, checked, proposals, tiles)
    for problem in redundant:
        print(problem, file=sys.stderr)
    more = f" and {count(sum(map(len, tiles.values())), 'tile')}" if tiles else ""
    covered = ", since it covers every finding" * (bool(proposals) and not added)
    say(f"added {count(added, 'exclusion')}{more} to {path}{covered}")
