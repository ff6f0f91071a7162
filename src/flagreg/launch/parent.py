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


def never_applied(settings: Settings) -> str:
    needed = "imported torch" + " and used CUDA" * settings["wait_for_cuda"]
    return f"the manifest was never applied: no process {needed} with flagreg on its PYTHONPATH"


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
    if not left:
        say(never_applied(settings))
    return status or int(settings["strict"] and not left), left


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
