"""Stands in front of every FlagGems kernel, inside one of the program's processes."""

import os
import pkgutil
import resource
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch

from flagreg.launch import exits
from flagreg.launch.settings import FOLDER_VARIABLE
from flagreg.runtime import triton_hooks
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.installation import Installation
from flagreg.runtime.router import Router
from flagreg.verify import device
from flagreg.verify.facts import any_of
from flagreg.verify.program import orders as ordering
from flagreg.verify.program import reference, sighting
from flagreg.verify.program.logbook import Entry, Logbook
from flagreg.verify.program.orders import Orders
from flagreg.verify.vocabulary import as_when

_BEAT = 0.25
_hooks = ExitStack()


class Interposer(ABC):
    """It keeps the orders' `only` and `rules`, and hands the other calls to `take`."""

    sees_errors: ClassVar[bool] = False
    """Whether a kernel's error reaches `take`, even if the manifest would fall back."""

    def __init__(self, installation: Installation, orders: Orders, logbook: Logbook) -> None:
        self.installation, self.orders, self.logbook = installation, orders, logbook
        self.host = getattr(torch, installation.stack.device.name)
        self._next_beat = 0.0
        logbook.write(Entry(platform=device.platform(installation)))

    @abstractmethod
    def take(self, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any: ...

    def wrap(self, router: Router) -> Router:
        op, key, logbook, only = router.op, router.op.key, self.logbook, self.orders.only
        conditions = [as_when(rule.clauses) for rule in self.orders.rules if rule.key == key]
        conditions += [None] * (only is not None and key not in only)
        aside = any_of(conditions, key, self.host) if conditions else None

        def around(kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
            if (now := time.monotonic()) > self._next_beat and not logbook.pulse.flight:
                self._next_beat = now + _BEAT
                logbook.beat()
            try:
                if reference.gates.shut or (aside and aside(args, kwargs)):
                    return reference.run(op, previous, args, kwargs)
                if key not in logbook.pulse.calls:
                    first = sighting.of(sighting.bound(op, args, kwargs))
                    logbook.write(Entry(key=key, reached=first))
                logbook.pulse.calls[key] += 1
                return self.take(op, kernel, previous, args, kwargs)
            except reference.Missing:
                self.unchecked(key, "only FlagGems has a kernel for the call, so it ran there")
                return kernel(*args, **kwargs)

        return replace(router, around=around, fall_back=router.fall_back and not self.sees_errors)

    def unchecked(self, key: str, reason: str) -> None:
        if self.logbook.is_new(key, reason):
            self.logbook.write(Entry(key=key, unchecked=reason))

    def capturing(self) -> bool:
        return bool(getattr(self.host, "is_current_stream_capturing", bool)())


def install() -> None:
    """The prelude of each process, which runs just before it activates."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    orders, logbook = (
        Orders.model_validate_json((folder / ordering.FILE).read_bytes()),
        Logbook(folder),
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU process takes minutes to dump

    @cache
    def interposer(installation: Installation) -> Interposer:
        found: Interposer = pkgutil.resolve_name(orders.interposer)(installation, orders, logbook)
        return found

    Installation.interposer = lambda installation, router: interposer(installation).wrap(router)
    _beat_while_compiling(logbook)
    os.register_at_fork(after_in_child=logbook.start)
    # A process that exits, or is told to, has not been killed by the kernel that it is in.
    exits.before_leaving(lambda: logbook.fly(None) if logbook.pulse.calls else None)


def _beat_while_compiling(logbook: Logbook) -> None:
    """An autotuner may spend minutes in one call, but each kernel that it adds is progress."""

    def launched(metadata: Any) -> None:
        if logbook.is_new("function", metadata.get()["function"]):
            logbook.beat()

    _hooks.enter_context(triton_hooks.before_each_launch(launched))
