"""Finds and ends a program's processes, including those that have left its process group."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_GRACE = 2.0


def is_alive(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def _members(session: int, mark: bytes) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pid = int(folder.name)
            if os.getsid(pid) == session or mark in (folder / "environ").read_bytes().split(b"\0"):
                found.append(pid)
    return list(filter(is_alive, found))


def end(session: int, mark: str) -> None:
    """End each process that is in a session, or has the `NAME=value` mark in its environment."""
    # A second Ctrl-C must not leave the job half done.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        began, asked = time.monotonic(), set[int]()
        while (left := _members(session, os.fsencode(mark))) and (
            (waited := time.monotonic() - began) < 10 * _GRACE
        ):
            for pid in left if waited > _GRACE else set(left) - asked:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL if waited > _GRACE else signal.SIGTERM)
            asked.update(left)
            time.sleep(0.02)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
