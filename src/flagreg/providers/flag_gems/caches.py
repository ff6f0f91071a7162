"""Gives each process a tuning database of its own. Those that share one crash on its lock."""

import fcntl
import itertools
import os
import re
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from flagreg.compat.changes import Changes

_FOLDER = "FLAGGEMS_CACHE_DIR"
_claimed: dict[int, Path] = {}
"""By process id, since a forked process inherits this and not the lock."""


def use_own(changes: Changes, rank: str | None) -> None:
    """Moves this process's cache, and that of any process that it forks."""
    changes.environment(_FOLDER, str(_claim(os.getpid(), rank)))
    _reconnect()
    os.register_at_fork(after_in_child=_reconnect)


def _shared() -> Path:
    folder = Path(os.environ.get(_FOLDER) or Path.home() / ".flaggems").absolute()
    is_a_parents = re.fullmatch(r"(rank|worker)-\d+", folder.name) and (folder / "in-use").exists()
    return folder.parent if is_a_parents else folder


def _claim(pid: int, rank: str | None = None) -> Path:
    """The first folder that no live process holds. So the next run finds what this one tunes."""
    if pid not in _claimed:
        shared = _shared()
        first = shared / f"rank-{rank}" if rank and shared.name != f"rank-{rank}" else shared
        others = (shared / f"worker-{number}" for number in itertools.count(1))
        _claimed[pid] = next(filter(_lock, itertools.chain([first], others)))
    return _claimed[pid]


def _lock(folder: Path) -> bool:
    """Holds a folder until this process ends. One that cannot be locked at all counts as free."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / "in-use", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return False
    return True


def _reconnect() -> None:
    """Points a FlagGems that is imported already at this process's folder, once it has a query."""
    libcache = getattr(sys.modules.get("flag_gems.utils.libentry"), "libcache", None)
    if libcache is not None and not os.environ.get("FLAGGEMS_DB_URL"):
        from sqlalchemy import event

        libcache.model.engine.dispose(close=False)
        event.listen(libcache.model.engine, "do_connect", _connect)


def _connect(dialect: Any, record: Any, arguments: list[str], options: dict[str, Any]) -> Any:
    shared = Path(arguments[0])
    own = _claim(os.getpid()) / shared.parent.name / shared.name
    own.parent.mkdir(exist_ok=True)
    connection = sqlite3.connect(own, **options)
    # FlagGems remembers which tables it has made.
    for table in _tables(shared):
        connection.execute(table.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS", 1))
    return connection


def _tables(database: Path) -> list[str]:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        rows = connection.execute("SELECT sql FROM sqlite_master WHERE type = 'table'")
        return [statement for (statement,) in rows]
