"""A manifest's real routes, with a gate in front of each that a trial can open or shut."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

import torch

from flagreg import plan as planning
from flagreg.manifest.conditions import When
from flagreg.manifest.models import Manifest
from flagreg.plan import Route
from flagreg.runtime import gems, predicates
from flagreg.runtime.dispatcher import Args, Kwargs
from flagreg.runtime.installation import Installation
from flagreg.runtime.router import Detour, Router
from flagreg.runtime.stack import Stack
from flagreg.verify.calls import Call, snapshot
from flagreg.verify.facts import any_of
from flagreg.verify.rules import Rule
from flagreg.verify.vocabulary import as_when

Mode = Literal["alone", "together", "forced"]
"""The op's kernel with every other op on the reference; the whole manifest; or as `alone`, but
whatever the manifest excludes."""


@dataclass
class Watch:
    """What happened during one call."""

    key: str
    mode: Mode
    ran: set[str] = field(default_factory=set)
    detoured: bool = False
    inner: dict[str, None] = field(default_factory=dict)
    """The ops that were held back, and that the manifest would have sent to FlagGems."""
    captured: list[Call] | None = None


class Rig(Installation):
    """With nothing being watched, every op runs on the kernel that it had before FlagGems."""

    def __init__(self, policy: Manifest, stack: Stack, index: int) -> None:
        provider = policy.provider.model_copy(update={"on_error": "raise"})
        everything = replace(policy.without_routes(), exclusions=(), provider=provider)
        super().__init__(everything, stack, record=False)
        self._watch: Watch | None = None
        self._proposed: tuple[Rule, ...] = ()
        self._exclusions = cache(self._compile)
        self._matchers: dict[tuple[int, str], predicates.Matcher] = {}
        self.host = getattr(torch, stack.device.name)
        self.device = torch.device(stack.device.name, index % self.host.device_count())
        self.host.set_device(self.device.index)
        self.install()
        skipped = [key for key, route in self.plan.routes.items() if route.skipped]
        self.policy = planning.build(policy, self.plan.inventory, skipped)

    def propose(self, rules: tuple[Rule, ...]) -> None:
        if rules != self._proposed:
            self._proposed = rules
            self._exclusions.cache_clear()

    def meets(self, when: When | None, call: Call) -> bool:
        """For the conditions of the manifest, which live as long as this rig."""
        if when is None:
            return True
        if (place := (id(when), call.key)) not in self._matchers:
            self._matchers[place] = predicates.matcher([("yes", when)], call.op, self.host)
        return bool(self._matchers[place](*call.outline().split()))

    def excludes(self, call: Call) -> bool:
        return bool(self._exclusions(call.key)(*call.outline().split()))

    def _compile(self, key: str) -> predicates.Matcher:
        conditions = [entry.spec.when for entry in self.policy.routes[key].exclusions]
        conditions += [as_when(rule.clauses) for rule in self._proposed if rule.key == key]
        return any_of(conditions, key, self.host)

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Open gates for a block. A fault that the device reports late is raised here."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None
        self.host.synchronize()

    def _router(self, route: Route, row: gems.LiveRow) -> Router:
        router, key = super()._router(route, row), route.key
        ungated = router.kernel
        assert ungated is not None

        def gate(args: Args, kwargs: Kwargs) -> str | None:
            if (watch := self._watch) is None:
                return "the reference"
            if watch.mode == "forced":
                return None if key == watch.key else "held back"
            if cause := self._exclusions(key)(args, kwargs):
                return cause
            if watch.mode == "together" or key == watch.key:
                return None
            if not any(detour.match(args, kwargs) for detour in router.detours):
                self._hold_back(watch, Call.bind(router.op, args, kwargs))
            return "held back"

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if self._watch:
                self._watch.ran.add(key)
            return ungated(*args, **kwargs)

        def gated(detour: Detour) -> Detour:
            def match(args: Args, kwargs: Kwargs) -> str | None:
                watch = self._watch
                if watch and watch.mode != "forced" and (cause := detour.match(args, kwargs)):
                    watch.detoured |= key == watch.key
                    return cause
                return None

            return Detour(match, detour.run)

        return replace(
            router, kernel=kernel, excluded=gate, detours=tuple(map(gated, router.detours))
        )

    def _hold_back(self, watch: Watch, call: Call) -> None:
        watch.inner[call.key] = None
        if watch.captured is not None:
            self._watch = None
            on_cpu = frozenset(place for place, tensor in call.operands.items() if tensor.is_cpu)
            watch.captured.append(replace(call.mapped(snapshot), on_cpu=on_cpu))
            self._watch = watch
