"""Turns one op's rules into the functions that the dispatcher calls."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from flagreg.aten.names import family
from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Args, Kernel, Kwargs, Op, Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch import borrowed, current_device, device_numbers, evaluator, native
from flagreg.dispatch.actions import Action, Context
from flagreg.dispatch.checks import reporting
from flagreg.dispatch.observer import Observer, Target
from flagreg.dispatch.operands import finder
from flagreg.dispatch.repairs import chain
from flagreg.dispatch.replay.cache import ReplayCache
from flagreg.rules.conditions import ALWAYS, Condition
from flagreg.rules.rule import PREVIOUS_KERNEL, VENDORED_KERNEL, Rule
from flagreg.rules.table import Route

DECOMPOSES = Rule(
    ALWAYS, PREVIOUS_KERNEL, why="a composite op decomposes under autograd, modes and subclasses"
)
"""The first rule at each key above the device's own. Its test needs the call's key set."""


class Registration(NamedTuple):
    dispatch_key: str
    kernel: Kernel
    with_keyset: bool = True
    route: Any = None
    """The compiled route that goes in front of it."""

    def call(self, keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.kernel(*[keyset] * self.with_keyset, *args, **kwargs)


def first_that_holds(
    cases: Sequence[tuple[Condition, Step]], op: Op, accelerator: Accelerator
) -> Kernel:
    """Returns a kernel that takes the key set, and runs the first case whose condition holds."""
    if not cases[0][0]:
        step = cases[0][1]
        return lambda keyset, /, *args, **kwargs: step(keyset, args, kwargs)

    select: Callable[[Args, Kwargs], Any]

    def first_select(args: Args, kwargs: Kwargs) -> Any:
        nonlocal select  # it is generated now, since a program calls few of the routed ops
        select = evaluator.first_match(cases, op, accelerator)
        return select(args, kwargs)

    select = first_select
    return lambda keyset, /, *args, **kwargs: select(args, kwargs)(keyset, args, kwargs)


@dataclass(frozen=True)
class Router:
    context: Context
    action: Callable[[Rule], Action]
    observers: Sequence[Observer]
    """The last is outermost."""
    repaired: Collection[str] = ()
    """The families in which some op has repairs."""
    replay: ReplayCache | None = None
    """What remembers where whole calls went, unless an observer has to see them."""
    borrowed: Collection[str] = ()
    """The ops for which the host has registered the provider's kernel."""

    def registrations(self, route: Route) -> Iterator[Registration]:
        """What to register for an op. Read them all first: they capture its present kernels."""
        op, backend = ops.op(route.key), self.context.accelerator.device.dispatch_key
        # Above the device's own key, a Python kernel has to note what a call has written.
        keys = (backend,) if op.mutates else (backend, f"Autograd{backend}")
        asks_stream = any(c.asks_stream for r in route.diversions for c in r.condition)
        for found in self._in_python(route):
            if self.replay and found.dispatch_key in keys:
                front = self.replay.compiled.route(op, found.dispatch_key, found.call, asks_stream)
                yield found._replace(route=front)
            else:
                yield found

    def _in_python(self, route: Route) -> Iterator[Registration]:
        op, backend = ops.op(route.key), self.context.accelerator.device.dispatch_key
        kernel = self._compile(self._target(op, route, backend))
        rules = (*route.diversions, *route.kernel_path)
        if self.observers or any(self.action(rule).calls_previous for rule in rules):
            yield Registration(backend, kernel)
        elif len(rules) == 1 and not self._is_guarded(op):
            yield Registration(backend, self.context.kernels[op.key].function, False)
        else:
            yield Registration(backend, partial(kernel, None), False)

        # A composite op gets its gradient by decomposing, which a backend kernel turns off. A row
        # that asks for the Autograd key says that its function is differentiable.
        extra_keys = route.row.extra_keys if self._reaches_kernel(route) else ()
        autograd, differentiable = f"Autograd{backend}", "Autograd" in extra_keys
        differentiable |= any(kernel.interface.routes_gradients for kernel in route.vendored)
        # One that has a derivative too keeps that, if all its calls are repaired.
        is_repaired = any(not rule.condition and rule in route.repairs for rule in route.diversions)
        has_derivative = op.has_kernel("Autograd") and is_repaired and not route.routed
        keys = [autograd] * (differentiable or (op.decomposes_at(autograd) and not has_derivative))
        for key in dict.fromkeys([*keys, *(key for key in extra_keys if key != "Autograd")]):
            target = self._target(op, route, key)
            yield Registration(key, self._guarded(target, key, differentiable=differentiable))
        if keys and not differentiable and op.takes_numbers:
            # `torch.func.grad` wraps a number in a tensor that cannot be passed to a Python kernel.
            # So the op decomposes before any transform sees it.
            decompose = partial(op.run_kernel, "CompositeImplicitAutograd")
            yield Registration(torch_runtime.TRANSFORMS_KEY, decompose, False)

    def _is_guarded(self, op: Op) -> bool:
        """Whether anything runs around the provider's kernel, whatever the manifest says."""
        accelerator = self.context.accelerator
        return accelerator.has_graphs or accelerator.has_several or self.context.checks.applies(op)

    def without_rules(self, op: Op) -> Registration:
        """Leaves the calls of an op to its own kernel, and counts them."""
        backend = self.context.accelerator.device.dispatch_key
        previous = device_numbers.previous(op, backend)
        step, front = self.context.usage.calls.previous(op, backend, previous), None
        if self.replay and not device_numbers.is_affected(op):
            step = self.replay.diverted(op, step, for_any_float=True)
            front = self.replay.compiled.route(op, backend, step, False)
        kernel = first_that_holds([(ALWAYS, step)], op, self.context.accelerator)
        return Registration(backend, kernel, route=front)

    def replaying(self, op: Op, function: Kernel) -> Iterator[Registration]:
        """Gives a custom op's calls straight to its function and replays them, unless watched."""
        backend = self.context.accelerator.device.dispatch_key
        assert self.replay is not None

        def plain(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            return function(*args, **kwargs)

        for key in (backend, f"Autograd{backend}"):
            step = self._replayed_unless_watched(op, plain, op.previous(key))
            kernel = first_that_holds([(ALWAYS, step)], op, self.context.accelerator)
            yield Registration(key, kernel, route=self.replay.compiled.route(op, key, step, True))

    def reporting(self, op: Op, found: Registration) -> Registration:
        """Makes a call that reads the device raise the bad value that a kernel has noted."""
        kernel = reporting.after_reads(op, found.kernel, self.replay, with_keyset=found.with_keyset)
        return found._replace(kernel=kernel)

    def is_needed(self, route: Route) -> bool:
        """Whether an op gets a registration. One that is excluded outright costs nothing."""
        if self._reaches_kernel(route) or route.vendored or route.is_repaired:
            return True
        if route.key in self.borrowed:
            return True
        if route.status != "excluded" or route.unusable:
            return False
        # Its calls have to be counted with their reason, or kept from a repaired `out=` form.
        op, backend = ops.op(route.key), self.context.accelerator.device.dispatch_key
        is_counted = self.context.usage.record and not op.decomposes_at(f"Autograd{backend}")
        return is_counted or self._has_repaired_form(op)

    def _has_repaired_form(self, op: Op) -> bool:
        is_own = op.has_kernel(self.context.accelerator.device.dispatch_key)
        return family(op.key) in self.repaired and native.runs_as_out_form(op) and not is_own

    def _reaches_kernel(self, route: Route) -> bool:
        sees_all = any(observer.sees_excluded_ops for observer in self.observers)
        return route.routed or (sees_all and not route.unusable)

    def _target(self, op: Op, route: Route, dispatch_key: str) -> Target:
        accelerator, calls = self.context.accelerator, self.context.usage.calls
        if dispatch_key != accelerator.device.dispatch_key:
            previous = device_numbers.previous(op, dispatch_key)
        elif op.key in self.borrowed:
            previous = borrowed.previous(op, calls)
        else:
            previous = calls.previous(op, dispatch_key, device_numbers.previous(op, dispatch_key))
        if self._has_repaired_form(op):
            previous = chain.unrepaired(op.key, previous)
        target = Target(op, route, previous, kernel=previous)
        for rule in reversed(route.kernel_path):
            target = replace(target, kernel=self.action(rule).build(target) or target.kernel)
        if route.kernel_path and accelerator.has_several:
            return replace(target, kernel=current_device.guarded(op, target.kernel, accelerator))
        return target

    def _compile(self, target: Target) -> Kernel:
        route = target.route
        steps = [(rule, self.action(rule).build(target)) for rule in route.diversions]
        if route.is_repaired:
            steps = [(rule, step and self._repaired(target, rule, step)) for rule, step in steps]
        steps = [(rule, step and self._remembered(target, rule, step)) for rule, step in steps]
        if self._reaches_kernel(route):
            steps.append((route.kernel_path[-1], target.kernel))
        cases = [
            (rule.condition, self._observed(target, rule, step)) for rule, step in steps if step
        ]
        return first_that_holds(cases, target.op, self.context.accelerator)

    def _repaired(self, target: Target, rule: Rule, step: Step) -> Step:
        if rule not in target.route.repairs:
            return step
        for observer in self.observers:
            step = observer.wrap_unrepaired(target, step)
        path = target.route.kernel_path
        kernel = self._observed(target, path[-1], target.kernel) if path else None
        return chain.Repairer(self.context, target, kernel, self.observers).before(rule, step)

    def _remembered(self, target: Target, rule: Rule, step: Step) -> Step:
        """Caches the routing decision for a diverted call's signature."""
        op, rules = target.op, (DECOMPOSES, *target.route.diversions)
        if not self.replay:
            return step
        kernel: Any = rule.entry if rule.action == VENDORED_KERNEL else None
        is_replayable = kernel and kernel.spec.replayable and not kernel.interface.routes_gradients
        # Attention is tagged as random. Its kernel draws through an op, which a trace refuses.
        if rule in target.route.repairs and self._repairs_gradients(target.route):
            return self._replayed_unless_watched(op, step, step)
        if is_replayable or rule in target.route.repairs:
            return self.replay.wrap(op, step)
        is_stock = not (self._has_repaired_form(op) or device_numbers.is_affected(op))
        if not (step is target.previous and is_stock) or op.key in self.borrowed:
            return self.replay.left_to_python(op, step)
        # Another float may meet an earlier rule, which matters only if that sends it elsewhere.
        earlier = rules[: rules.index(rule)]
        rivals = (r for r in earlier if r.action != PREVIOUS_KERNEL or r in target.route.repairs)
        clauses = (clause for each in (*rivals, rule) for clause in each.condition)
        reads_floats = any(clause.reads_numbers for clause in clauses)
        return self.replay.diverted(op, step, for_any_float=not reads_floats)

    def _repairs_gradients(self, route: Route) -> bool:
        """Whether an op's repairs are all kernels that autograd and modes can see through."""
        found = [repair.remedy.kernel for each in route.repairs.values() for repair in each]
        kernels = self.context.aten_kernels
        return bool(found) and all(name and kernels[name].spec.differentiable for name in found)

    def _replayed_unless_watched(self, op: Op, plain: Step, watched: Step) -> Step:
        """A replay would hide a call from autograd and from modes."""
        assert self.replay is not None
        backend, operands = self.context.accelerator.device.dispatch_key, finder(op.arguments)
        steps = self.replay.wrap(op, plain), self.replay.left_to_python(op, watched)

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            is_watched = torch_runtime.is_watched(backend, keyset, operands(args, kwargs))
            return steps[is_watched](keyset, args, kwargs)

        return run

    def _repairs_alone(self, target: Target) -> Step:
        """Routes a call as if no [kernel.*.route] were ahead of its repairs."""
        rules = tuple(rule for rule in target.route.diversions if rule.action != VENDORED_KERNEL)
        kernel = self._compile(replace(target, route=replace(target.route, diversions=rules)))
        return lambda keyset, args, kwargs: kernel(keyset, *args, **kwargs)

    def _observed(self, target: Target, rule: Rule, step: Step) -> Step:
        for observer in self.observers:
            step = observer.wrap(target, rule, step)
        return step

    def _guarded(self, target: Target, key: str, *, differentiable: bool) -> Kernel:
        """Routes calls at a key above the device's own, unless that would skip something below.

        Modes, transforms and subclasses lie below, and so may autograd. A key such as Conjugate is
        reached by other devices' tensors too.
        """
        backend = self.context.accelerator.device.dispatch_key
        routed, previous = self._compile(target), target.previous
        decompose = self._observed(
            target, DECOMPOSES, self._remembered(target, DECOMPOSES, previous)
        )
        if self._repairs_gradients(target.route) and not self._reaches_kernel(target.route):
            decompose = self._repairs_alone(target)
        device, is_plain = (
            getattr(torch.DispatchKey, backend),
            torch_runtime.plain_call_test(backend, key),
        )
        skips_autograd = not differentiable and torch_runtime.precedes_autograd(backend, key)
        is_shared = not key.endswith(backend)
        operands, written = finder(target.op.arguments), finder(target.op.written)

        def guarded(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_shared and not keyset.has(device):
                return previous(keyset, args, kwargs)
            if not is_plain(keyset) or (
                skips_autograd and torch_runtime.needs_gradient(operands(args, kwargs))
            ):
                return decompose(keyset, args, kwargs)
            result = routed(keyset, *args, **kwargs)
            if skips_autograd:
                torch.autograd.graph.increment_version(written(args, kwargs))
            return result

        return guarded
