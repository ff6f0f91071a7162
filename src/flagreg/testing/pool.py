"""A pool of worker processes, which are replaced when they abort or hang."""

import faulthandler
import multiprocessing
import os
import pickle
import re
import resource
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import pebble

from flagreg.testing import orphans, processes

T = TypeVar("T")
R = TypeVar("R")

_WORKERS_PER_DEVICE = 16


def default_workers() -> int:
    """One for each core that this process may use, within what one GPU's memory can hold."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _WORKERS_PER_DEVICE)


class Died(Exception):
    """A worker ended in the middle of a task."""

    def __init__(self, status: int, log: str) -> None:
        timeout = re.search(r"^Timeout \((\d+):(\d+):([\d.]+)\)!$", log, re.MULTILINE)
        self.hung, self.status, self.log = timeout is not None, status, log
        if timeout:
            hours, minutes, seconds = map(float, timeout.groups())
            calls = re.findall(
                r"^  File .* in (\S+)$", log.rpartition("Thread 0x")[2], re.MULTILINE
            )
            place = f" (in {', from '.join(calls[:4])})" * bool(calls)
            after = 3600 * hours + 60 * minutes + seconds
            super().__init__(f"it had not returned after {after:g} s{place}")
            return
        ended = f"the process ended ({processes.ending(status)})"
        super().__init__(": ".join([ended, *processes.last_line(log)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Died, (self.status, self.log)


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Ends this worker if the block overruns, even inside a driver's call."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True)
class WorkerInfo:
    """What a task knows about the worker that it runs in."""

    number: int
    folder: Path
    """Its own, for caches. The parent folder is shared by the pool."""


def in_fork(worker: WorkerInfo, function: Callable[[], R]) -> R:
    """Runs a function in a copy of this worker, which then outlives it. Raises `Died`.

    That spares the start of a new worker, but a real device's context does not survive a fork.
    """
    answer = worker.folder / "answer"
    answer.unlink(missing_ok=True)
    if not (pid := os.fork()):
        try:
            answer.write_bytes(pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0 if answer.exists() else 1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status or not answer.exists():
        raise Died(status, (worker.folder / "log").read_text("utf-8", "replace"))
    result: R = pickle.loads(answer.read_bytes())
    return result


def _prepare(worker: WorkerInfo) -> None:
    log = os.open(worker.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.setsid()  # so that a compiler which it starts can be ended with it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # FlagGems makes a lock for each kernel. Under `spawn`, a killed worker would leak them all.
    multiprocessing.set_start_method("fork", force=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(worker.folder)
    os.environ.update(
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    )
    (worker.folder / orphans.SESSION_FILE).write_text(str(os.getpid()))


class Worker:
    """Runs tasks in one process. After it dies, the next task runs in a fresh one."""

    def __init__(self, worker: WorkerInfo) -> None:
        worker.folder.mkdir()
        self._info, self._log = worker, worker.folder / "log"
        context: Any = multiprocessing.get_context("spawn")
        self._pool = pebble.ProcessPool(1, initializer=_prepare, initargs=[worker], context=context)
        self._running: Any = None

    def call(self, function: Callable[..., R], *args: Any) -> R:
        """Runs `function(worker, *args)` in the process. Raises `Died`."""
        self._log.write_bytes(b"")
        self._running = self._pool.schedule(function, args=[self._info, *args])
        try:
            result: R = self._running.result()
        except pebble.ProcessExpired as error:
            self._kill(error.pid)
            raise Died(error.exitcode, self._log.read_text("utf-8", "replace")) from None
        return result

    def stop(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        if self._running:
            self._running.cancel()
        if (path := self._info.folder / orphans.SESSION_FILE).exists() and (
            number := path.read_text()
        ):
            self._kill(int(number))

    def join(self) -> None:
        self._pool.join()

    def _kill(self, pid: int | None) -> None:
        try:
            if pid:
                os.killpg(pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            pass


class Pool:
    def __init__(self, size: int) -> None:
        self._cleanup = ExitStack()
        scratch = tempfile.TemporaryDirectory(prefix="flagreg-", ignore_cleanup_errors=True)
        self.folder = Path(self._cleanup.enter_context(scratch))
        self._cleanup.enter_context(orphans.guarded(self.folder, "TMPDIR"))
        self._cleanup.callback(processes.end, (), "TMPDIR", self.folder)
        self._workers = [Worker(WorkerInfo(n, self.folder / f"worker-{n}")) for n in range(size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __len__(self) -> int:
        return len(self._workers)

    def map(self, job: Callable[[Worker, T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Gives each item a worker to itself, in order, and yields results as they come."""

        def run(item: T) -> tuple[T, R]:
            worker = self._idle.get()
            try:
                return item, job(worker, item)
            finally:
                self._idle.put(worker)

        for future in as_completed([self._threads.submit(run, item) for item in items]):
            yield future.result()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.join()
        self._threads.shutdown()
        self._cleanup.close()
