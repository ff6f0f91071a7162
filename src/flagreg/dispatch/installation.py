"""Puts one manifest's patches and registrations in place: all of them, or none."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from flagreg.aten.names import family
from flagreg.compat import deprecations, ops, registration, torch_runtime, tuners
from flagreg.compat.changes import Changes
from flagreg.device import patches, random_keys, warm_cache
from flagreg.device.accelerator import Accelerator
from flagreg.device.patches import tuning
from flagreg.dispatch import (
    accounting,
    actions,
    borrowed,
    device_numbers,
    native,
    training,  # noqa: F401  (it defines the ops that `vendored` calls)
    vendored,
)
from flagreg.dispatch.actions import Action
from flagreg.dispatch.actions.fast_launch import FastLaunch
from flagreg.dispatch.checks import Checks, faults, reporting
from flagreg.dispatch.compiling import Generation
from flagreg.dispatch.observer import Observer
from flagreg.dispatch.replay.cache import ReplayCache
from flagreg.dispatch.router import Registration, Router
from flagreg.dispatch.usage import Usage
from flagreg.dispatch.vendored import Registry
from flagreg.errors import ActivationError, UnreviewedError
from flagreg.manifest.models import Manifest
from flagreg.manifest.patches import ActionPatch, Phase
from flagreg.provenance.location import locate
from flagreg.providers import snapshot
from flagreg.rules import precautions
from flagreg.rules.rule import Rule
from flagreg.rules.table import RuleTable, applicable_patches, build_table


class Installation:
    """A manifest's patches and registrations. It keeps its counts when it is installed again."""

    table: RuleTable
    find_observer: ClassVar["Callable[[Installation], Observer | None] | None"] = None
    """Set in a program under diagnose or tune, so that they see its own activations too."""

    def __init__(
        self,
        manifest: Manifest,
        accelerator: Accelerator,
        *,
        record: bool = False,
        observer: Observer | None = None,
    ) -> None:
        self.manifest, self.accelerator, self.provider = manifest, accelerator, accelerator.provider
        self.usage = Usage(accelerator, record=record)
        self.patches: dict[str, tuple[str, ...]] = {}
        self.actions: dict[tuple[str, Any], Action] = {}
        """By name and manifest entry."""
        self.warning: str | None = None
        self._observer, self._vendored = observer, Registry()
        self._registered: dict[str, list[str]] = {}
        self._undo, self._unregister = ExitStack(), ExitStack()
        self._left_out: set[str] | None = None
        """The ops that the program had refused when the kernels were registered, while they are."""
        self._routing = threading.RLock()

    def same_as(self, other: object) -> bool:
        """Whether the two would have the same effect, and describe it in the same words."""

        def identity(of: Installation) -> tuple[object, ...]:
            manifest = of.manifest
            return (
                (manifest.name, manifest.device, manifest.provider, manifest.is_guarded),
                [
                    (e.spec, e.origin, e.generic_only, [drop.spec for drop in e.drops])
                    for e in manifest.entries
                ],
                [(kernel.path, kernel.spec, locate(kernel)) for kernel in manifest.kernels],
                [(kernel.path, kernel.spec, locate(kernel)) for kernel in manifest.aten_kernels],
                [(workspace.path, workspace.spec) for workspace in manifest.workspaces],
                manifest.lock and manifest.lock.releases,
                (of.accelerator.describe(), of.usage.record),
            )

        return isinstance(other, Installation) and identity(self) == identity(other)

    def install(self) -> None:
        if why := self.accelerator.no_compiler:
            raise ActivationError(f"no kernel can run, since {why}")
        try:
            self.accelerator.count_stand_ins(self.usage.calls, self._undoable())
            self.accelerator.offer_collectives(self._undoable())
            self.load_provider()
            self.warning = self.accelerator.check_stack()
            torch_runtime.let_checkpoints_save_generators(self.accelerator.host, self._undoable())
            if self._vendored.manifest is None:
                self._vendored = Registry.of(self.manifest, self.accelerator)
            sees_errors = self._observer and self._observer.sees_errors
            self._context = actions.Context(
                self.accelerator,
                self.provider.kernels(),
                self._vendored,
                self.usage,
                {kernel.name: kernel for kernel in self.manifest.aten_kernels},
                Checks(self.accelerator, enabled=self.manifest.is_guarded),
                is_guarded=self.manifest.is_guarded,
                falls_back=self.manifest.provider.on_error == "fall-back" and not sees_errors,
            )
            tuners.install(changes := self._undoable())
            self.provider.guard_launch_caches(changes)
            if warmed := self.accelerator.warmed:
                tuning.use(changes, warmed.choices, always=False)
            self._patch("after-import")
            if self.manifest.is_guarded:
                reporting.after_waits(self.accelerator.host, self._undoable())
            random_keys.follow_graphs(self.accelerator, self._undoable())
            self._undo.callback(self._vendored.leave)
            self._vendored.enter()
            self.provider.take_over(self._undoable(), self._follow_program)
            self._survey()
            self._undo.callback(self._withdraw)
            self._register()
            self.generation = Generation(self.table, self.accelerator, self._tool)
            self.generation.install(self.usage, self._undoable())
            if problems := self.audit():
                raise ActivationError(f"the dispatcher does not match the plan: {problems[0]}")
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._undo.close()

    def raise_bad_value(self) -> None:
        """Raises one that a kernel was given, if nothing has waited for it since."""
        faults.raise_last()

    @property
    def fast_launch(self) -> FastLaunch | None:
        return next((a for a in self.actions.values() if isinstance(a, FastLaunch)), None)

    @property
    def replay_cache(self) -> ReplayCache | None:
        """That of the `fast-launch` patch, if calls take the compiled route."""
        return self.fast_launch.cache if self.fast_launch else None

    def unreviewed_notice(self) -> str | None:
        if not self.table.unreviewed:
            return None
        number, simulate = len(self.table.unreviewed), self.accelerator.is_simulated
        return precautions.notice(self.manifest, number, simulate=simulate)

    def load_provider(self) -> None:
        """The first step of `install`, after which the provider's kernels can be listed."""
        self.actions = {}
        self.accelerator.before_import(self._undoable())
        self._patch("before-import")
        self.accelerator.warmed = warm_cache.start(self.accelerator, self._undoable())
        deprecations.silence(self._undoable(), self.provider.owns_warning)
        self.provider.load()
        self.accelerator.after_import()

    def _undoable(self) -> Changes:
        self._undo.callback((changes := Changes()).undo)
        return changes

    def _patch(self, phase: Phase) -> None:
        for entry in applicable_patches(self.manifest, self.provider.versions()):
            if (spec := entry.spec).phase != phase:
                continue
            changes = self._undoable()
            try:
                if isinstance(spec, ActionPatch):
                    self._action(spec.name, entry).install(changes)
                    changes.note(f"every routed op: {spec.effect}")
                else:
                    patches.apply(spec, self.accelerator, changes)
            except ActivationError as error:
                raise ActivationError(f"patch `{spec.name}` ({entry.origin}): {error}") from error
            self.patches[entry.label] = tuple(changes.log)

    def _action(self, name: str, entry: Any) -> Action:
        if (name, entry) not in self.actions:
            self.actions[name, entry] = actions.create(name, self._context, entry)
        return self.actions[name, entry]

    def _survey(self) -> None:
        """Finds the tool that is watching, and what is installed."""
        find = Installation.find_observer
        self._tool = tool = self._observer or (find(self) if find else None)
        policy = self.manifest.without_fall_back() if tool and tool.sees_errors else self.manifest
        self._policy = replace(policy, is_under_review=bool(tool and tool.sees_excluded_ops))
        self._inventory = snapshot.live(self.provider, self._context.kernels, policy)

    def _follow_program(self) -> None:
        """Registers afresh, if the program has asked the provider for another set of ops."""
        with self._routing:
            if self._left_out not in (None, self._refused()):
                self._withdraw()
                self._register()

    def _refused(self) -> set[str]:
        usable = {key for key, kernel in self._context.kernels.items() if not kernel.unused}
        return self.provider.left_out() & usable

    def _withdraw(self) -> None:
        with self._routing:
            self._left_out = None
            self._unregister.close()

    def _register(self) -> None:
        self._left_out, tool = self._refused(), self._tool
        backend = self.accelerator.device.dispatch_key
        lent = borrowed.find(self.provider, self._context.kernels, backend)
        self.table = self._build_table(self._left_out, lent)
        if self._policy.provider.unreviewed == "error" and (notice := self.unreviewed_notice()):
            raise UnreviewedError(notice)
        observers = [each for each in (self.usage if self.usage.record else None, tool) if each]

        def action(rule: Rule) -> Action:
            return self._action(rule.action, rule.entry)

        routes = self.table.all_routes.values()
        if self.fast_launch and all(observer.tests_replay for observer in observers):
            self._unregister.callback((changes := Changes()).undo)
            self.fast_launch.start(changes)
        repaired, replay = {family(r.key) for r in routes if r.repairs}, self.replay_cache
        router = Router(self._context, action, observers, repaired, replay, lent)
        wanted = {r.key: list(router.registrations(r)) for r in routes if router.is_needed(r)}
        find_others = accounting.computing_ops if self.usage.record else device_numbers.affected
        reading = reporting.reading_ops(backend, wanted) if self.manifest.is_guarded else []
        for op in (*find_others(backend), *reading):
            if op.key not in wanted:
                wanted[op.key] = [router.without_rules(op)]
        wanted |= {op.key: [router.reporting(op, r) for r in wanted[op.key]] for op in reading}
        self._registered = {key: [r.dispatch_key for r in found] for key, found in wanted.items()}
        self._add([(ops.op(key), found) for key, found in wanted.items()])
        if replay:
            custom = self._vendored.replayable_ops() + vendored.custom_ops(self.table)
            self._add([(op, list(router.replaying(op, run))) for op, run in custom])

    def _add(self, wanted: list[tuple[ops.Op, list[Registration]]]) -> None:
        by_namespace: dict[str, registration.Registrations] = {}
        for op, found in wanted:
            if (name := op.overload.namespace) not in by_namespace:
                by_namespace[name] = registration.Registrations(name)
                self._unregister.callback(by_namespace[name].close)
            for at, kernel, with_keyset, route in found:
                by_namespace[name].add(op, at, kernel, with_keyset=with_keyset, route=route)

    def _build_table(self, left_out: set[str], lent: frozenset[str]) -> RuleTable:
        backend, inventory = self.accelerator.device.dispatch_key, self._inventory
        known = [ops.op(key) for key in self._context.kernels if key in inventory.aten]
        if any(str(self.provider.root) in op.owner(backend) for op in known):
            raise ActivationError(self.provider.already_registered())
        host_kernels = {op.key for op in ops.registered_at(backend)} - lent

        def on_device(key: str) -> bool:
            return key not in lent and native.has_kernel(key, backend)

        table = build_table(
            self._policy, inventory, host_kernels, on_device=on_device, left_out=left_out
        )
        return native.without_needless_repairs(table, backend)

    def audit(self) -> list[str]:
        """Each way in which the dispatcher differs from the rule table."""
        problems, provider = [], str(self.provider.root)
        for key, route in self.table.all_routes.items():
            if key not in self.table.inventory.aten:
                continue
            status = route.status if key in self.table.routes else "routed or supplied"
            for at in self._registered.get(key, [self.accelerator.device.dispatch_key]):
                owner = ops.op(key).owner(at)
                if registration.is_ours(owner) != (key in self._registered) or provider in owner:
                    problems.append(f"{key} is {status}, but on {at} has {owner}")
        return problems
