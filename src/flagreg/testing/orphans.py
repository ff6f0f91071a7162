"""Ends the processes that a tool has started, if the tool is killed before it can do so."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flagreg.testing import processes

SESSION_FILE = "session"
"""Holds the id of a session that is running, in a guarded folder or in one directly under it."""

# The pipe closes however its writer dies. Until then this is an idle shell, whose command line a
# `pkill` that is meant for the tool does not match.
_WAIT = 'read -r line || exec "$GUARD_PYTHON" -m "$GUARD_MODULE"'


@contextmanager
def guarded(folder: Path, variable: str) -> Iterator[None]:
    """If this process dies in the block, another ends a folder's processes and deletes it.

    They are those of its session files, and those whose `variable` is a path in it.
    """
    told = {"PYTHON": sys.executable, "MODULE": __name__, "FOLDER": folder, "VARIABLE": variable}
    with subprocess.Popen(
        ["/bin/sh", "-c", _WAIT],
        env=os.environ | {f"GUARD_{name}": str(value) for name, value in told.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as guard:
        try:
            yield
        finally:
            guard.kill()


def _sessions(folder: Path) -> Iterator[int]:
    with suppress(OSError):  # the guard of a folder above may have moved this one
        for path in (folder / SESSION_FILE, *folder.glob(f"*/{SESSION_FILE}")):
            with suppress(OSError, ValueError):
                yield int(path.read_text())


def _clean_up(folder: Path, variable: str) -> None:
    moved, sessions = folder.with_name(f"{folder.name}-ended"), set(_sessions(folder))
    with suppress(OSError):
        folder.rename(moved)  # a worker that is still starting then finds no folder, and exits
    sessions.update(_sessions(moved))
    processes.end(sessions, variable, folder)
    for each in (moved, folder):
        shutil.rmtree(each, ignore_errors=True)


if __name__ == "__main__":
    _clean_up(Path(os.environ["GUARD_FOLDER"]), os.environ["GUARD_VARIABLE"])
