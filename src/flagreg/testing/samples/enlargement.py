"""Runs a small sample in a form that has offsets past 2^31, and the same result."""

import fcntl
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import During, Outcome, named

ELEMENTS = 2**31
_BYTES_PER_SLOT = 25 * 2**30
"""With room for a kernel's temporaries."""


class Enlargement(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def apply(self, call: Call) -> Call:
        """Enlarges a call's operands on their own device."""

    @abstractmethod
    def parts(self, value: Tensor) -> list[Tensor]:
        """The parts of a result that must each equal the small call's."""

    @abstractmethod
    def source(self, call: Call, names: Mapping[str, str]) -> tuple[list[str], str]:
        """For a reproducer: lines that enlarge its operands, and what selects from a result."""

    def observe(
        self, call: Call, native: Outcome, device: torch.device, during: During
    ) -> list[Outcome]:
        """Runs the enlarged call, and returns an outcome for each part. Only values can differ."""
        placed = self.apply(call.mapped(lambda t: t.to(device, copy=True))).bound_for(device)
        with during():
            returned = placed.run()
        values = named(returned) | {at: t for at, t in placed.operands.items() if call.writes(at)}
        parts = {k: self.parts(v) for k, v in values.items() if isinstance(v, Tensor)}
        count = max(map(len, parts.values()), default=1)
        return [
            replace(native, values=values | {k: v[n].cpu() for k, v in parts.items()})
            for n in range(count)
        ]


@contextmanager
def room_on_device(folder: Path, device: torch.device, host: Any) -> Iterator[None]:
    """Waits until the device has room. The lock is a file's, so a dead worker frees it."""
    slots = max(host.get_device_properties(device.index).total_memory // _BYTES_PER_SLOT, 1)
    paths = [folder / f"huge-{device.index}-{slot}.lock" for slot in range(slots)]
    attempts = [(path, fcntl.LOCK_NB) for path in paths] + [
        (random.SystemRandom().choice(paths), 0)
    ]
    for path, flag in attempts:
        with path.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | flag)
            except BlockingIOError:
                continue
            try:
                yield
            finally:
                getattr(host, "empty_cache", lambda: None)()
            return
