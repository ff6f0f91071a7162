"""Decides, for each trial, which ops reach the provider's kernels and the repairs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

import torch

from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch import evaluator, native
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.manifest.models import Manifest
from flagreg.manifest.repairs import Remedy
from flagreg.review.results.verify import Place
from flagreg.rules.rule import PREVIOUS_KERNEL, PROVIDER_KERNEL, EnvelopeRule, ExclusionRule, Rule
from flagreg.testing.calls import Call, snapshot
from flagreg.testing.proposals.facts import meets
from flagreg.testing.proposals.vocabulary import Candidates
from flagreg.tools.verify.worker.guards import AllocationGuards

Mode = Literal["alone", "together", "forced"]
"""The op's kernel with every other op on the reference; the whole manifest; or as `alone`, but
whatever the manifest excludes."""


class Diverted(Exception):
    """Ends a trial before PyTorch's own kernel can fault on an enlarged call or a bad value."""


@dataclass
class Observation:
    """What happened during one call."""

    key: str
    mode: Mode
    is_enlarged: bool = False
    has_bad_values: bool = False
    is_admitted: bool = False
    """Whether the op's kernel gets the call, if only its envelope would keep it away."""
    ran: set[str] = field(default_factory=set)
    """The ops that reached their kernel."""
    repairs: int = 0
    """The calls to the op that a repair took."""
    patched: bool = False
    """Whether a patch took the call, or with `together` any of its parts."""
    vendored: bool = False
    """Whether a repair gave it to a kernel from vendor/."""
    left: bool = False
    """Whether the manifest sends the call, or any of its parts, through the CPU."""
    inner: dict[str, None] = field(default_factory=dict)
    """The ops that went to the reference, and that the manifest would have kept from it."""
    siblings_error: Exception | None = None
    """What the reference raised for a sibling of the op."""
    captured: list[Call] | None = None
    guards: AllocationGuards | None = None


class TrialObserver(Observer):
    """Installs a manifest. Outside a trial, every op runs on its previous kernel."""

    sees_errors = sees_excluded_ops = tests_replay = True

    def __init__(self, manifest: Manifest, accelerator: Accelerator, index: int) -> None:
        self.manifest, self.accelerator, self.host = manifest, accelerator, accelerator.host
        self.candidates: Candidates = {}
        self._current: Observation | None = None
        self._is_enlarging = False
        self._test = cache(lambda key, *found: evaluator.any_of(found, ops.op(key), accelerator))
        self.device = torch.device(accelerator.device.name, index % self.host.device_count())
        self.host.set_device(self.device.index)
        self.unaided = native.unaided(accelerator.device.dispatch_key)
        installation = Installation(manifest.without_routes(), accelerator, observer=self)
        installation.install()
        self._installation, self.routes = installation, installation.table.all_routes
        self.warning, self.generation = installation.warning, installation.generation
        self.generated_launches = 0
        self.replay_cache = installation.replay_cache
        # It would serve a call that has to reach the reference.
        self._compiled = self.replay_cache and self.replay_cache.compiled
        if self._compiled:
            self._compiled.pause(1)

    def close(self) -> None:
        self._installation.remove()

    def launches_generated(self) -> None:
        self.generated_launches += 1

    def can_test(self, key: str) -> bool:
        """Whether an op has a kernel to test. A supplied one also needs one to be compared with."""
        if not (route := self.routes[key]).unusable:
            return True
        return route.is_repaired and ops.op(key).owner("CPU") != "no kernel"

    def excludes(self, call: Call) -> bool:
        own = (rule.condition for rule in self.routes[call.key].exclusions)
        return meets(call, (*own, *self.candidates.get(call.key, ())))

    @contextmanager
    def observing(self, observation: Observation, *, replaying: bool = False) -> Iterator[None]:
        """Runs a block as a trial. A fault that the device reports late is raised here."""
        self._current = observation
        try:
            with self._compiled.paused(-1) if self._compiled and replaying else nullcontext():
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

    @contextmanager
    def enlarging(self) -> Iterator[None]:
        """Routes the ops that the device lacks, whose operands are too large for the CPU."""
        self._is_enlarging = not self.accelerator.is_simulated
        try:
            yield
        finally:
            self._is_enlarging = False

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        usual = self._wrap(target, rule, step)
        if rule is not target.route.envelope:
            return usual
        kernel = self._wrap(target, target.route.kernel_path[-1], target.kernel)

        def run(keyset: Any, args: ops.Args, kwargs: ops.Kwargs) -> Any:
            is_admitted = (seen := self._current) and seen.is_admitted and seen.key == target.op.key
            return (kernel if is_admitted else usual)(keyset, args, kwargs)

        return run

    def _wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        key, is_kernel = target.op.key, rule.action == PROVIDER_KERNEL
        is_repair = rule in target.route.repairs
        is_exclusion = isinstance(rule, ExclusionRule | EnvelopeRule)
        if rule.action == PREVIOUS_KERNEL and not (is_exclusion or is_repair):
            return partial(self._unless_bad_values, key, step)
        reference = self._reference(target)
        is_lacking = not native.has_kernel(key, self.accelerator.device.dispatch_key)

        def choose(args: ops.Args, kwargs: ops.Kwargs) -> Step:
            seen = self._current
            if self._is_enlarging and is_lacking and not (seen and seen.key == key):
                return step
            if seen is None:
                return reference
            is_tested = key == seen.key
            if seen.mode == "forced":
                seen.ran.update([key] * is_tested)
                return target.kernel if is_tested else reference
            candidates = self.candidates.get(key)
            if (is_exclusion and not is_repair) or (
                candidates and self._test(key, *candidates)(args, kwargs)
            ):
                seen.left |= self.unaided.get(key) == "cpu"
                return reference
            seen.left |= not (is_kernel or is_repair)
            if is_tested or seen.mode == "together":
                seen.ran.update([key] * is_kernel)
                seen.repairs += is_tested and is_repair
                seen.patched |= not (is_kernel or is_repair)
                return step
            if is_kernel or is_repair:
                self._note_inner(seen, target.op, args, kwargs)
            return reference

        def observed(keyset: Any, args: ops.Args, kwargs: ops.Kwargs) -> Any:
            chosen, seen = choose(args, kwargs), self._current
            is_sibling = seen and chosen is reference and key in ops.siblings(seen.key)
            if seen and is_sibling and seen.is_enlarged and seen.repairs:
                raise Diverted
            is_guarded = seen and key == seen.key and chosen is not reference
            if not (is_guarded and (is_kernel or is_repair or (seen and seen.mode == "forced"))):
                chosen = partial(self._unless_bad_values, key, chosen)
            try:
                with (seen and is_guarded and seen.guards) or nullcontext():
                    return chosen(keyset, args, kwargs)
            except Exception as error:
                if seen and is_sibling:
                    seen.siblings_error = error
                raise

        return observed

    def _unless_bad_values(self, key: str, step: Step, /, *call: Any) -> Any:
        if (seen := self._current) and seen.has_bad_values and key == seen.key:
            raise Diverted
        return step(*call)

    def wrap_unrepaired(self, target: Target, step: Step) -> Step:
        reference = self._reference(target)

        def declined(keyset: Any, args: ops.Args, kwargs: ops.Kwargs) -> Any:
            if seen := self._current:
                seen.left |= self.unaided.get(target.op.key) == "cpu"
                if self._is_enlarging and seen.left:
                    raise Diverted
            if seen and seen.key == target.op.key:
                seen.repairs -= 1
                if seen.is_enlarged or seen.has_bad_values:
                    raise Diverted
            return reference(keyset, args, kwargs)

        return declined

    def repaired(self, target: Target, remedy: Remedy) -> None:
        if (seen := self._current) and seen.key == target.op.key:
            seen.vendored |= remedy.name == "kernel"

    def place(self, seen: Observation) -> Place | None:
        """Where a call ran. That of a composite op is unknown if no rule saw any of its parts."""
        if seen.left:
            return "cpu"
        if seen.repairs > 0:
            return "vendored" if seen.vendored else "repaired"
        if seen.key in seen.ran:
            return "flaggems"
        unaided = self.unaided.get(seen.key, "composite")
        if unaided != "composite":
            return unaided
        return "repaired" if seen.inner or seen.mode == "together" else None

    def _reference(self, target: Target) -> Step:
        """The previous kernel, or the CPU for a repaired op that the device has no true one for."""
        if not target.route.repairs:
            return target.previous
        # The composite that stands in for a norm's kernel promotes dtypes as no real one does.
        op, backend = target.op, self.accelerator.device.dispatch_key
        has_both = op.has_kernel("CPU") and op.has_kernel("CompositeExplicitAutograd")
        is_approximate = has_both and "_norm" in op.key and not op.has_kernel(backend)

        def run(keyset: Any, args: ops.Args, kwargs: ops.Kwargs) -> Any:
            # Under a mode, such as the guards, a host's Python fallback would call the router.
            with torch_runtime.outside_modes():
                if not is_approximate or self.accelerator.is_capturing():
                    with suppress(NotImplementedError):
                        return target.previous(keyset, args, kwargs)
                with self.unobserved():
                    return run_on_cpu(op, args, kwargs)

        return run

    def _note_inner(
        self, seen: Observation, op: ops.Op, args: ops.Args, kwargs: ops.Kwargs
    ) -> None:
        seen.inner[op.key] = None
        if seen.captured is not None:
            with self.unobserved():
                seen.captured.append(Call.bind(op, args, kwargs).mapped(snapshot))
