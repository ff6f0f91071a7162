"""Tries a rule's repairs in order."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from flagreg.aten.names import family
from flagreg.cache import Cache
from flagreg.compat import ops, triton_hooks
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch import evaluator, recovery, scalars, signature
from flagreg.dispatch.observer import Observer, Target
from flagreg.dispatch.repairs import results
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.cast import cast
from flagreg.dispatch.repairs.decompose import decompose
from flagreg.dispatch.repairs.kernel import VendoredOp
from flagreg.dispatch.repairs.normalise import normalise
from flagreg.dispatch.repairs.prediction import Declined, predict
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.traits import Trait, traits
from flagreg.errors import FlagregWarning
from flagreg.rules.repairs import Repair
from flagreg.rules.rule import Rule
from flagreg.text import one_line

if TYPE_CHECKING:
    from flagreg.dispatch.actions import Context


class _Thread(threading.local):
    pending: frozenset[object] = frozenset()
    """The repairs that are running, and the families that have been given to a previous kernel."""


_thread = _Thread()


@contextmanager
def _pending(what: object) -> Iterator[None]:
    before = _thread.pending
    _thread.pending = before | {what}
    try:
        yield
    finally:
        _thread.pending = before


def unrepaired(key: str, previous: Step) -> Step:
    """Keeps a structured op's previous kernel from being repaired when it calls the `out=` form."""

    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        with _pending(family(key)):
            return previous(keyset, args, kwargs)

    return run


class Repairer:
    """Repairs the calls of one op."""

    def __init__(
        self,
        context: "Context",
        target: Target,
        kernel: Step | None = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        """`kernel` gets normalised calls. It is the provider's, as observers see it."""
        self._context, self._op, self._route = context, target.op, target.route
        self._kernel, self._family = kernel, family(target.op.key)
        self._listeners = [partial(observer.repaired, target) for observer in observers]
        self._uncompilable: dict[Repair, Cache[signature.Key, None]] = {}
        self._kernels: dict[Repair, VendoredOp] = {}
        self._matchers: dict[tuple[Rule, ...], Callable[[Args, Kwargs], Rule | None]] = {}

    @cached_property
    def _has_wide_number(self) -> Callable[[Args, Kwargs], bool]:
        return scalars.TESTS["wide-scalar"](self._op)

    def before(self, rule: Rule, last: Step) -> Step:
        """Returns what tries a rule's repairs, and gives `last` the calls that they all decline."""

        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            try:
                return self.repair(rule, keyset, args, kwargs)
            except Declined:
                pass  # outside the handler, so that an error reads as it would without us
            tracing.refuse()
            return last(keyset, args, kwargs)

        return self._context.checks.settling(self._op, run)

    def repair(self, rule: Rule, keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        """Raises `Declined` unless one of a rule's repairs takes the call."""
        overhead = self._context.usage.calls.overhead
        values = self._op.bind(args, kwargs)
        if Trait.MISREADS_NEGATIVE_DIMS in traits(self._op) and (dims := values.get("dim")):
            rank = values["self"].ndim
            values["dim"] = [dim + rank if -rank <= dim < 0 else dim for dim in dims]
        call = Call(self._op, values, overhead, keyset)
        for repair in self._route.repairs.get(rule, ()):
            # A remedy that leads back to its own op goes on to the next, and so cannot loop.
            running = self._op.key, rule if repair.remedy.name == "normalise" else repair
            if running in _thread.pending or self._family in _thread.pending:
                tracing.refuse(at_any_depth=True)  # a replay has nothing pending
                continue
            try:
                with _pending(running):
                    result = self._apply(repair, rule, keyset, call)
            except Declined:
                continue
            for listener in self._listeners:
                listener(repair.remedy)
            return result
        raise Declined

    def _apply(self, repair: Repair, rule: Rule, keyset: Any, call: Call) -> Any:
        remedy, op = repair.remedy, ops.op(repair.key)
        if op is not call.op and self._has_wide_number(*call.op.unbind(call.values)):
            predict(call.op, call.values)  # a Scalar form may refuse what its sibling would round
        checks = self._context.checks
        if Trait.ELEMENTWISE in traits(call.op) and checks.applies(call.op):
            results.refuse_overlap(call.op, call.values)  # a checked copy would no longer overlap
        if (
            remedy.name == "kernel"
            and self._context.aten_kernels[remedy.kernel].spec.stays_in_bounds
        ):
            return checks.around(
                call.op,
                call.values,
                lambda safe: self._run_vendored(repair, replace(call, values=safe)),
            )
        if remedy.name in ("kernel", "decompose"):  # the others lead to a kernel that is checked
            call = replace(call, values=checks.sanitised(call.op, call.values))
        if remedy.name == "kernel":
            return self._run_vendored(repair, call)
        if remedy.name == "cast":
            return cast(call, dict(remedy.casts))
        if remedy.name == "decompose":
            return call.as_sibling(op, decompose)
        if op is not call.op:
            return call.as_sibling(op, _dispatch)
        if self._kernel is None:
            raise Declined("the provider's kernel cannot take it")
        keys = evaluator.causes(rule.condition, op, *op.unbind(call.values))
        return normalise(call, keys, partial(self._route_on, self._kernel, rule, keyset))

    def _route_on(self, kernel: Step, own: Rule, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Routes a normalised call again, skipping the outright exclusions that normalised it."""
        pending, key = _thread.pending, self._op.key
        rules = tuple(r for r in self._route.diversions if r.condition or (key, r) not in pending)
        if rules not in self._matchers:
            cases = [(rule.condition, rule) for rule in rules]
            self._matchers[rules] = evaluator.first_match(
                cases, self._op, self._context.accelerator
            )
        if (rule := self._matchers[rules](args, kwargs)) is None:
            return kernel(keyset, args, kwargs)
        if rule is own:
            raise Declined("it still meets the condition")
        with self._context.usage.calls.because(self._op, rule):
            return self.repair(rule, keyset, args, kwargs)

    def _run_vendored(self, repair: Repair, call: Call) -> Any:
        context, refused = self._context, self._uncompilable.get(repair)
        if refused and signature.for_compiler((), call.values) in refused:
            raise Declined("it does not compile")
        if not (declared := context.aten_kernels[repair.remedy.kernel]).spec.replayable:
            tracing.refuse()
        if repair not in self._kernels:
            self._kernels[repair] = VendoredOp(declared, ops.op(repair.key), context.accelerator)
        try:
            with context.usage.calls.counting(call.op, "device", "vendored", call.values):
                return self._kernels[repair].run(call)
        except Declined:
            raise
        except Exception as error:
            is_refused = any(map(triton_hooks.is_compile_error, recovery.causes(error)))
            if not (is_refused and self._context.falls_back):
                raise
            cause = one_line(f"{type(error).__name__}: {error}", 200)
        self._uncompilable.setdefault(repair, Cache())[signature.for_compiler((), call.values)] = (
            None
        )
        if refused is None:
            message = f"{call.op.key} fell back, because {repair.remedy} does not compile: {cause}"
            warnings.warn(message, FlagregWarning, stacklevel=2)
        raise Declined(cause)


def _dispatch(call: Call) -> Any:
    args, kwargs = call.op.unbind(call.values)
    return call.op.dispatch(*args, **kwargs)
