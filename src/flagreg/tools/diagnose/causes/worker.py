"""Builds variations of a saved call and runs them, in a process that may die of it."""

import warnings
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from flagreg import providers
from flagreg.api import activate
from flagreg.compat import tuners
from flagreg.compat.changes import Changes
from flagreg.dispatch.installation import Installation
from flagreg.launch.settings import Settings
from flagreg.manifest.models import Provider
from flagreg.testing import device
from flagreg.testing.calls import Call
from flagreg.testing.comparison.exact import exact
from flagreg.testing.comparison.outcome import Outcome, observe, same_bits
from flagreg.testing.program import checking, reference
from flagreg.testing.program.observer import ProgramObserver
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Recorder
from flagreg.testing.program.reference import LiveCall
from flagreg.testing.samples import generator
from flagreg.testing.trial import Trial, failing
from flagreg.tools.diagnose.causes import changes
from flagreg.tools.diagnose.causes.facts import trial_of

_MOST_STEPS = 40_000


class OneKernel(ProgramObserver):
    """Gives one op to the provider, and the ops that its kernel calls to the reference."""

    sees_errors, watches_launches = True, False
    key, ran = "", False

    def run(self, call: LiveCall) -> Any:
        if call.op.key != self.key:
            return call.run_reference()
        self.ran = True
        return call.run_kernel()


def start(settings: Settings, folder: Path) -> "Runner":
    """Activates the program's manifest in this worker, for good."""
    warnings.simplefilter("ignore")
    providers.create(Provider(**settings["provider"])).use_cache(Changes(), folder)
    observers = []

    @cache
    def find_observer(installation: Installation) -> OneKernel:
        observers.append(OneKernel(installation, RunOptions(manifest=""), Recorder(folder)))
        return observers[-1]

    Installation.find_observer = find_observer
    activate(
        settings["manifest"],
        simulate=settings["simulate"],
        exclusions=settings["exclusions"],
        defects=settings["defects"],
        strict=True,
    )
    if not settings["simulate"]:
        tuners.draw(seed=0)  # or each variation would start the autotuner
    return Runner(observers[-1])


class Runner:
    """Runs variations. Each is named by a saved call's file, and the steps from that call."""

    def __init__(self, observer: OneKernel) -> None:
        self._observer, accelerator = observer, observer.accelerator
        self._scale = generator.SIMULATOR if accelerator.is_simulated else generator.HARDWARE
        self._device = torch.device(accelerator.device.name, 0)
        self._call = lru_cache(4)(self._build)
        self._prepared: tuple[Call, Outcome] | None = None

    def _build(self, file: Path, steps: tuple[str, ...]) -> Call:
        if not steps:
            call: Call = torch.load(file, weights_only=False)  # this run's own process wrote it
            return call
        return changes.apply(self._call(file, steps[:-1]), steps[-1], self._scale)

    def offers(self, file: Path, steps: tuple[str, ...]) -> tuple[list[int], list[str]]:
        return changes.offers(self._call(file, steps), self._scale)

    def prepare(self, file: Path, steps: tuple[str, ...]) -> Trial | None:
        """Runs a variation on the reference. None if that refuses it, or if nothing was varied."""
        self._prepared = None
        try:
            with reference.only():
                call = self._call(file, steps)
                if steps and _same(call, self._call(file, steps[:-1])):
                    return None
                if steps:
                    _validate(call)
                self._prepared = call, observe(call, self._device)
                self._observer.host.synchronize()
                return trial_of(call)
        except Exception as error:
            self._leave_if_broken(error)
            return None

    def attempt(self) -> dict[str, Any]:
        """Runs the prepared variation on the kernel. Returns the verdict, as a trial's fields."""
        assert self._prepared is not None
        (call, native), observer = self._prepared, self._observer
        observer.key, observer.ran = call.key, False
        with reference.only():
            try:
                with observer.accelerator.step_limit(_MOST_STEPS):
                    ours = observe(call, self._device, partial(reference.only, False))
                observer.host.synchronize()
            except Exception as error:
                self._leave_if_broken(error)
                return (observer.ran and device.raised(observer.accelerator, error)) or {}
            if not observer.ran:
                return {"verdict": "diverted"}
            try:
                mismatch = checking.check(call, ours, native)
            except Exception:  # it cannot be decided
                return {}
        return failing(mismatch) if mismatch else {"verdict": "passed"}

    def _leave_if_broken(self, error: Exception) -> None:
        if not device.is_healthy(self._device):
            device.exit_after_fault(error)


def _validate(call: Call) -> None:
    """Has the CPU refuse a call that is meaningless, or that would trip a device's assertion."""
    try:
        if checking.size(call) <= checking.SMALL:
            exact(call)
        elif call.data.keys() != call.inputs.keys():
            call.run_on_copies()
    except NotImplementedError as error:
        if "Could not run" not in str(error):  # it has a kernel, but not for this dtype
            raise


def _same(a: Call, b: Call) -> bool:
    return str(a) == str(b) and all(same_bits(t, b.inputs[at]) for at, t in a.inputs.items())
