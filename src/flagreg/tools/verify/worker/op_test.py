"""Tests one op: its samples, then the simplest form of each failure, then its exclusions."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from flagreg.manifest.lock import Verdicts
from flagreg.review.results.verify import Finding
from flagreg.testing import reproducer
from flagreg.testing.calls import Call, cells
from flagreg.testing.proposals.facts import forms, meets
from flagreg.testing.samples import indices, offsets, shapes
from flagreg.testing.samples.bad_values import has_bad_values
from flagreg.testing.samples.enlargement import Enlargement
from flagreg.testing.samples.forms import is_random
from flagreg.testing.samples.generator import SampleGenerator, SampleSpec
from flagreg.testing.samples.steps import checks_arguments
from flagreg.testing.samples.tiling import find_tiling
from flagreg.testing.samples.variations import KINDS
from flagreg.testing.trial import Trial
from flagreg.tools.verify.journal import Report
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker import coverage
from flagreg.tools.verify.worker.envelopes import Learner
from flagreg.tools.verify.worker.trials import Sample, TrialRunner

ENLARGED = ("large-stride", "large-index", "past-2^31")
"""The kinds that are made from a sample, and not from a spec."""
_MOST_DEATHS = 3
_MOST_NESTING = 3
_MOST_SHRINKS = 6
_SMALL_ENOUGH = 64


@dataclass(frozen=True)
class _Failure:
    sample: Sample
    trial: Trial
    spec: SampleSpec | None = None
    """None for a call that another op's kernel made, or one that is enlarged."""


class OpTest:
    """Tests one op. With the same journal it takes the same path, so it can be resumed."""

    def __init__(self, runner: TrialRunner, samples: SampleGenerator, settings: Settings) -> None:
        self.runner, self.samples, self.settings = runner, samples, settings
        self.key, self.specs = samples.key, samples.specs(settings.depth)
        self._chosen = [spec for spec in self.specs if self._is_chosen(spec.kinds)]
        self._samples: dict[SampleSpec, Sample | None] = {}
        self._distinct: dict[tuple[str, int], Sample] = {}
        self._trials: dict[str, Trial] = {}
        self._envelope, self._learner = runner.observer.routes[self.key].envelope, None
        if self._envelope and settings.accept:
            is_known = self._envelope.origin != "untested" and not settings.afresh
            self._learner = Learner(self._envelope.tested if is_known else Verdicts())
        runner.admits = self._admits

    def _admits(self, call: Call, words: frozenset[str]) -> bool:
        """A kernel with no envelope yet is tried on every call, so that its faults are known."""
        if call.key != self.key or not self._envelope:
            return False
        return self._learner.admits(words) if self._learner else self._envelope.origin == "untested"

    def _is_diverted(self, call: Call) -> bool:
        is_outside = self._envelope is not None and meets(call, [self._envelope.condition])
        is_kept_out = is_outside and not self._admits(call, forms(call))
        return is_kept_out or self.runner.observer.excludes(call)

    def _is_chosen(self, kinds: tuple[str, ...]) -> bool:
        if self.settings.compile:  # each takes a second to compile
            return all(kind in self.settings.kinds for kind in kinds)
        return not self.settings.kinds or any(kind in self.settings.kinds for kind in kinds)

    def sample(self, spec: SampleSpec) -> Sample | None:
        """Builds a sample. Specs that give the same call share the sample of the first."""
        if spec not in self._samples:
            call = self.runner.prepare(self.key, str(spec), partial(self.samples.build, spec))
            if call is not None:
                data = b"".join(
                    cells(t).view(torch.uint8).numpy().tobytes() for t in call.operands.values()
                )
                is_ordinary = spec == self.specs[0] and not spec.steps
                may_be_refused = spec.may_be_refused and (
                    checks_arguments(call) or any(KINDS[kind].is_invalid for kind in spec.kinds)
                )
                new = Sample(str(spec), call, spec.dtype, spec.kinds, is_ordinary, may_be_refused)
                call = self._distinct.setdefault((str(call), zlib.crc32(data)), new)
            self._samples[spec] = call
        return self._samples[spec]

    def past_2_31(self) -> Iterator[tuple[Sample, Sample]]:
        """Samples in a narrow dtype, each with a form of it that has offsets past 2^31."""
        narrow = [SampleSpec(name) for name in ("bfloat16", "float32", "bool", "int32")]
        # A dtype that the manifest diverts would show nothing.
        samples = [(s, self.sample(s)) for s in narrow if s.dtype in self.samples.dtypes]
        usable = [(s, each) for s, each in samples if each and not is_random(each.call)]
        if not usable:
            return
        spec, small = min(usable, key=lambda pair: self._is_diverted(pair[1].call))

        def enlarged(sample: Sample, how: Enlargement) -> tuple[Sample, Sample]:
            name = f"{sample.id} {how}"
            return sample, Sample(name, sample.call, sample.dtype, (how.kind,), enlargement=how)

        def find(sample: Sample, finder: Callable[[Call], Any]) -> Any:
            name = f"{sample.id} {finder.__name__}"
            return self.runner.prepare(self.key, name, partial(finder, sample.call))

        yield from (enlarged(small, how) for how in offsets.large_strides(small.call))
        # A repair that declines would have the simulator copy gigabytes to the CPU and back.
        may_copy = self.settings.simulate and self.runner.observer.routes[self.key].unusable
        for place in indices.places(small.call)[: 0 if may_copy else 1]:
            for each in filter(
                None, (small, self.sample(spec.then(f"mixed-dtypes:{place}=int32")))
            ):
                if how := find(each, offsets.large_index):
                    yield enlarged(each, how)
        grown = [spec.then(step) for step in self.samples.grown(spec)[:1]]
        for tile in map(self.sample, (*grown, spec) if self.samples.scale.past_2_31 else ()):
            if tile and (how := find(tile, find_tiling)):
                yield enlarged(tile, how)
                return

    def run(self) -> Report:
        failures, outside, note = list[_Failure](), list[_Failure](), None
        for spec in self._chosen:
            if note := self._reason_to_stop():
                break
            for each in self._reaching(spec):
                for failure in map(self._simplest, self._failures(each)):
                    (failures if self._is_inside(failure) else outside).append(failure)
        for tile, whole in () if note or not self._is_chosen(ENLARGED) else self.past_2_31():
            if (
                self._is_chosen(whole.kinds)
                and not self._is_diverted(whole.whole)
                and self._try(tile).verdict == "passed"
            ):
                failures += (f for f in self._check(whole) if self._is_inside(f, tile))
        for trial in list(self._trials.values()) if self._learner else ():
            if trial.verdict == "failed":  # some were only tried in search of a simpler failure
                self._blame(trial, ())
        is_plain = (not t.kinds and t.verdict == "passed" for t in self._on_kernel())
        if self._learner and outside and not any(is_plain):  # it is wrong in every dtype
            failures, self._learner = failures + outside, None

        groups: dict[object, dict[str, _Failure]] = {}
        for failure in failures:
            trial = failure.trial
            group = groups.setdefault((trial.key, trial.failure_kind, trial.kinds, trial.dtype), {})
            group[trial.id] = failure
        findings = [self._finding(list(group.values())) for group in groups.values()]
        simplest = {failure.trial.id for failure in failures}
        evidence = [
            trial.model_copy(update={"explained": trial.id not in simplest})
            for trial in self._counted()
            if trial.verdict in ("passed", "failed")
            # Stock FlagGems has no checks in front of it, which no exclusion should make up for.
            and (self.settings.exclusions or not has_bad_values(trial.kinds))
        ]
        own = [trial for trial in self._counted() if trial.key == self.key]
        result = coverage.op_result(
            own, self.runner.observer, self.key, note, is_partial=bool(self.settings.kinds)
        )
        if self._learner and not note:
            result.envelope = self._learner.result(own, result)
            result.outside = {word: why for word, why in self._learner.failed.items() if why}
        return Report(result=result, findings=findings, evidence=evidence)

    def _is_inside(self, failure: _Failure, *parts: Sample) -> bool:
        """Narrows the envelope to leave a failure out, if it can. `parts` are simpler samples."""
        simpler = map(self.sample, failure.spec.simpler() if failure.spec else ())
        return not self._blame(failure.trial, filter(None, chain(simpler, parts)))

    def _blame(self, failure: Trial, simpler: Iterable[Sample]) -> bool:
        if not (self._learner and (ordinary := self.sample(self.specs[0]))):
            return False
        return self._learner.blame(failure, map(self._try, simpler), self._try(ordinary))

    def _on_kernel(self) -> Iterator[Trial]:
        """The trials that its kernel got, and that the envelope still admits."""
        own = (t for t in self._trials.values() if t.key == self.key and not t.repaired)
        return (trial for trial in own if not self._learner or self._learner.admits(trial.forms))

    def _counted(self) -> list[Trial]:
        """The trials, but for the kernel's failures on calls that it will no longer get."""

        def is_outside(trial: Trial) -> bool:
            is_own = trial.key == self.key and trial.verdict == "failed" and not trial.repaired
            return is_own and not (self._learner is None or self._learner.admits(trial.forms))

        return [trial for trial in self._trials.values() if not is_outside(trial)]

    def _reaching(self, spec: SampleSpec) -> Iterator[SampleSpec]:
        """A spec, and a long one again in float32 if an exclusion of its dtype hides its size."""
        yield spec
        if "long" in spec.kinds and "float32" in self.samples.dtypes:
            own, wide = self.sample(spec), replace(spec, dtype="float32")
            if own and self._is_diverted(own.call) and (other := self.sample(wide)):
                yield from [wide] * (not self._is_diverted(other.call))

    def _reason_to_stop(self) -> str | None:
        deaths = [t for t in self._counted() if t.died and t.verdict == "failed"]
        if len(deaths) >= _MOST_DEATHS or any(trial.symptom == "hang" for trial in deaths):
            return "the remaining samples were left out, because this op keeps killing workers"
        return None

    def _try(self, sample: Sample) -> Trial:
        device = self.runner.observer.manifest.device
        scan = sample.ordinary and (bool(device.compiler_cannot) or device.libdevice is not None)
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
        if not alone.inner or sample.enlargement:
            return []
        together = self.runner.trial(sample, "together")
        if together.verdict != "failed":
            self._trials[alone.id] = alone.model_copy(update={"ran_on": together.ran_on})
            return []
        distinct = {str(call): call for call in self.runner.inner_calls(sample)}
        for number, call in enumerate(distinct.values() if nesting < _MOST_NESTING else ()):
            dtype = call.dtype or sample.dtype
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
                enlargement=smallest.sample.enlargement,
            ),
        )
