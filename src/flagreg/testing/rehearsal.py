"""Makes a program's recorded calls again in a pool of workers, for `warm` and `tune`.

torch is imported only in the workers.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from flagreg.compat import triton_cache
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError, cause_of
from flagreg.rules.check import check
from flagreg.sim import accelerator_for
from flagreg.testing import pool
from flagreg.testing.pool import Pool, Worker, WorkerInfo
from flagreg.testing.samples.call_file import Line
from flagreg.text import one_line, say

if TYPE_CHECKING:
    from flagreg.device.accelerator import Accelerator
    from flagreg.dispatch.installation import Installation
    from flagreg.testing.calls import Call

T = TypeVar("T", bound=tuple[Any, ...])
R = TypeVar("R")

_SECONDS_FOR_A_TASK = 1800
_MOST_IDLE_BYTES = 2**31
"""The workers share a device, but freeing its memory after every task is slow."""


@dataclass(frozen=True)
class Settings:
    manifest: str
    simulate: bool
    scratch: Path | None = None
    """Triton's cache for all the workers, in place of the usual one."""


class Rehearsal:
    """Gives tasks to workers. Each is a function of the worker, the settings, a call and more."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failures: dict[str, str] = {}
        """By op, why some call of it could not be made."""

    def each(
        self, workers: Pool, function: Callable[..., R], items: Sequence[T], what: str
    ) -> Iterator[tuple[T, R]]:
        """Runs tasks side by side. One that fails is noted and left out."""
        say(what)
        results = workers.map(lambda worker, item: self._attempt(worker, function, item), items)
        for done, (item, result) in enumerate(results, 1):
            if len(items) > 100 and done % (len(items) // 5) == 0:
                say(f"{done}/{len(items)}")
            if result is not None:
                yield item, result

    def in_turn(
        self, workers: Pool, function: Callable[..., R], items: Sequence[T], what: str
    ) -> list[tuple[T, R]]:
        """Runs tasks in one worker, so that each has the device to itself."""

        def run_all(worker: Worker, _: None) -> list[tuple[T, R]]:
            results = ((item, self._attempt(worker, function, item)) for item in items)
            return [(item, result) for item, result in results if result is not None]

        say(what)
        return next(workers.map(run_all, [None]))[1]

    def _attempt(self, worker: Worker, function: Callable[..., R], item: T) -> R | None:
        try:
            return worker.call(function, self.settings, *item)
        except ActivationError:
            raise
        except Exception as error:
            self.failures.setdefault(item[0].op, one_line(str(error), 200))
            return None


def install(
    worker: WorkerInfo, settings: Settings, prepare: Callable[..., "Installation"]
) -> "Installation":
    """Starts the device in a worker, and installs what `prepare(manifest, accelerator)` gives."""
    from flagreg.device import warm_folder

    warnings.simplefilter("ignore")
    os.environ.pop(warm_folder.VARIABLE, None)
    if settings.scratch:
        triton_cache.use_folder(settings.scratch)
    manifest = check(settings.manifest).manifest
    accelerator = accelerator_for(manifest, settings.simulate)
    accelerator.provider.use_cache(Changes(), worker.folder)
    try:
        if absent := accelerator.start():
            raise ActivationError(absent)
        (installation := prepare(manifest, accelerator)).install()
    except Exception as error:
        raise ActivationError(f"cannot run {manifest.name}: {cause_of(error)}") from None
    return installation


@contextmanager
def on_device(accelerator: "Accelerator", line: Line) -> Iterator[Callable[[], "Call"]]:
    """Gives a function that builds a line's call on the device, for a block with a time limit."""
    import torch

    from flagreg.testing import device
    from flagreg.testing.samples import recorded

    host = accelerator.host
    place = torch.device(accelerator.device.name, host.current_device())
    with pool.deadline(_SECONDS_FOR_A_TASK):
        try:
            yield lambda: recorded.build(line, 0, place).bound_for(place)
            host.synchronize()
        except Exception as error:
            if not device.is_healthy(place):
                device.exit_after_fault(error)
            raise
        finally:
            if getattr(host, "memory_reserved", lambda: math.inf)() > _MOST_IDLE_BYTES:
                getattr(host, "empty_cache", bool)()
