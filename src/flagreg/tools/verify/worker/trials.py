"""Runs single trials, and writes each to the journal before it can kill the process."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from flagreg.compat import triton_hooks, triton_ir
from flagreg.compat.ops import NoPreviousKernel
from flagreg.dispatch import recovery
from flagreg.errors import BadValueError
from flagreg.testing import device, pool
from flagreg.testing.calls import Call
from flagreg.testing.comparison import refusal
from flagreg.testing.comparison.compare import compare
from flagreg.testing.comparison.exact import exact
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import Outcome, named, observe, observe_replays
from flagreg.testing.proposals.facts import facts, forms
from flagreg.testing.proposals.vocabulary import REFUSED
from flagreg.testing.samples.bad_values import cpu_checks, has_bad_values
from flagreg.testing.samples.enlargement import Enlargement, room_on_device
from flagreg.testing.samples.forms import is_random
from flagreg.testing.samples.variations import KINDS
from flagreg.testing.trial import Trial, failing
from flagreg.text import one_line
from flagreg.tools.verify.journal import OpJournal
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker import bad_values, replay_check, seeds
from flagreg.tools.verify.worker.guards import AllocationGuards
from flagreg.tools.verify.worker.observer import Diverted, Mode, Observation, TrialObserver

_REPEATS = 16
_MOST_STEPS = 20_000
_MOST_STEPS_IF_PLAIN = 300_000
"""For a call that is not varied, without which an op is untested, or that needs many draws."""


@dataclass(frozen=True)
class Sample:
    id: str
    call: Call
    dtype: str
    kinds: tuple[str, ...] = ()
    ordinary: bool = False
    may_be_refused: bool = False
    enlargement: Enlargement | None = None

    @property
    def whole(self) -> Call:
        """The call that the kernel gets. It has no data if it is enlarged."""
        return self.enlargement.apply(self.call.outline()) if self.enlargement else self.call


class TrialRunner:
    def __init__(
        self,
        observer: TrialObserver,
        journal: OpJournal,
        worker: pool.WorkerInfo,
        settings: Settings,
    ) -> None:
        self.observer, self.journal = observer, journal
        self._info, self._settings = worker, settings
        self.admits: Callable[[Call, frozenset[str]], bool] = lambda call, forms: False
        """Whether a call with these forms is tried on the kernel, even outside its envelope."""

    def prepare(self, key: str, name: str, build: Callable[[], Any]) -> Any:
        """Makes a sample, or returns None. That runs the op on the CPU, which can crash too."""
        if (name := f"preparing {name}") in self.journal.trials:
            return None
        self.journal.set_status(Trial(id=name, key=key))
        with pool.deadline(self._settings.timeout), suppress(Exception):
            return build()
        return None

    def trial(self, sample: Sample, mode: Mode = "alone", *, scan: bool = False) -> Trial:
        """Runs a sample, unless the journal has it. With `scan`, it reads the IR of each kernel."""
        name = f"{sample.id} ({mode})"
        if name not in self.journal.trials:
            trial = Trial(
                id=name,
                key=sample.call.key,
                call=one_line(str(sample.whole)),
                dtype=sample.dtype,
                kinds=sample.kinds,
                facts=facts(sample.whole),
                forms=forms(sample.whole),
                ordinary=sample.ordinary,
                retest=mode == "forced",
            )
            with ExitStack() as stack:
                if sample.enlargement:
                    stack.enter_context(
                        room_on_device(
                            self._info.folder.parent, self.observer.device, self.observer.host
                        )
                    )
                stack.enter_context(pool.deadline(self._settings.timeout))
                is_plain = sample.kinds in ((), ("rare-event",))
                steps = _MOST_STEPS_IF_PLAIN if is_plain else _MOST_STEPS
                stack.enter_context(self.observer.accelerator.step_limit(steps))
                scanning = scan and self._settings.simulate
                asks_for = stack.enter_context(_scanning()) if scanning else set()
                seen = Observation(sample.call.key, mode, is_enlarged=bool(sample.enlargement))
                seen.is_admitted = self.admits(sample.call, trial.forms)
                found = self._run(sample, trial, seen)
                place = None if self._settings.compile else self.observer.place(seen)
                found |= {"repaired": seen.repairs > 0, "ran_on": place}
            self.journal.add(
                trial=trial.model_copy(update=found | {"asks_for": frozenset(asks_for)})
            )
        return self.journal.trials[name]

    def inner_calls(self, sample: Sample) -> list[Call]:
        """The calls that an op's kernel makes to other routed ops."""
        seen = Observation(sample.call.key, "alone", captured=[])
        seen.is_admitted = self.admits(sample.call, forms(sample.call))

        def capture() -> None:
            observe(sample.call, self.observer.device, partial(self.observer.observing, seen))

        self.prepare(seen.key, f"the inner calls of {sample.id}", capture)
        return seen.captured or []

    def _run(self, sample: Sample, trial: Trial, seen: Observation) -> dict[str, Any]:
        call, observer = sample.call, self.observer
        self.journal.set_status(trial)
        if call.arguments.get("generator") is not None:
            call = call.having({"generator": observer.accelerator.generator(observer.device)})
        torch.manual_seed(self._settings.seed)
        if has_bad_values(sample.kinds):
            return self._bad_values(call, trial, seen)
        try:
            truth, native = self._references(sample, call)
        except Exception as error:
            self._leave_if_broken(error)
            found = self._refusal(sample, trial, seen) if sample.may_be_refused else None
            return found or {"detail": triton_hooks.describe_error(error)}

        self.journal.set_status(trial.model_copy(update={"verdict": "failed"}))
        is_plain = not (sample.enlargement or call.captured or seen.mode == "together")
        guards = AllocationGuards(observer.unobserved)
        seen.guards, replay = guards if is_plain else None, replay_check.ReplayResult()
        try:
            with observer.replay_cache.paused() if observer.replay_cache else nullcontext():
                outcomes = self._outcomes(sample, call, native, seen)
            seen.guards = None
            is_served = call.key in seen.ran or seen.repairs > 0
            if observer.replay_cache and is_served and len(outcomes) == 1:
                again = Observation(seen.key, seen.mode)
                attempt = partial(self._outcomes, sample, call, native, again, replaying=True)
                is_slow = sample.enlargement or "long" in sample.kinds
                if not (is_slow or (sample.kinds and observer.accelerator.is_simulated)):
                    replay = replay_check.check(
                        observer.replay_cache, call, lambda: attempt()[0], outcomes[0]
                    )
        except Diverted:
            return {"verdict": "diverted"}
        except Exception as error:
            self._leave_if_broken(error)
            if overrun := guards.overrun():
                return failing(overrun)
            if call.captured and seen.patched:
                return {"verdict": "diverted"}  # to the CPU, whose work no graph can hold
            if seen.repairs and error is seen.siblings_error:
                return {"detail": "PyTorch accepts the call, and refuses its functional form"}
            return self._raised(error)

        if seen.ran or seen.repairs or seen.patched or seen.mode == "together":
            every = (*outcomes, *replay.unlike_stock)
            differences = (compare(call, outcome, native, truth) for outcome in every)
            mismatch = guards.overrun() or next(filter(None, differences), None)
            if mismatch is None and is_random(call):
                mismatch = seeds.mismatch(call, outcomes, native, truth)
            if mismatch and not is_served and _varies(call, observer.device, native, truth):
                return {"detail": "PyTorch's own kernel disagrees with itself, as atomics may"}
            if mismatch := mismatch or replay.mismatch:
                return failing(mismatch)
        return {
            "verdict": "passed" if call.key in seen.ran or seen.repairs else "diverted",
            "inner": tuple(seen.inner),
            "replayed": replay.identical,
        }

    def _outcomes(
        self,
        sample: Sample,
        call: Call,
        native: Outcome,
        seen: Observation,
        replaying: bool = False,
    ) -> list[Outcome]:
        """Runs a sample on the kernel under test, as often as its kind needs."""
        where = self.observer.device
        during = partial(self.observer.observing, seen, replaying=replaying)
        if sample.enlargement:
            with self.observer.enlarging():
                return sample.enlargement.observe(call, native, where, during)
        if call.captured:
            return observe_replays(call, where, during)
        attempt = partial(observe, call, where, during)
        return seeds.draw(call, attempt, self._settings.seed) if is_random(call) else [attempt()]

    def _raised(self, error: Exception) -> dict[str, Any]:
        aside = {"verdict": "set-aside", "detail": triton_hooks.describe_error(error)}
        return device.raised(self.observer.accelerator, error) or aside

    def _bad_values(self, call: Call, trial: Trial, seen: Observation) -> dict[str, Any]:
        if not (why := bad_values.cpus_error(call)) and cpu_checks(call):
            return {"detail": "PyTorch accepts this call"}
        self.journal.set_status(trial.model_copy(update={"verdict": "failed"}))
        cache = self.observer.replay_cache
        with cache.paused() if cache else nullcontext():
            return bad_values.judge(call, why, seen, self.observer)

    def _refusal(self, sample: Sample, trial: Trial, seen: Observation) -> dict[str, Any] | None:
        """Tests that the kernel refuses a call, if PyTorch does so on the CPU and on the device."""
        call, observer = sample.call, self.observer
        if not (why := refusal.reason(call)) or not refusal.error_of(call, observer.device):
            return None
        self._leave_if_broken(why)
        holding = facts(call, refused=True)
        words = trial.forms.union(["refused"] * (REFUSED in holding))
        known, seen.is_admitted = {"facts": holding, "forms": words}, self.admits(call, words)
        self.journal.set_status(trial.model_copy(update=known | {"verdict": "failed"}))
        error = refusal.error_of(call, observer.device, partial(observer.observing, seen))
        if error:
            self._leave_if_broken(error)
        if not (seen.ran or seen.repairs or seen.patched):
            return {"verdict": "diverted"}
        if not error:
            text = f"it accepts a call that PyTorch refuses ({triton_hooks.describe_error(why)})"
            return known | failing(Mismatch("accepted", "result", text))
        if recovery.is_fault(error, ()) and not isinstance(error, BadValueError):
            return known | self._raised(error)
        return known | {"verdict": "refused", "inner": tuple(seen.inner)}

    def _references(self, sample: Sample, call: Call) -> tuple[dict[str, Any], Outcome]:
        """The CPU's values in float64, and the outcome on the kernel from before FlagGems.

        Where only one of the two has a kernel, it stands in for the other.
        """
        if any(KINDS[kind].is_invalid for kind in sample.kinds if kind in KINDS):
            raise ValueError("PyTorch accepts this call")
        truth = None
        with _unless_missing():
            truth = exact(sample.call, any_size="program" in sample.kinds)
        with _unless_missing():
            native = observe(call, self.observer.device)
            if call.captured:  # raises if PyTorch's own kernel cannot be captured
                observe_replays(call, self.observer.device)
            _check_agreement(sample.call, truth or {}, native.values)
            _check_promotion(sample.call, native.values)
            return truth or native.values, native
        native = replace(observe(sample.call, torch.device("cpu")), devices={})
        return truth or native.values, native

    def _leave_if_broken(self, error: Exception) -> None:
        if not device.is_healthy(self.observer.device):
            device.exit_after_fault(error)


def _varies(call: Call, where: torch.device, native: Outcome, truth: dict[str, Any]) -> bool:
    """Whether the reference fails its own comparison, when it runs again."""
    with _unless_missing():
        return any(compare(call, observe(call, where), native, truth) for _ in range(_REPEATS))
    return False


def _check_agreement(call: Call, *references: dict[str, Any]) -> None:
    """Raises if PyTorch's kernels disagree on a shape, as their shortcuts for no input may."""
    if not all(tensor.numel() for tensor in call.inputs.values()):
        with suppress(Exception):
            references += (named(call.run_on_meta()),)
    for name in ("result", "result[0]"):
        if len({getattr(values.get(name), "shape", None) for values in references} - {None}) > 1:
            raise ValueError("PyTorch's own kernels disagree on the result's shape")


def _check_promotion(call: Call, native: dict[str, Any]) -> None:
    """Raises if PyTorch's kernels disagree on a dtype, as a composite or a shortcut may."""
    others = []
    with suppress(Exception):
        if all(map(call.op.has_kernel, ("CPU", "CompositeImplicitAutograd"))):
            others.append(observe(call, torch.device("cpu")).values)
        inputs = call.inputs.values()
        if not all(t.numel() for t in inputs) and len({t.dtype for t in call.data.values()}) > 1:
            others.append(named(call.run_on_meta()))
    if len({getattr(values.get("result"), "dtype", None) for values in (native, *others)}) > 1:
        raise ValueError("PyTorch's own kernels disagree on the result's dtype")


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppresses the error for a missing kernel, though not that for an unsupported dtype."""
    try:
        yield
    except NotImplementedError as error:
        is_missing = re.search("Could not run|_overrideable", str(error))
        if not (is_missing or isinstance(error, NoPreviousKernel)):
            raise


@contextmanager
def _scanning() -> Iterator[set[str]]:
    """Reads the IR of the kernels that a block launches on the simulator."""
    found: set[str] = set()

    def read(metadata: Any) -> None:
        launch = metadata.get()
        with suppress(Exception):  # the scan is advisory, and must not fail a trial
            found.update(triton_ir.uses(launch["function"], launch["arguments"]))

    with triton_hooks.before_each_launch(read):
        yield found
