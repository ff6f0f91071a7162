"""What each of a program's processes tells the parent, through a journal named by its id."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from flagreg.review.results.diagnose import CallSite
from flagreg.review.results.verify import Platform
from flagreg.testing.journal import Journal
from flagreg.testing.samples.call_file import Line
from flagreg.testing.trial import Trial

_HEARTBEAT_SECONDS = 0.25


class Failure(BaseModel):
    trial: Trial
    call_site: CallSite | None = None
    """This and the reproducer are written only for the first failure of a kind."""
    reproducer: str | None = None
    values: Path | None = None
    """Where the operands are saved."""
    on_cpu: bool = False
    """The reference was the CPU, because the device has no other kernel."""


class Record(BaseModel):
    """One thing that a process reports. One of the fields after `key` is set."""

    key: str = ""
    platform: Platform | None = None
    reached: CallSite | None = None
    generated: bool = False
    """`torch.compile` would generate a kernel for the op."""
    unchecked: str | None = None
    passed: Trial | None = None
    failure: Failure | None = None
    call: tuple[str, Line] | None = None
    """A call, after the name under which `Counts.repeats` has those that it stands for."""


class Counts(BaseModel):
    """The numbers of calls, by op."""

    calls: Counter[str] = Counter()
    checked: Counter[str] = Counter()
    repeats: Counter[str] = Counter()
    """The calls that each recorded one stands for."""


class Status(BaseModel):
    heartbeats: int = 0
    counts: Counts = Counts()
    seconds: float = 0
    pending: Failure | None = None
    """The kernel call that has not returned. Its trial's `detail` is any fault of the device."""


class Recorder:
    """Writes this process's journal."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.began = 0.0
        self.start()

    def start(self) -> None:
        """Opens a new journal. A forked process calls this again."""
        self._journal = Journal(self.folder, str(os.getpid()), Record, Status)
        self.status, self._lock = Status(), threading.RLock()
        self.counts = self.status.counts
        self._said: set[object] = set()
        self._next_heartbeat = 0.0

    def is_new(self, *topic: object) -> bool:
        """True the first time that it is asked about a topic."""
        if topic in self._said:
            return False
        self._said.add(topic)
        return True

    def write(self, record: Record) -> None:
        self._journal.append(record)

    def heartbeat(self) -> None:
        """Shows that the process is making progress, at little cost."""
        if (now := time.monotonic()) > self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self._save()

    def set_pending(self, pending: Failure | None) -> None:
        self.status.pending = pending
        self._save()

    def close(self) -> None:
        self.status.seconds = time.monotonic() - self.began if self.began else 0
        self.set_pending(None)

    def _save(self) -> None:
        with self._lock:
            self.status.heartbeats += 1
            # Other threads go on counting.
            counts = Counts.model_construct(**{name: each.copy() for name, each in self.counts})
            self._journal.set_status(self.status.model_copy(update={"counts": counts}))


class Reader:
    """Follows the journal of every process in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[int, Journal[Record, Status]] = {}

    def _journals(self) -> dict[int, Journal[Record, Status]]:
        for path in (*self._folder.glob("*.jsonl"), *self._folder.glob("*.status")):
            self._known.setdefault(int(path.stem), Journal(self._folder, path.stem, Record, Status))
        return dict(sorted(self._known.items()))

    def records(self) -> Iterator[Record]:
        """The records that have not been read yet."""
        for journal in self._journals().values():
            yield from journal.new_records()

    def statuses(self) -> dict[int, Status]:
        """Each process's latest status, by its id."""
        return {pid: status for pid, each in self._journals().items() if (status := each.status())}
