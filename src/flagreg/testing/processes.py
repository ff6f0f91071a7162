"""Finds and ends a program's processes, and describes how one ended."""

import os
import signal
import time
from contextlib import suppress

import psutil

from flagreg.text import one_line

_GRACE = 2.0


def ending(status: int) -> str:
    """An exit status in words."""
    return f"status {status}" if status >= 0 else str(signal.strsignal(-status))


def last_line(output: str) -> list[str]:
    """The last line that a process printed, if there is one."""
    return [one_line(line, 200) for line in output.splitlines() if line.strip()][-1:]


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def _members(session: int, variable: str, value: str) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session or process.environ().get(variable) == value:
                found.append(process.pid)
    return list(filter(is_alive, found))


def end(session: int, variable: str, value: str) -> None:
    """Ends each process that is in a session, or has left it and still has a variable's value."""
    # A second Ctrl-C must not leave the job half done.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        began, asked = time.monotonic(), set[int]()
        while (left := _members(session, variable, value)) and (
            (waited := time.monotonic() - began) < 10 * _GRACE
        ):
            for pid in left if waited > _GRACE else set(left) - asked:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL if waited > _GRACE else signal.SIGTERM)
            asked.update(left)
            time.sleep(0.02)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
