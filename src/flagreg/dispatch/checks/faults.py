"""The records in which kernels note a bad value, and the errors that the host makes of them.

Graphs and traces keep a record's address, and outlive activations. So a record is the process's.
"""

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import torch

from flagreg.compat import checks_kernel, cuda_runtime, process, torch_runtime, triton_hooks
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.checks import words
from flagreg.errors import BadIndexError, BadValueError

SLOTS = 512
"""The most programs that a check may launch."""

_TAG, _SLOT_WORDS = checks_kernel.TAG.value, checks_kernel.SLOT_WORDS.value
_LENGTH = 1 + SLOTS * _SLOT_WORDS


@dataclass(frozen=True)
class Complaint:
    """What a fault's code stands for."""

    key: str
    text: str
    dtype: torch.dtype
    is_index: bool

    def error(self, value: float, high: float, more: str = "") -> BadValueError:
        text = self.text.format(value=value, high=high, size=high + 1)
        kind = BadIndexError if self.is_index else BadValueError
        return kind(f"{self.key.removesuffix('.default')}: {text}{more}")


class _Thread(threading.local):
    is_reading = False
    """Whether it is looking at a record, whose own copies and waits must not look again."""


_complaints: list[Complaint] = []
_records: dict[torch.device, "Record"] = {}
_lock, _thread = threading.RLock(), _Thread()


@cache
def code_of(complaint: Complaint) -> int:
    with _lock:
        _complaints.append(complaint)
        return int(_TAG << 16 | len(_complaints) - 1)


class Record:
    """One device's. On CUDA and ROCm it is in the host's memory, which kernels can write to."""

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self.device, self.users = device, weakref.WeakSet[threading.Thread]()
        self._host, self._is_capturing = accelerator.host, accelerator.is_capturing
        self._libraries = f"{accelerator.provider.root}{os.sep}", triton_hooks.folder()
        self._on, self._mapped = accelerator.on, None
        with _reading(), torch.inference_mode(False):
            if device.type == "cuda" and cuda_runtime.is_available():
                self._mapped = cuda_runtime.mapped_words(_LENGTH)
                self.tensor = torch.frombuffer(self._mapped, dtype=torch.int32)
                return
            self.tensor = torch.empty(_LENGTH, dtype=torch.int32, device=device)
            self._code = self.tensor[0]
            if not self._is_capturing():  # a graph would clear it at each replay
                self._clear()

    def note_user(self) -> None:
        if not torch_runtime.running_backward():  # autograd's own threads never look
            with _lock:
                self.users.add(threading.current_thread())

    def _is_anothers(self) -> bool:
        """Whether only other threads have been seen to use it, and one of them may still look."""
        with _lock:
            users = [user for user in self.users if user.is_alive()]
        return bool(users) and threading.current_thread() not in users

    def take(self, waited_for: int | None, *, wait: bool) -> BadValueError | None:
        """The pending fault, which is then cleared."""
        if waited_for == self.device.index:
            self.note_user()  # a replayed check does not say which thread ran it
        if (self._mapped is not None and not (wait or self._mapped[0])) or self._is_capturing():
            return None
        index = self._host.current_device() if waited_for is None else waited_for
        if not wait and index != self.device.index and self._is_anothers():
            return None
        with _reading():
            if wait:
                self._wait()
            code = int(self._code.item()) if self._mapped is None else self._mapped[0]
            if code >> 16 != _TAG or self._is_inside_a_library():
                return None
            with _lock:
                self._wait()  # later calls may have met the same value, and be about to say so
                code, *slots = self.tensor.tolist()
                self._clear()
        for at in range(0, len(slots), _SLOT_WORDS):
            if code >> 16 == _TAG and slots[at] == code:
                return self._error(code, *slots[at + 1 : at + _SLOT_WORDS])
        return None

    def _is_inside_a_library(self) -> bool:
        """Whether a kernel's own code is waiting, as an autotuner does. It may catch any error."""
        frames = traceback.walk_stack(sys._getframe())
        return any(frame.f_code.co_filename.startswith(self._libraries) for frame, _ in frames)

    def _wait(self) -> None:
        if hasattr(self._host, "synchronize"):
            with self._on(self.device.index):
                self._host.synchronize()

    def _clear(self) -> None:
        self.tensor.copy_(torch.zeros(_LENGTH, dtype=torch.int32, device="cpu"))

    def _error(self, code: int, *found: int) -> BadValueError:
        complaint = _complaints[code & 0xFFFF]
        value, high = (words.decode(words.join(*found[n : n + 2]), complaint.dtype) for n in (0, 2))
        late = f". That call ran earlier, on {self.device}, and its results are not valid"
        return complaint.error(value, high, late)


@contextmanager
def _reading() -> Iterator[None]:
    before, _thread.is_reading = _thread.is_reading, True
    try:
        with torch_runtime.outside_modes():
            yield
    finally:
        _thread.is_reading = before


def record_of(accelerator: Accelerator, device: torch.device) -> Record:
    """A device's record, for this thread to launch a check with. The device must be current."""
    global _records
    with _lock:
        if not _records:
            atexit.register(_at_exit, os.getpid())
        if device not in _records:
            _records = _records | {device: Record(accelerator, device)}  # readers take no lock
        _records[device].note_user()
        return _records[device]


def raise_pending(waited_for: int | None = None, *, wait: bool = False) -> None:
    """Raises the first bad value that a kernel has noted, once the host has waited for a device.

    Results flow between devices, so the others are looked at too. With `wait`, all finish first.
    """
    if _records and not _thread.is_reading:
        for record in _records.values():
            if error := record.take(waited_for, wait=wait):
                raise error


def raise_last() -> None:
    """As `raise_pending`, where no later chance will come. A device that has failed has said so."""
    try:
        raise_pending(wait=True)
    except BadValueError:
        with suppress(RuntimeError):  # one error stands for every device's
            raise_last()
        raise
    except RuntimeError:
        pass


def _at_exit(owner: int) -> None:
    try:
        if os.getpid() == owner:
            raise_last()
    except BadValueError as error:
        traceback.print_exception(type(error), error, None)
        process.fail_at_exit()
