"""Starts the command, and collects its processes' reports when it has ended."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from flagreg.launch import reports
from flagreg.launch.settings import FOLDER_VARIABLE, VARIABLE, Settings
from flagreg.text import say

BOOTSTRAP = Path(__file__).with_name("bootstrap")


def environment(settings: Settings, folder: str) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(BOOTSTRAP), os.environ.get("PYTHONPATH")))),
        VARIABLE: json.dumps(settings),
        FOLDER_VARIABLE: folder,
    }


def unapplied(settings: Settings, left: list[reports.Report]) -> str | None:
    """Why a command did not run under its manifest, given its processes' reports.

    Its exit status does not tell: a script or a thread can outlive a failed activation.
    """
    for report in left:
        if report.failure:
            return f"{report.name}: {report.failure}"
    if any(report.applied for report in left):
        return None
    needed = "imported torch" + " and used CUDA" * settings["wait_for_cuda"]
    cause = "finished activating" if left else f"{needed} with flagreg on its PYTHONPATH"
    return f"the manifest was never applied: no process {cause}"


def run(command: list[str], settings: Settings) -> tuple[int, list[reports.Report]]:
    """Runs a command. Returns its exit status as a shell would, and its processes' reports."""
    with tempfile.TemporaryDirectory(prefix="flagreg-run-", ignore_cleanup_errors=True) as folder:
        try:
            process = subprocess.Popen(command, env=environment(settings, folder), close_fds=False)
        except OSError as error:
            say(f"cannot run `{command[0]}`: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126, []
        status = _wait(process)
        left = reports.read(folder)
    problem = unapplied(settings, left)
    # A process that could not activate has said why, and has usually ended the command.
    if problem and not (left and (status or not settings["strict"])):
        say(problem)
    if problem and settings["strict"]:
        say("to run a command even so, pass --no-strict")
        return status or 1, left
    return status, left


def _wait(process: "subprocess.Popen[bytes]") -> int:
    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # a terminal has told the child too
            process.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
