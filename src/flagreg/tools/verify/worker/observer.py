"""Decides, for each trial, which ops reach the provider's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch

from flagreg.compat import ops
from flagreg.compat.ops import Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch import evaluator
from flagreg.dispatch.actions.fast_launch import FastLaunch
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.manifest.models import Manifest
from flagreg.rules.rule import PREVIOUS_KERNEL, PROVIDER_KERNEL, ExclusionRule, Rule
from flagreg.testing.calls import Call, snapshot
from flagreg.testing.proposals.facts import meets
from flagreg.testing.proposals.vocabulary import Candidates
from flagreg.tools.verify.worker.guards import AllocationGuards

Mode = Literal["alone", "together", "forced"]
"""The op's kernel with every other op on the reference; the whole manifest; or as `alone`, but
whatever the manifest excludes."""


@dataclass
class Observation:
    """What happened during one call."""

    key: str
    mode: Mode
    ran: set[str] = field(default_factory=set)
    """The ops that reached their kernel."""
    patched: bool = False
    """Whether a patch took the call."""
    inner: dict[str, None] = field(default_factory=dict)
    """The ops that went to the reference, and that the manifest would have given the provider."""
    captured: list[Call] | None = None
    guards: AllocationGuards | None = None


class TrialObserver(Observer):
    """Installs a manifest. Outside a trial, every op runs on its previous kernel."""

    sees_errors = sees_excluded_ops = True

    def __init__(self, manifest: Manifest, accelerator: Accelerator, index: int) -> None:
        self.manifest, self.accelerator, self.host = manifest, accelerator, accelerator.host
        self.candidates: Candidates = {}
        self._current: Observation | None = None
        self._test = cache(lambda key, *found: evaluator.any_of(found, ops.op(key), accelerator))
        self.device = torch.device(accelerator.device.name, index % self.host.device_count())
        self.host.set_device(self.device.index)
        installation = Installation(manifest.without_routes(), accelerator, observer=self)
        installation.install()
        self._installation, self.routes = installation, installation.table.routes
        self.warning = installation.warning
        caches = (a.cache for a in installation.actions.values() if isinstance(a, FastLaunch))
        self.replay_cache = next(caches, None)

    def excludes(self, call: Call) -> bool:
        own = (rule.condition for rule in self.routes[call.key].exclusions)
        return meets(call, (*own, *self.candidates.get(call.key, ())))

    @contextmanager
    def observing(self, observation: Observation) -> Iterator[None]:
        """Runs a block as a trial. A fault that the device reports late is raised here."""
        self._current = observation
        try:
            yield
        finally:
            self._current = None
        self.host.synchronize()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Runs a block within a trial on the previous kernels, and notes nothing of it."""
        current, self._current = self._current, None
        try:
            yield
        finally:
            self._current = current

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        key, is_kernel = target.op.key, rule.action == PROVIDER_KERNEL
        if rule.action == PREVIOUS_KERNEL and not isinstance(rule, ExclusionRule):
            return step

        def choose(args: ops.Args, kwargs: ops.Kwargs) -> Step:
            if (seen := self._current) is None:
                return target.previous
            is_tested = key == seen.key
            if seen.mode == "forced":
                seen.ran.update([key] * is_tested)
                return target.kernel if is_tested else target.previous
            candidates = self.candidates.get(key)
            if isinstance(rule, ExclusionRule) or (
                candidates and self._test(key, *candidates)(args, kwargs)
            ):
                return target.previous
            if is_tested or seen.mode == "together":
                seen.ran.update([key] * is_kernel)
                seen.patched |= is_tested and not is_kernel
                return step
            if is_kernel:
                self._note_inner(seen, target.op, args, kwargs)
            return target.previous

        def observed(keyset: Any, args: ops.Args, kwargs: ops.Kwargs) -> Any:
            chosen, seen = choose(args, kwargs), self._current
            is_guarded = seen and key == seen.key and chosen is not target.previous
            with (seen and is_guarded and seen.guards) or nullcontext():
                return chosen(keyset, args, kwargs)

        return observed

    def _note_inner(
        self, seen: Observation, op: ops.Op, args: ops.Args, kwargs: ops.Kwargs
    ) -> None:
        seen.inner[op.key] = None
        if seen.captured is not None:
            with self.unobserved():
                seen.captured.append(Call.bind(op, args, kwargs).mapped(snapshot))
