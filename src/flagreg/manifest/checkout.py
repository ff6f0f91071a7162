"""Notices when the working directory is in a checkout whose `configs/` is not the one in use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from flagreg.errors import Problem

in_use: ContextVar[Path | None] = ContextVar("in_use", default=None)
"""The root of a checkout whose manifests, vendor/ and inventories replace the installed ones."""


def configs(start: Path = Path()) -> Path | None:
    """The `configs` folder of the flagreg checkout around a folder, by default the working one."""
    with suppress(OSError):  # the working directory may be gone, or unreadable
        for folder in (start.resolve(), *start.resolve().parents):
            if (folder / "src" / "flagreg").is_dir() and (folder / "configs").is_dir():
                return folder / "configs"
    return None


@contextmanager
def standing_in(start: Path) -> Iterator[None]:
    """Makes bundled names mean the files of the checkout around a folder, if there is one."""
    found = configs(start)
    before = in_use.set(found and found.parent)
    try:
        yield
    finally:
        in_use.reset(before)


def difference(name: str, files: Iterable[Path], installed: Path) -> Problem | None:
    """A warning, if any file of the bundled manifest `name` differs from the checkout's copy."""
    if (local := configs()) is None or local.resolve() == installed.resolve():
        return None
    relative = [file.resolve().relative_to(installed.resolve()) for file in files]
    differing = [path for path in relative if _lines(local / path) != _lines(installed / path)]
    if not differing:
        return None
    listed = ", ".join(f"configs/{path.as_posix()}" for path in differing)
    return Problem(
        local / differing[0],
        None,
        "",
        f"`{name}` is the installed copy in {installed}, and this checkout differs from it "
        f"in {listed}",
        f"name {local / f'{name}.toml'} for the checkout's, which `nox -s hw-tests` reads, or "
        "install the checkout with `pip install -e`",
        "warning",
    )


def _lines(path: Path) -> list[bytes] | None:
    try:
        return path.read_bytes().splitlines()  # git may have changed the line endings
    except OSError:
        return None
