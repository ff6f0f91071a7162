"""Gives a worker's calls to the kernel that is being tried, and notes what ran."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch import device_numbers, native
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.dispatch.router import DECOMPOSES
from flagreg.manifest.models import Entry
from flagreg.manifest.repairs import Remedy
from flagreg.review.results.tune import Choice
from flagreg.rules.rule import PREVIOUS_KERNEL, PROVIDER_KERNEL, Rule
from flagreg.tools.tune import candidates

Mode = Literal["now", "portable", "previous"]
"""`now` is the manifest as it is. The calls that a kernel makes follow the same mode."""


@dataclass
class Ran:
    """What served one op's call."""

    key: str
    on: Choice | None = "previous"
    """None is for a repair that is no kernel, and for a kernel outside aten."""
    ended_on: set[str] = field(default_factory=set)
    """Whether any part of it ran on the device's `own` kernel, or on the `cpu`."""


class Switch(Observer):
    sees_errors, tests_replay = True, True
    installation: Installation

    def __init__(self) -> None:
        self._mode: Mode = "previous"
        self._ran = Ran("")
        self._portable: dict[int, Step] = {}
        """By the `id` of a target, whose first rule leads to the kernels from vendor/."""
        self._targets: list[Target] = []

    @contextmanager
    def trying(self, mode: Mode, key: str, *, replaying: bool) -> Iterator[Ran]:
        self._mode, self._ran = mode, Ran(key)
        cache = self.installation.replay_cache
        try:
            with cache.paused() if cache and not replaying else nullcontext():
                if cache and replaying:
                    cache.clear()
                yield self._ran
        finally:
            self._mode, self._ran = "previous", Ran("")
            if cache and replaying:
                cache.clear()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        if isinstance(rule.entry, Entry) and rule.entry.spec.id == candidates.ENTRY:
            self._targets.append(target)
            self._portable[id(target)] = step
        key, previous = target.op.key, self.wrap_unrepaired(target, target.previous)
        if (cache := self.installation.replay_cache) and not device_numbers.is_affected(target.op):
            previous = cache.diverted(target.op, previous, for_any_float=True)
        is_plain = rule.action == PREVIOUS_KERNEL and rule not in target.route.repairs
        on: Choice | None = "kernel" if rule.action == PROVIDER_KERNEL else None

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if self._mode == "previous" or (is_plain and self._mode == "now"):
                return previous(keyset, args, kwargs)
            if self._mode == "portable" and (own := self._portable.get(id(target))):
                return own(keyset, args, kwargs)
            if self._mode == "portable" and (is_plain or on) and key == self._ran.key:
                return previous(keyset, args, kwargs)
            if key == self._ran.key:
                self._ran.on = on
            return (previous if is_plain else step)(keyset, args, kwargs)

        return step if rule is DECOMPOSES else run

    def wrap_unrepaired(self, target: Target, step: Step) -> Step:
        backend = self.installation.accelerator.device.dispatch_key
        ends = {"own"} if native.has_kernel(target.op.key, backend) else {"cpu"}
        ends -= {"cpu"} if native.is_composite(target.op, backend) else set()

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            if target.op.key == self._ran.key:
                self._ran.on = "previous"
            self._ran.ended_on |= ends
            return step(keyset, args, kwargs)

        return run

    def repaired(self, target: Target, remedy: Remedy) -> None:
        if target.op.key == self._ran.key:
            self._ran.on = "portable" if remedy.name == "kernel" else None
