"""Runs the calls that an exclusion diverts on the kernel that it keeps them from."""

from collections.abc import Iterable, Iterator
from itertools import islice

from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.verify.journal import Trial
from flagreg.verify.results import Retest
from flagreg.verify.samples.recipes import Recipe
from flagreg.verify.worker.bench import Sample
from flagreg.verify.worker.examination import Examination

_GLANCE = 6
"""How many samples the simulator spends on a defect that it is not allowed to retire."""
_MORE_SAMPLES = 40
_DRAWS_PER_SAMPLE = 15
_ALIKE = ({"wrong-result"}, {"raises", "compile-error"}, {"abort"}, {"hang"})


def cannot(why: str) -> Retest:
    return Retest(status="cannot be checked here", detail=why)


def retest(examination: Examination, entry: Entry[Exclusion]) -> tuple[Retest, Trial | None]:
    """The standing of one exclusion for one op, and the trial that failed."""
    spec = entry.spec
    if spec.symptom == "slow":
        return cannot("verify does not measure speed"), None
    simulated = spec.evidence is not None and spec.evidence.status == "simulated"
    may_retire = simulated or not examination.settings.simulate
    passed = 0
    for number, sample in enumerate(_samples(examination, entry)):
        if number == _GLANCE and not may_retire:
            break
        trial = examination.bench.trial(sample, "forced")
        passed += trial.verdict == "passed"
        if trial.verdict != "failed":
            continue
        # On the simulator, some other failure says nothing about a defect of the hardware.
        if (
            may_retire
            or not spec.symptom
            or any({spec.symptom, trial.symptom} <= a for a in _ALIKE)
        ):
            return Retest(status="still fails", detail=f"{trial.call}: {trial.detail}"), trial
    if not may_retire:
        return cannot(
            "the simulator does not show it, and cannot retire a defect of hardware"
        ), None
    if not passed:
        return cannot("no sample reaches the kernel under this condition"), None
    return Retest(status="no longer fails here", detail=f"all {passed} samples pass"), None


def _samples(examination: Examination, entry: Entry[Exclusion]) -> Iterator[Sample]:
    """The calls that an exclusion covers. A rare defect must be looked for before it is retired."""
    spec, rig, cookbook = entry.spec, examination.bench.rig, examination.cookbook
    claims = rig.policy.claims[examination.key]
    others = [other.spec.when for other in claims if other is not entry and other.spec.when]
    seen: set[str] = set()
    shared: list[Sample] = []

    def own(recipes: Iterable[Recipe]) -> Iterator[Sample]:
        for sample in map(examination.sample, recipes):
            if sample and sample.id not in seen and rig.meets(spec.when, sample.call):
                seen.add(sample.id)
                if any(rig.meets(when, sample.call) for when in others):
                    shared.append(sample)
                else:
                    yield sample

    if probes := spec.evidence and spec.evidence.probe and cookbook.probe(spec.evidence.probe):
        yield from own(probes)
        yield from shared
        return
    yield from own(examination.recipes)
    for _, whole in examination.past_2_31():
        if rig.meets(spec.when, whole.whole):
            seen.add(whole.id)
            yield whole
    more = _MORE_SAMPLES * examination.settings.depth
    yield from islice(own(islice(cookbook.combinations(), more * _DRAWS_PER_SAMPLE)), more)
    # Another exclusion's defect must not keep this one standing, unless they cannot be told apart.
    if len(shared) == len(seen):
        yield from shared
