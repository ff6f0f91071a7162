"""Runs single trials, each of them on record before it can kill the process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from flagreg.manifest.models import Limit
from flagreg.runtime import triton_hooks, triton_ir
from flagreg.text import one_line
from flagreg.verify import device, pool
from flagreg.verify.calls import Call
from flagreg.verify.facts import facts
from flagreg.verify.journal import Journal, Trial, failing
from flagreg.verify.judge.compare import compare
from flagreg.verify.judge.exact import exact
from flagreg.verify.judge.mismatch import Mismatch
from flagreg.verify.judge.outcome import Outcome, observe
from flagreg.verify.samples.forms import is_random
from flagreg.verify.settings import Settings
from flagreg.verify.worker import huge, relaunching
from flagreg.verify.worker.rig import Mode, Rig, Watch

_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Sample:
    id: str
    call: Call
    dtype: str
    kinds: tuple[str, ...] = ()
    ordinary: bool = False
    tiling: huge.Tiling | None = None

    @property
    def whole(self) -> Call:
        """The call that the kernel gets. It has no data if it is tiled."""
        return self.tiling.apply(self.call.outline()) if self.tiling else self.call


class Bench:
    def __init__(self, rig: Rig, journal: Journal, seat: pool.Seat, settings: Settings) -> None:
        self.rig, self.journal = rig, journal
        self._seat, self._settings = seat, settings

    def prepare(self, key: str, name: str, build: Callable[[], Any]) -> Any:
        """Make a sample, or return None. That runs the op on the CPU, which can crash too."""
        if (name := f"preparing {name}") in self.journal.trials:
            return None
        self.journal.write(pending=Trial(id=name, key=key))
        with pool.deadline(self._settings.timeout), suppress(Exception):
            return build()
        return None

    def trial(self, sample: Sample, mode: Mode = "alone", *, scan: bool = False) -> Trial:
        """With `scan`, also read the IR of the kernels that are launched."""
        name = f"{sample.id} ({mode})"
        if name not in self.journal.trials:
            trial = Trial(
                id=name,
                key=sample.call.key,
                call=one_line(str(sample.whole)),
                dtype=sample.dtype,
                kinds=sample.kinds,
                facts=facts(sample.whole),
                ordinary=sample.ordinary,
                retest=mode == "forced",
            )
            with ExitStack() as stack:
                if sample.tiling:
                    stack.enter_context(
                        huge.turn(self._seat.folder.parent, self.rig.device, self.rig.host)
                    )
                stack.enter_context(pool.deadline(self._settings.timeout))
                stack.enter_context(device.bounded(self.rig.stack, _MOST_STEPS))
                scanning = scan and self._settings.simulate
                asks_for = stack.enter_context(_scanning()) if scanning else set()
                found = self._run(sample, trial, Watch(sample.call.key, mode))
            self.journal.write(
                trial=trial.model_copy(update=found | {"asks_for": frozenset(asks_for)})
            )
        return self.journal.trials[name]

    def inner_calls(self, sample: Sample) -> list[Call]:
        """The calls that an op's kernel makes to other routed ops."""
        watch = Watch(sample.call.key, "alone", captured=[])

        def capture() -> None:
            observe(sample.call, self.rig.device, partial(self.rig.watching, watch))

        self.prepare(watch.key, f"the inner calls of {sample.id}", capture)
        return watch.captured or []

    def _run(self, sample: Sample, trial: Trial, watch: Watch) -> dict[str, Any]:
        call, rig = sample.call, self.rig
        self.journal.write(pending=trial)
        torch.manual_seed(self._settings.seed)
        try:
            truth, native = self._references(call)
        except Exception as error:
            self._leave_if_broken(error)
            return {"detail": device.describe(error)}

        self.journal.write(pending=trial.model_copy(update={"verdict": "failed"}))
        during, relaunch = partial(rig.watching, watch), relaunching.Relaunch()
        try:
            if sample.tiling:
                outcomes = huge.observe(call, sample.tiling, native, rig.device, during)
            else:
                attempt = partial(observe, call, rig.device, during)
                with rig.launches.paused() if rig.launches else nullcontext():
                    outcomes = [attempt() for _ in range(1 + is_random(call))]
                if rig.launches and call.key in watch.ran and not is_random(call):
                    relaunch = relaunching.check(rig.launches, call, attempt, outcomes[0])
                    outcomes += relaunch.unlike_stock
        except Exception as error:
            self._leave_if_broken(error)
            if device.is_excused(rig.stack, error):
                return {"detail": device.describe(error)}
            return {
                "verdict": "failed",
                "symptom": device.symptom(error),
                "detail": device.describe(error),
            }

        if watch.ran or watch.detoured:
            differences = (compare(call, outcome, native, truth) for outcome in outcomes)
            mismatch = next(filter(None, differences), None)
            if mismatch is None and is_random(call):
                mismatch = _repeats(outcomes, native, truth)
            if mismatch := mismatch or relaunch.mismatch:
                return failing(mismatch)
        return {
            "verdict": "passed" if call.key in watch.ran else "diverted",
            "inner": tuple(watch.inner),
            "relaunched": relaunch.identical,
        }

    def _references(self, call: Call) -> tuple[dict[str, Any], Outcome]:
        """The CPU's values in float64, and the outcome on the kernel from before FlagGems.

        Where only one of the two has a kernel, it stands in for the other.
        """
        truth = None
        with _unless_missing():
            truth = exact(call)
        with _unless_missing():
            native = observe(call, self.rig.device)
            return truth or native.values, native
        native = replace(observe(call, torch.device("cpu")), devices={})
        return truth or native.values, native

    def _leave_if_broken(self, error: Exception) -> None:
        if not device.is_healthy(self.rig.device):
            device.abandon(error)


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppress the error for a missing kernel, though not that for an unsupported dtype."""
    try:
        yield
    except NotImplementedError as error:
        if "before FlagGems" not in str(error) and "Could not run" not in str(error):
            raise


@contextmanager
def _scanning() -> Iterator[set[Limit]]:
    """Read the IR of the kernels that a block launches on the simulator."""
    found: set[Limit] = set()

    def read(metadata: Any) -> None:
        launch = metadata.get()
        with suppress(Exception):  # the scan is advisory, and must not fail a trial
            found.update(triton_ir.uses(launch["function"], launch["arguments"]))

    with triton_hooks.before_each_launch(read):
        yield found


def _repeats(outcomes: list[Outcome], native: Outcome, truth: dict[str, Any]) -> Mismatch | None:
    """A random op must move its generator on, if the two references' draws show that it draws."""
    first, second, expected = (outcome.values.get("result") for outcome in (*outcomes, native))
    if first is None or second is None or expected is None:
        return None
    draws = (expected != truth["result"].to(expected.dtype)).sum() > 64
    if draws and first.equal(second):
        return Mismatch("repeats", "result", "two calls in a row draw the same numbers")
    return None
