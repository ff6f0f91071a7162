"""Finds and ends a program's processes, and describes how one ended."""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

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


def _members(sessions: Collection[int], variable: str, folder: Path) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) in sessions or Path(
                process.environ().get(variable, "")
            ).is_relative_to(folder):
                found |= {process, *process.children(recursive=True)}
    return found


def end(sessions: Collection[int], variable: str, folder: Path) -> None:
    """Ends the processes of some sessions, and their descendants.

    One that has left both its session and its parent is known by a variable, whose value is a path
    in the folder.
    """
    # A second signal must not leave the job half done.
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        began, asked = time.monotonic(), set[psutil.Process]()
        while (waited := time.monotonic() - began) < 10 * _GRACE:
            known = asked | _members(sessions, variable, folder)
            if not (left := {each for each in known if each.is_running() and is_alive(each.pid)}):
                break
            for process in left if waited > _GRACE else left - asked:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL if waited > _GRACE else signal.SIGTERM)
            asked |= left
            time.sleep(0.02)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
