"""Runs the calls that an exclusion diverts on the kernel that it keeps them from."""

from collections.abc import Iterable, Iterator
from itertools import islice

from flagreg.review.results.verify import Retest
from flagreg.rules.rule import ExclusionRule
from flagreg.testing.proposals.facts import meets
from flagreg.testing.samples.generator import SampleSpec
from flagreg.testing.trial import Trial
from flagreg.tools.verify.worker.op_test import OpTest
from flagreg.tools.verify.worker.trials import Sample

_FEW_SAMPLES = 6
"""How many samples the simulator spends on a defect that it is not allowed to retire."""
_MORE_SAMPLES = 40
_DRAWS_PER_SAMPLE = 15
_ALIKE = ({"wrong-result"}, {"raises", "compile-error"}, {"abort"}, {"hang"})


def cannot(why: str) -> Retest:
    return Retest(status="cannot be checked here", detail=why)


def retest(test: OpTest, rule: ExclusionRule) -> tuple[Retest, Trial | None]:
    """Retests one exclusion for one op. Returns the result, and the trial that failed."""
    spec = rule.entry.spec
    if spec.symptom == "slow":
        return cannot("verify does not measure speed"), None
    simulated = spec.evidence is not None and spec.evidence.status == "simulated"
    may_retire = simulated or not test.settings.simulate
    passed = 0
    for number, sample in enumerate(_samples(test, rule)):
        if number == _FEW_SAMPLES and not may_retire:
            break
        trial = test.runner.trial(sample, "forced")
        passed += trial.verdict in ("passed", "refused")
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


def _samples(test: OpTest, rule: ExclusionRule) -> Iterator[Sample]:
    """Yields the samples that an exclusion covers, with extra ones for a rare defect."""
    spec, observer, samples = rule.entry.spec, test.runner.observer, test.samples
    route = observer.routes[test.key]
    others = [
        each.condition for each in route.all_exclusions if each is not rule and each.condition
    ]
    if route.envelope and route.envelope.origin != "untested":
        others.append(route.envelope.condition)
    seen: set[str] = set()
    shared: list[Sample] = []

    def own(specs: Iterable[SampleSpec]) -> Iterator[Sample]:
        for sample in map(test.sample, specs):
            if sample and sample.id not in seen and meets(sample.call, [rule.condition]):
                seen.add(sample.id)
                if others and meets(sample.call, others):
                    shared.append(sample)
                else:
                    yield sample

    if probes := spec.evidence and spec.evidence.probe and samples.probe(spec.evidence.probe):
        yield from own(probes)
        yield from shared
        return
    yield from own(test.specs)
    for _, whole in test.past_2_31():
        if meets(whole.whole, [rule.condition]):
            seen.add(whole.id)
            yield whole
    more = _MORE_SAMPLES * test.settings.depth
    yield from islice(own(islice(samples.combinations(), more * _DRAWS_PER_SAMPLE)), more)
    # Another exclusion's defect must not keep this one standing, unless they cannot be told apart.
    if len(shared) == len(seen):
        yield from shared
