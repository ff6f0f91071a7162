"""Runs a command to its end, or until one of its processes dies or hangs inside a kernel."""

import math
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from flagreg.launch import parent
from flagreg.launch.settings import FOLDER_VARIABLE, NOT_ACTIVATED, Settings
from flagreg.text import one_line
from flagreg.verify.program import orders as ordering
from flagreg.verify.program import processes
from flagreg.verify.program.logbook import Entry, Flight, Pulse, Reader, Sighting
from flagreg.verify.program.orders import Orders
from flagreg.verify.results import Platform

NEVER_REACHED = (
    "no call reached a FlagGems kernel, so nothing was tested: the program must put its tensors on "
    "the manifest's device, and call ops that the manifest routes"
)
_POLL = 0.05
_TAIL = 2**14


class Inconclusive(Exception):
    """The program cannot show what was asked of it. The message says why."""


class CannotStart(Exception):
    """The command is missing, or is not executable."""


@dataclass(frozen=True)
class Death:
    flight: Flight
    hung: bool
    detail: str


@dataclass
class Run:
    orders: Orders
    log: Path
    """The program's output."""
    status: int | None = None
    """None if it had to be stopped."""
    seconds: float = 0
    working: float = 0
    """The seconds from activation to exit, in the process that had the most."""
    deaths: list[Death] = field(default_factory=list)
    reached: dict[str, Sighting] = field(default_factory=dict)
    """The first call of each op that went to FlagGems, in order."""
    calls: Counter[str] = field(default_factory=Counter)
    checked: Counter[str] = field(default_factory=Counter)
    repeats: Counter[str] = field(default_factory=Counter)
    diverted: Counter[str] = field(default_factory=Counter)
    vendored: Counter[str] = field(default_factory=Counter)

    @property
    def failed(self) -> bool:
        return self.status != 0

    @property
    def ending(self) -> str:
        if self.status is None:
            return "it stopped making calls, and did not exit"
        if self.status < 0:
            return f"it was killed ({signal.strsignal(-self.status)})"
        return f"it exited with status {self.status}"

    def last_words(self) -> str:
        """How it ended, and the last line that it printed."""
        return ": ".join([self.ending, *_last_line(self.log)])


def _last_line(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return [one_line(line, 200) for line in lines if line.strip()][-1:]


class Program:
    def __init__(
        self, command: Sequence[str], settings: Settings, logs: Path, scratch: Path
    ) -> None:
        """Each run's output is kept in `logs`. The processes' own files go under `scratch`."""
        self.command, self._logs, self._scratch = list(command), logs, scratch
        self._settings = settings.copy()
        self._settings["prelude"] = "flagreg.verify.program.prelude:install"
        self.runs: list[Run] = []
        self.platform: Platform | None = None
        for stale in logs.glob("run-*.log"):
            if stale.stem.removeprefix("run-").isdigit():
                stale.unlink()

    def run(
        self,
        orders: Orders,
        *,
        hear: Callable[[Entry], object] = bool,
        silence: float = math.inf,
        manifest: Path | None = None,
    ) -> Run:
        """No process is left when this returns or raises, and `hear` has had every entry.

        A program that makes no routed call for `silence` seconds is stopped.
        """
        run = Run(orders, self._logs / f"run-{len(self.runs) + 1}.log")
        folder = self._scratch / run.log.stem
        folder.mkdir()
        (folder / ordering.FILE).write_text(orders.model_dump_json(), "utf-8")
        reader, began = Reader(folder), time.monotonic()

        def listen() -> None:
            for entry in reader.entries():
                self.platform = self.platform or entry.platform
                if entry.reached:
                    run.reached.setdefault(entry.key, entry.reached)
                hear(entry)

        process = self._start(folder, run.log, manifest)
        try:
            self.runs.append(run)
            _watch(process, run, reader, listen, orders.timeout, silence)
        finally:
            run.seconds = time.monotonic() - began
            processes.end(process.pid, f"{FOLDER_VARIABLE}={folder}")
            process.poll()
            listen()
            for pulse in reader.pulses().values():
                run.working = max(run.working, pulse.seconds)
                for name, counts in pulse:
                    if isinstance(counts, Counter):
                        getattr(run, name).update(counts)
        self._require_activation(run, parent.reports(str(folder)))
        return run

    def _start(self, folder: Path, log: Path, manifest: Path | None) -> "subprocess.Popen[bytes]":
        settings = self._settings.copy()
        settings["manifest"] = str(manifest or settings["manifest"])
        with log.open("wb") as output:
            try:
                return subprocess.Popen(
                    self.command,
                    env=parent.environment(settings, str(folder)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                log.unlink()
                raise CannotStart(f"cannot run `{self.command[0]}`: {error.strerror}") from None

    def _require_activation(self, run: Run, reports: list[str]) -> None:
        if not reports:
            ending = f"; {run.last_words()}" if run.failed else ""
            raise Inconclusive(parent.never_applied(self._settings) + ending)
        for report in reports:
            if cause := report.partition(f": {NOT_ACTIVATED}: ")[2]:
                hint = "; --simulate uses the simulator" * (not self._settings["simulate"])
                raise Inconclusive(cause + hint)


def _watch(
    process: "subprocess.Popen[bytes]",
    run: Run,
    reader: Reader,
    listen: Callable[[], None],
    timeout: float,
    silence: float,
) -> None:
    heard: dict[int, tuple[int, float]] = {}
    began = time.monotonic()

    def death(pid: int, pulse: Pulse) -> Death | None:
        if pulse.flight is None:
            return None
        if processes.is_alive(pid):
            detail = f"it had not returned after {timeout:g} s"
            return Death(pulse.flight, True, detail) if now - heard[pid][1] > timeout else None
        if (flight := reader.pulses()[pid].flight) is None:  # it landed, and then ended
            return None
        if flight.fault:
            return Death(flight, False, f"the device faulted: {flight.fault}")
        status = process.wait() if pid == process.pid else None
        how = ""
        if status is not None:
            how = f" ({signal.strsignal(-status)})" if status < 0 else f" (status {status})"
        return Death(flight, False, f"the process ended{how}")

    while run.status is None and not run.deaths:
        with suppress(subprocess.TimeoutExpired):
            run.status = process.wait(_POLL)
        listen()
        pulses, now = reader.pulses(), time.monotonic()
        for pid, pulse in pulses.items():
            if pid not in heard or heard[pid][0] != pulse.beats:
                heard[pid] = pulse.beats, now
        run.deaths = [found for item in pulses.items() if (found := death(*item))]
        if now - max((at for _, at in heard.values()), default=began) > silence:
            return
