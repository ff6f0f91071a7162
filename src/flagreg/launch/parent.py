"""Starts the command, and speaks for its processes when it has ended."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from flagreg.launch.settings import FOLDER_VARIABLE, VARIABLE, Settings
from flagreg.text import say

BOOTSTRAP = Path(__file__).with_name("bootstrap")


def run(command: list[str], settings: Settings) -> int:
    """Run a command, and return its exit status as a shell would."""
    inherited = os.environ.get("PYTHONPATH")
    with tempfile.TemporaryDirectory(prefix="flagreg-run-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(BOOTSTRAP), inherited))),
            VARIABLE: json.dumps(settings),
            FOLDER_VARIABLE: folder,
        }
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            say(f"cannot run `{command[0]}`: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        status = _wait(process)
        files = sorted(Path(folder).glob("*.txt"), key=lambda file: int(file.stem))
        for file in files if settings["record"] else ():
            say(file.read_text(encoding="utf-8", errors="replace"))
    if not files:
        needed = "used CUDA" if settings["wait_for_cuda"] else "imported torch"
        say(f"the manifest was never applied: no process {needed} with flagreg on its PYTHONPATH")
        if settings["strict"]:
            return status or 1
    return status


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
