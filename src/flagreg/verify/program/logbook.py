"""What each process tells the parent, in two files that outlive an abort.

`PID.jsonl` gains a line for each thing that is found. `PID.pulse` is one line, written over again,
that says what the process is doing now.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from flagreg.verify.journal import Trial
from flagreg.verify.results import Platform

_BEAT = 0.25


class Operand(BaseModel):
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str


class Line(BaseModel):
    file: str
    number: int
    function: str
    text: str


class Source(BaseModel):
    line: Line | None = None
    """The innermost of the user's own lines."""
    library: Line | None = None
    """The line of an installed package that made the call, if the user's did not."""
    backward: str | None = None
    """The autograd node that was running."""


class Sighting(BaseModel):
    """One call, without its values."""

    call: str
    operands: list[Operand]
    source: Source


class Failure(BaseModel):
    trial: Trial
    sighting: Sighting | None = None
    reproducer: str | None = None
    values: Path | None = None
    """Where the operands are saved."""
    on_cpu: bool = False
    """The reference was the CPU, because the device has no other kernel."""


class Cost(BaseModel):
    """Of one call, in microseconds."""

    host: float
    device: float

    @property
    def total(self) -> float:
        """The host and the device work at once, so a stream of such calls goes at this pace."""
        return max(self.host, self.device)


class Timing(BaseModel):
    id: str
    call: str
    numel: int | None
    """Of the largest input, if there is one."""
    kernel: Cost
    previous: Cost


class Entry(BaseModel):
    """One of the fields after `key` is set."""

    key: str = ""
    platform: Platform | None = None
    reached: Sighting | None = None
    unchecked: str | None = None
    passed: Trial | None = None
    failure: Failure | None = None
    timing: Timing | None = None
    toll: float | None = None
    """The microseconds that a diverted call spends in its route."""


class Flight(BaseModel):
    """A kernel that has been called, and has not been seen to finish."""

    key: str
    call: str
    failure: Failure | None = None
    """What to conclude should it never finish."""
    fault: str | None = None
    """The error after which the process gave up on its device."""


class Pulse(BaseModel):
    beats: int = 0
    calls: Counter[str] = Counter()
    checked: Counter[str] = Counter()
    repeats: Counter[str] = Counter()
    """The calls that each `Timing` stands for, by its id."""
    diverted: Counter[str] = Counter()
    vendored: Counter[str] = Counter()
    seconds: float = 0
    flight: Flight | None = None


def _line(model: BaseModel) -> bytes:
    return model.model_dump_json(exclude_defaults=True).encode() + b"\n"


class Logbook:
    """A process's own files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.began = 0.0
        self.start()

    def start(self) -> None:
        """A forked process calls this again, for files of its own."""
        self.pulse, self._lock = Pulse(), threading.RLock()
        self._said: set[object] = set()
        self._files: dict[str, int] = {}
        self._next_beat = 0.0
        self.launched: set[object] = set()
        """The kernels that the program's present call has launched."""

    def _file(self, suffix: str) -> int:
        if suffix not in self._files:
            path = self.folder / f"{os.getpid()}.{suffix}"
            self._files[suffix] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._files[suffix]

    def is_new(self, *topic: object) -> bool:
        """True the first time that it is asked about a topic."""
        if topic in self._said:
            return False
        self._said.add(topic)
        return True

    def write(self, entry: Entry) -> None:
        with self._lock:
            os.write(self._file("jsonl"), _line(entry))

    def beat(self) -> None:
        with self._lock:
            self.pulse.beats += 1
            counts = {k: v.copy() for k, v in self.pulse if isinstance(v, Counter)}
            os.pwrite(self._file("pulse"), _line(self.pulse.model_copy(update=counts)), 0)

    def stir(self) -> None:
        """Show that the process is getting on, at little cost."""
        if (now := time.monotonic()) > self._next_beat:
            self._next_beat = now + _BEAT
            self.beat()

    def close(self) -> None:
        self.pulse.seconds = time.monotonic() - self.began if self.began else 0
        self.fly(None)

    def fly(self, flight: Flight | None) -> None:
        self.pulse.flight = flight
        self.beat()


class Reader:
    """Follows the files of every process in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: Counter[Path] = Counter()
        self._pulses: dict[int, Pulse] = {}

    def entries(self) -> Iterator[Entry]:
        """Those that are complete, and have not been read."""
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                for line in file:
                    if line.endswith(b"\n"):
                        self._offsets[path] += len(line)
                        yield Entry.model_validate_json(line)

    def pulses(self) -> dict[int, Pulse]:
        """By process id."""
        for path in self._folder.glob("*.pulse"):
            with suppress(ValidationError):  # it is being written
                line = path.read_bytes().partition(b"\n")[0]
                self._pulses[int(path.stem)] = Pulse.model_validate_json(line)
        return dict(self._pulses)
