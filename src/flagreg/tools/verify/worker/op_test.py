"""Tests one op: its samples, then the simplest form of each failure, then its exclusions."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from flagreg.review.results.verify import Finding, OpResult
from flagreg.testing import reproducer
from flagreg.testing.calls import cells, dtype_name
from flagreg.testing.samples import shapes
from flagreg.testing.samples.forms import is_random
from flagreg.testing.samples.generator import SampleGenerator, SampleSpec
from flagreg.testing.samples.tiling import find_tiling
from flagreg.testing.trial import Trial
from flagreg.tools.verify.journal import Report
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker.trials import Sample, TrialRunner

_MOST_DEATHS = 3
_MOST_NESTING = 3
_MOST_SHRINKS = 6
_SMALL_ENOUGH = 64


@dataclass(frozen=True)
class _Failure:
    sample: Sample
    trial: Trial
    spec: SampleSpec | None = None
    """None for a call that another op's kernel made, or one that is tiled."""


class OpTest:
    """Tests one op. With the same journal it takes the same path, so it can be resumed."""

    def __init__(self, runner: TrialRunner, samples: SampleGenerator, settings: Settings) -> None:
        self.runner, self.samples, self.settings = runner, samples, settings
        self.key, self.specs = samples.key, samples.specs(settings.depth)
        self._samples: dict[SampleSpec, Sample | None] = {}
        self._distinct: dict[tuple[str, int], Sample] = {}
        self._trials: dict[str, Trial] = {}

    def sample(self, spec: SampleSpec) -> Sample | None:
        """Builds a sample. Specs that give the same call share the sample of the first."""
        if spec not in self._samples:
            call = self.runner.prepare(self.key, str(spec), partial(self.samples.build, spec))
            if call is not None:
                data = b"".join(
                    cells(t).view(torch.uint8).numpy().tobytes() for t in call.operands.values()
                )
                new = Sample(str(spec), call, spec.dtype, spec.kinds, spec == self.specs[0])
                call = self._distinct.setdefault((str(call), zlib.crc32(data)), new)
            self._samples[spec] = call
        return self._samples[spec]

    def past_2_31(self) -> Iterator[tuple[Sample, Sample]]:
        """A sample, and the same repeated past 2^31 elements, if the op allows one."""
        dtypes = [name for name in ("bfloat16", "bool", "int32") if name in self.samples.dtypes]
        if not dtypes or not self.samples.scale.past_2_31:
            return
        plain = SampleSpec(dtypes[0])
        for spec in (*(plain.then(step) for step in self.samples.grown(plain)[:1]), plain):
            if (tile := self.sample(spec)) and not is_random(tile.call):
                name = f"{tile.id} past-2^31"
                if tiling := self.runner.prepare(self.key, name, partial(find_tiling, tile.call)):
                    yield tile, Sample(name, tile.call, tile.dtype, ("past-2^31",), tiling=tiling)
                    return

    def run(self) -> Report:
        failures, note = [], None
        for spec in self.specs:
            if note := self._reason_to_stop():
                break
            failures += [self._simplest(failure) for failure in self._failures(spec)]
        for tile, whole in () if note else self.past_2_31():
            if (
                not self.runner.observer.excludes(whole.whole)
                and self._try(tile).verdict == "passed"
            ):
                failures += self._check(whole)

        groups: dict[object, dict[str, _Failure]] = {}
        for failure in failures:
            trial = failure.trial
            group = groups.setdefault((trial.key, trial.failure_kind, trial.kinds, trial.dtype), {})
            group[trial.id] = failure
        findings = [self._finding(list(group.values())) for group in groups.values()]
        simplest = {failure.trial.id for failure in failures}
        evidence = [
            trial.model_copy(update={"explained": trial.id not in simplest})
            for trial in self._trials.values()
            if trial.verdict in ("passed", "failed")
        ]
        return Report(result=self._result(note), findings=findings, evidence=evidence)

    def _reason_to_stop(self) -> str | None:
        deaths = [t for t in self._trials.values() if t.died and t.verdict == "failed"]
        if len(deaths) >= _MOST_DEATHS or any(trial.symptom == "hang" for trial in deaths):
            return "the remaining samples were left out, because this op keeps killing workers"
        return None

    def _try(self, sample: Sample) -> Trial:
        limits = self.runner.observer.manifest.device.compiler_cannot
        scan = bool(limits) and sample.ordinary
        trial = self.runner.trial(sample, scan=scan)
        return self._trials.setdefault(trial.id, trial)

    def _failures(self, spec: SampleSpec) -> list[_Failure]:
        sample = self.sample(spec)
        found = self._check(sample) if sample else []
        return [replace(f, spec=spec) if f.sample is sample else f for f in found]

    def _check(self, sample: Sample, nesting: int = 0) -> list[_Failure]:
        """Tests the op alone, and then with the ops that it calls, which may be at fault."""
        alone = self._try(sample)
        if alone.verdict == "failed":
            return [_Failure(sample, alone)]
        if not alone.inner or sample.tiling:
            return []
        together = self.runner.trial(sample, "together")
        if together.verdict != "failed":
            return []
        distinct = {str(call): call for call in self.runner.inner_calls(sample)}
        for number, call in enumerate(distinct.values() if nesting < _MOST_NESTING else ()):
            dtype = next((dtype_name(t.dtype) for t in call.data.values()), sample.dtype)
            inner = Sample(f"{sample.id} / {number}", call, dtype, ("inner-call",))
            if found := self._check(inner, nesting + 1):
                return found
        detail = f"{together.detail} (only with {', '.join(alone.inner)} on FlagGems)"
        self._trials[alone.id] = together = together.model_copy(
            update={"id": alone.id, "detail": detail}
        )
        return [_Failure(sample, together)]

    def _alike(self, failure: _Failure, spec: SampleSpec) -> _Failure | None:
        """The failure of another spec, if it fails in the same way."""
        found = [] if self._reason_to_stop() else self._failures(spec)
        same = (f for f in found if f.spec and f.trial.failure_kind == failure.trial.failure_kind)
        return next(same, None)

    def _simplest(self, failure: _Failure) -> _Failure:
        for spec in failure.spec.simpler() if failure.spec else ():
            if simpler := self._alike(failure, spec):
                return self._simplest(simpler)
        return failure

    def _smallest(self, failure: _Failure) -> _Failure:
        """Cuts the largest size for as long as the failure stays. Each cut may need compiling."""
        for _ in range(0 if failure.trial.died else _MOST_SHRINKS):
            sizes = shapes.sizes(failure.sample.call)
            if failure.spec is None or math.prod(sizes) <= _SMALL_ENOUGH:
                break
            size = max(sizes)
            spec = failure.spec.then(f"smaller:{size}={max(size // 4, 2) | 1}")
            if size < 8 or not (smaller := self._alike(failure, spec)):
                break
            failure = smaller
        return failure

    def _finding(self, group: list[_Failure]) -> Finding:
        first = min(group, key=lambda f: sum(t.numel() for t in f.sample.call.operands.values()))
        smallest = self._smallest(first)
        trial = smallest.trial
        return Finding(
            op=trial.key,
            symptom=trial.symptom or "raises",
            detail=trial.detail,
            call=trial.call,
            dtype=trial.dtype,
            kinds=first.trial.kinds,
            samples=len(group),
            reproducer=reproducer.script(
                smallest.sample.call,
                trial,
                self.runner.observer.accelerator,
                self.runner.observer.manifest,
                self.settings.reference,
                tiling=smallest.sample.tiling,
            ),
        )

    def _result(self, note: str | None) -> OpResult:
        observer = self.runner.observer
        own = [trial for trial in self._trials.values() if trial.key == self.key]
        counts = {v: sum(t.verdict == v for t in own) for v in ("passed", "failed", "diverted")}
        status = "failed" if counts["failed"] else "passed" if counts["passed"] else "untested"
        if status == "untested" and not observer.routes[self.key].routed:
            status = "excluded"
        elif status == "untested":
            rejections = [trial.detail for trial in own if trial.verdict == "invalid"]
            note = "no OpInfo sample calls it"
            if own:
                note = "no sample reached its kernel" if counts["diverted"] else rejections[0]
        asks_for = {limit for trial in own for limit in trial.asks_for}
        return OpResult.model_validate(
            counts
            | {
                "status": status,
                "ordinary": next(
                    (t.dtype for t in own if t.ordinary and t.verdict == "passed"), None
                ),
                "relaunched": sum(trial.replayed for trial in own),
                "note": note,
                "asks_for": [
                    limit for limit in observer.manifest.device.compiler_cannot if limit in asks_for
                ],
            }
        )
