"""Stands in front of every FlagGems kernel, inside one of the program's processes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch

from flagreg.runtime import triton_hooks
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.runtime.graphs import capture_test
from flagreg.runtime.installation import Installation
from flagreg.runtime.router import Router
from flagreg.verify import device
from flagreg.verify.calls import Call
from flagreg.verify.facts import any_of
from flagreg.verify.program import reference, sighting
from flagreg.verify.program.logbook import Entry, Logbook
from flagreg.verify.program.orders import Orders
from flagreg.verify.samples.forms import is_random
from flagreg.verify.vocabulary import as_when

_hooks = ExitStack()


class Undecided(Exception):
    """Nothing can be concluded about a call. The message says why."""


class Interposer(ABC):
    """It keeps the orders' `only` and `rules`, and hands the other calls to `take`."""

    sees_errors: ClassVar[bool] = False
    """Whether a kernel's error reaches `take`, even if the manifest would fall back."""
    watches_launches: ClassVar[bool] = True

    def __init__(self, installation: Installation, orders: Orders, logbook: Logbook) -> None:
        self.installation, self.orders, self.logbook = installation, orders, logbook
        self.host = getattr(torch, installation.stack.device.name)
        logbook.write(Entry(platform=device.platform(installation)))
        if self.watches_launches:
            _hooks.enter_context(triton_hooks.before_each_launch(self._launched))

    def _launched(self, metadata: Any) -> None:
        """An autotuner may spend minutes in one call, but each kernel that it adds is progress."""
        if (function := metadata.get()["function"]) not in self.logbook.launched:
            self.logbook.launched.add(function)
            self.logbook.stir()

    @abstractmethod
    def take(self, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any: ...

    def wrap(self, router: Router) -> Router:
        op, key, logbook, only = router.op, router.op.key, self.logbook, self.orders.only
        conditions = [as_when(rule.clauses) for rule in self.orders.rules if rule.key == key]
        conditions += [None] * (only is not None and key not in only)
        aside = any_of(conditions, key, self.host) if conditions else None

        def around(kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
            if not logbook.pulse.flight:
                logbook.launched.clear()
                logbook.stir()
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
        return bool(capture_test(self.host)())

    def device_of(self, call: Call) -> torch.device:
        name = self.installation.stack.device.name
        places = [*(tensor.device for tensor in call.operands.values()), call.value("device")]
        return next((at for at in places if at and at.type == name), torch.device(name))

    @contextmanager
    def giving_up_quietly(self, key: str, place: torch.device) -> Iterator[None]:
        """Whatever goes wrong on the side, such as running out of memory, the program goes on."""
        try:
            with torch.no_grad():
                yield
        except Undecided as reason:
            self.unchecked(key, str(reason))
        except Exception as error:
            if not device.is_healthy(place):
                raise
            short = isinstance(error, torch.OutOfMemoryError)
            self.unchecked(key, "the device was out of memory" if short else device.describe(error))

    @contextmanager
    def keeping_random_state(self, call: Call, place: torch.device) -> Iterator[None]:
        """The program draws the numbers that it would draw without us."""
        if not is_random(call):
            yield
            return
        generator = call.value("generator")
        own = generator and generator.get_state()
        state = self.host.get_rng_state(place) if hasattr(self.host, "get_rng_state") else None
        with torch.random.fork_rng(devices=[]):
            try:
                yield
            finally:
                if generator:
                    generator.set_state(own)
                if state is not None:
                    self.host.set_rng_state(state, place)
