"""Runs a command to its end, or until one of its processes dies or hangs inside a kernel."""

import math
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from flagreg.launch import parent, reports
from flagreg.launch.settings import FOLDER_VARIABLE, Settings
from flagreg.review.results.diagnose import CallSite
from flagreg.review.results.verify import Platform
from flagreg.testing import orphans, processes
from flagreg.testing.program.options import FILE, RunOptions
from flagreg.testing.program.records import Counts, Failure, Reader, Record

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
    pending: Failure
    hung: bool
    detail: str


@dataclass
class Run:
    options: RunOptions
    log: Path
    """The program's output."""
    status: int | None = None
    """None if it had to be stopped."""
    seconds: float = 0
    working: float = 0
    """The seconds from activation to exit, in the process that had the most."""
    deaths: list[Death] = field(default_factory=list)
    reached: dict[str, CallSite] = field(default_factory=dict)
    """The first call of each op that went to FlagGems, in order."""
    generated: dict[str, None] = field(default_factory=dict)
    """The ops that `torch.compile` would generate kernels for, in the order that it met them."""
    counts: Counts = field(default_factory=Counts)

    @property
    def failed(self) -> bool:
        return self.status != 0

    @property
    def ending(self) -> str:
        if self.status is None:
            return "it stopped making calls, and did not exit"
        if self.status < 0:
            return f"it was killed ({processes.ending(self.status)})"
        return f"it exited with status {self.status}"

    def outcome(self) -> str:
        """How it ended, and the last line that it printed."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - _TAIL, 0))
            tail = file.read().decode(errors="replace")
        return ": ".join([self.ending, *processes.last_line(tail)])


class Program:
    def __init__(
        self, command: Sequence[str], settings: Settings, logs: Path, scratch: Path
    ) -> None:
        """Each run's output is kept in `logs`. The processes' own files go under `scratch`."""
        self.command, self._logs, self.scratch = list(command), logs, scratch
        self.settings = settings.copy()
        self.settings["setup"] = "flagreg.testing.program.child:install"
        self.runs: list[Run] = []
        self.platform: Platform | None = None
        for stale in logs.glob("run-*.log"):
            if stale.stem.removeprefix("run-").isdigit():
                stale.unlink()

    def run(
        self,
        options: RunOptions,
        *,
        on_record: Callable[[Record], object] = bool,
        silence: float = math.inf,
        manifest: Path | None = None,
    ) -> Run:
        """Runs the program once. No process outlasts this, and `on_record` gets every record.

        A program that makes no routed call for `silence` seconds is stopped.
        """
        run = Run(options, self._logs / f"run-{len(self.runs) + 1}.log")
        folder = self.scratch / run.log.stem
        folder.mkdir()
        (folder / FILE).write_text(options.model_dump_json(), "utf-8")
        reader, began = Reader(folder), time.monotonic()

        def read_records() -> None:
            for record in reader.records():
                self.platform = self.platform or record.platform
                if record.reached:
                    run.reached.setdefault(record.key, record.reached)
                if record.generated:
                    run.generated[record.key] = None
                on_record(record)

        try:
            with self._started(folder, run.log, manifest) as process:
                self.runs.append(run)
                try:
                    _watch(process, run, reader, read_records, options.timeout, silence)
                finally:
                    run.seconds = time.monotonic() - began
        finally:
            read_records()
            for status in reader.statuses().values():
                run.working = max(run.working, status.seconds)
                for name, counts in status.counts:
                    getattr(run.counts, name).update(counts)
        self._require_activation(run, reports.read(str(folder)))
        return run

    @contextmanager
    def _started(
        self, folder: Path, log: Path, manifest: Path | None
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Runs the command for a block. Its processes end with the block, or with this process."""
        process, session = None, folder / orphans.SESSION_FILE
        with orphans.guarded(folder, FOLDER_VARIABLE):
            try:
                process = self._start(folder, log, manifest)
                session.write_text(str(process.pid))
                yield process
            finally:
                processes.end([process.pid] if process else [], FOLDER_VARIABLE, folder)
                session.unlink(missing_ok=True)
                if process:
                    process.poll()

    def _start(self, folder: Path, log: Path, manifest: Path | None) -> "subprocess.Popen[bytes]":
        settings = self.settings.copy()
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

    def _require_activation(self, run: Run, left: list[reports.Report]) -> None:
        for report in left:
            if cause := report.failure:
                hint = "; --simulate uses the simulator" * (not self.settings["simulate"])
                raise Inconclusive(cause + hint)
        if problem := parent.unapplied(self.settings, left):
            raise Inconclusive(problem + (f"; {run.outcome()}" if run.failed else ""))


def _watch(
    process: "subprocess.Popen[bytes]",
    run: Run,
    reader: Reader,
    read_records: Callable[[], None],
    timeout: float,
    silence: float,
) -> None:
    """Polls until the program ends, or one of its processes dies or hangs in a kernel."""
    latest: dict[int, tuple[int, float]] = {}  # each process's heartbeat, and when it was new
    began = time.monotonic()

    def death(pid: int, pending: Failure) -> Death | None:
        if processes.is_alive(pid):
            detail = f"it had not returned after {timeout:g} s"
            return Death(pending, True, detail) if now - latest[pid][1] > timeout else None
        if (last := reader.statuses()[pid].pending) is None:  # it returned, and then ended
            return None
        if last.trial.detail:
            return Death(last, False, f"the device faulted: {last.trial.detail}")
        how = f" ({processes.ending(process.wait())})" if pid == process.pid else ""
        return Death(last, False, f"the process ended{how}")

    while run.status is None and not run.deaths:
        with suppress(subprocess.TimeoutExpired):
            run.status = process.wait(_POLL)
        read_records()
        statuses, now = reader.statuses(), time.monotonic()
        for pid, status in statuses.items():
            if pid not in latest or latest[pid][0] != status.heartbeats:
                latest[pid] = status.heartbeats, now
        deaths = (death(pid, each.pending) for pid, each in statuses.items() if each.pending)
        run.deaths = list(filter(None, deaths))
        if now - max((at for _, at in latest.values()), default=began) > silence:
            return
