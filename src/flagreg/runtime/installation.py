"""One manifest's patches and registrations: all of them in place, or none."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from flagreg import plan as planning
from flagreg.errors import ActivationError
from flagreg.manifest.models import Manifest
from flagreg.manifest.patches import Phase
from flagreg.plan import Plan, Route
from flagreg.provenance.location import locate
from flagreg.runtime import dispatcher, gems, predicates, shortcuts, snapshot, vendored
from flagreg.runtime.changes import Changes
from flagreg.runtime.patches import IMPLEMENTATIONS, Context
from flagreg.runtime.router import Router, Tally
from flagreg.runtime.stack import Stack

if TYPE_CHECKING:
    from flagreg.runtime.fast_launch import Cache


class Installation:
    """It can be installed and removed many times, and keeps its tallies."""

    plan: Plan
    interposer: ClassVar["Callable[[Installation, Router], Router] | None"] = None
    """Set in a program under diagnose or tune, where it also sees the program's own activations."""

    def __init__(self, manifest: Manifest, stack: Stack, *, record: bool) -> None:
        self.manifest, self.stack, self.record = manifest, stack, record
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.patches: dict[str, tuple[str, ...]] = {}
        self.warning: str | None = None
        self._context = Context(stack.device)
        self._vendored = vendored.Registry()
        self._registered: dict[str, list[str]] = {}
        self._undo = ExitStack()

    def same_as(self, other: "Installation") -> bool:
        def identity(of: Installation) -> tuple[object, ...]:
            manifest = of.manifest
            texts = [source.text for source in manifest.sources]
            kernels = [(locate(kernel), kernel.spec) for kernel in manifest.kernels]
            return texts, manifest.provider, len(manifest.exclusions), kernels, of.stack, of.record

        return identity(self) == identity(other)

    def install(self) -> None:
        try:
            self.import_gems()
            self._patch("after-import")
            if self._vendored.manifest is None:
                self._vendored = vendored.Registry.of(self.manifest, self.stack)
            self._undo.callback(self._vendored.leave)
            self._vendored.enter()
            self._register()
            if problems := self.audit():
                raise ActivationError(f"the dispatcher does not match the plan: {problems[0]}")
        except BaseException:
            self.remove()
            raise

    @property
    def launches(self) -> "Cache | None":
        return self._context.launches

    def remove(self) -> None:
        self._undo.close()

    def import_gems(self) -> None:
        """The first step of `install`, after which FlagGems' table can be read."""
        self._context, changes = Context(self.stack.device), Changes()
        self._undo.callback(changes.undo)
        self.stack.before_import(changes)
        self._patch("before-import")
        gems.load(self.manifest.provider)
        self.warning = self.stack.after_import()

    def _patch(self, phase: Phase) -> None:
        for entry in planning.applicable_patches(self.manifest, snapshot.versions()):
            if entry.spec.phase == phase:
                changes = Changes()
                self._undo.callback(changes.undo)
                try:
                    apply = IMPLEMENTATIONS[type(entry.spec)]
                    self._context.changes = changes
                    apply(entry.spec, self._context)
                except ActivationError as error:
                    where = f"patch `{entry.spec.name}` ({entry.origin})"
                    raise ActivationError(f"{where}: {error}") from error
                self.patches[entry.label] = tuple(changes.log)

    def _register(self) -> None:
        dispatch_key, rows = self.stack.device.dispatch_key, gems.rows()
        inventory = snapshot.take(self.manifest.provider.backend, rows)
        ops = [dispatcher.op(key) for key in rows if key in inventory.aten]
        if any(str(gems.root()) in op.owner(dispatch_key) for op in ops):
            raise ActivationError(
                "flag_gems.enable() or use_gems() is in effect, so excluded ops would still reach "
                "FlagGems; remove that call"
            )
        host_kernels = {op.key for op in ops if op.has_kernel(dispatch_key)}
        self.plan = planning.build(self.manifest, inventory, host_kernels)
        routed = {key: route for key, route in self.plan.routes.items() if route.routed}
        routers = {key: self._router(route, rows[key]) for key, route in routed.items()}
        for key, tables in self.plan.vendored.items():
            kernels = [self._vendored.kernels[table.path[1]][table.name] for table in tables]
            router = routers.get(key) or Router(dispatcher.op(key), None, self.tallies[key])
            routers[key] = replace(router, vendored=tuple(shortcuts.to(k, key) for k in kernels))
        if interpose := Installation.interposer:
            routers = {key: interpose(self, router) for key, router in routers.items()}
        entries = {
            key: list(
                router.entries(dispatch_key, routed[key].row.extra_keys if key in routed else ())
            )
            for key, router in routers.items()
        }
        self._registered = {key: [entry[0] for entry in found] for key, found in entries.items()}
        registrations = dispatcher.Registrations()
        self._undo.callback(registrations.close)
        for key, found in entries.items():
            for at, function, with_keyset in found:
                registrations.add(dispatcher.op(key), at, function, with_keyset=with_keyset)

    def _router(self, route: Route, row: gems.LiveRow) -> Router:
        context, op, kernel = self._context, dispatcher.op(route.key), row.function
        for wrap in context.wrappers:
            kernel = wrap(op, kernel)
        conditions = [
            (f"excluded ({entry.label}) when {when}", when)
            for entry in route.exclusions
            if (when := entry.spec.when)
        ]
        return Router(
            op=op,
            kernel=kernel,
            excluded=predicates.matcher(conditions, op, context.host) if conditions else None,
            detours=tuple(detour for make in context.detours if (detour := make(op))),
            fault_messages=context.device.fault_messages,
            fall_back=self.manifest.provider.on_error == "fall-back",
            record=self.record,
            tally=self.tallies[route.key],
        )

    def audit(self) -> list[str]:
        """Each way in which the dispatcher differs from the plan."""
        problems, flag_gems = [], str(gems.root())
        for key in dict.fromkeys([*self.plan.routes, *self.plan.vendored]):
            if key not in self.plan.inventory.aten:
                continue
            route = self.plan.routes.get(key)
            status = route.status if route else "routed to a vendored kernel"
            expected = key in self.plan.vendored or bool(route and route.routed)
            for dispatch_key in self._registered.get(key, [self.stack.device.dispatch_key]):
                owner = dispatcher.op(key).owner(dispatch_key)
                if dispatcher.is_ours(owner) != expected or flag_gems in owner:
                    problems.append(f"{key} is {status}, but on {dispatch_key} has {owner}")
        return problems
