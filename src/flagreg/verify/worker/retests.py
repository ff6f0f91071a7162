"""Runs the calls that an exclusion diverts on the kernel that it keeps them from."""

from collections.abc import Iterator

from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.verify.journal import Trial
from flagreg.verify.results import Retest
from flagreg.verify.worker.bench import Sample
from flagreg.verify.worker.examination import Examination

_GLANCE = 6
"""How many samples the simulator spends on a defect that it is not allowed to retire."""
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
    """Those that no other exclusion covers, or else any: another's defect must not keep this one."""
    spec, rig = entry.spec, examination.bench.rig
    probe = spec.evidence and spec.evidence.probe
    recipes = (probe and examination.cookbook.probe(probe)) or examination.recipes
    samples = {
        id(s): s for s in map(examination.sample, recipes) if s and rig.meets(spec.when, s.call)
    }
    others = [
        e.spec.when for e in rig.policy.claims[examination.key] if e is not entry and e.spec.when
    ]
    own = [s for s in samples.values() if not any(rig.meets(when, s.call) for when in others)]
    yield from own or samples.values()
    for _, whole in () if probe else examination.past_2_31():
        if rig.meets(spec.when, whole.whole):
            yield whole
