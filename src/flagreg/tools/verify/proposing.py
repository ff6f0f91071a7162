"""Turns failures into proposals, and tests their conditions on fresh samples."""

from collections.abc import Callable, Iterable, Sequence

from flagreg.aten.names import family
from flagreg.manifest.entries import Evidence
from flagreg.review.results.verify import Platform
from flagreg.rules.conditions import ALWAYS, Condition
from flagreg.testing.proposals import learning
from flagreg.testing.proposals.vocabulary import Candidates
from flagreg.testing.proposals.writing import Proposal, evidence_from, slug
from flagreg.testing.trial import Trial
from flagreg.text import count

ROUNDS = 3

Rerun = Callable[[int, list[str], Candidates], Iterable[Trial]]
"""Tests some ops on the samples of a new round, with conditions in force."""


def propose(evidence: Iterable[Trial], rerun: Rerun, platform: Platform) -> list[Proposal]:
    trials: dict[str, list[Trial]] = {}
    learnt: dict[str, list[Condition]] = {}

    def learn(batch: Iterable[Trial]) -> list[str]:
        """Learns from trials. Returns the ops whose conditions are new, and so untested."""
        batch = list(batch)
        for trial in batch:
            trials.setdefault(trial.key, []).append(trial)
        failing = sorted({trial.key for trial in batch if trial.verdict == "failed"})
        learnt.update({key: learning.learn(trials[key]) for key in failing})
        return [key for key in failing if learnt[key] != [ALWAYS]]

    untested = learn(evidence)
    for number in range(1, ROUNDS + 1):
        if untested:
            untested = learn(rerun(number, untested, dict(learnt)))
    # Fresh samples kept getting past these ops' conditions, so no narrow one can be trusted.
    learnt |= {key: [ALWAYS] for key in untested}
    return _proposals(learnt, trials, platform)


def _proposals(
    learnt: dict[str, list[Condition]], trials: dict[str, list[Trial]], platform: Platform
) -> list[Proposal]:
    """Gives ops that fail in the same way, under the same condition, one entry."""
    groups: dict[tuple[Condition, object], list[Trial]] = {}
    for key, found in sorted(learnt.items()):
        for condition in found:
            failures = [t for t in trials[key] if t.verdict == "failed" and t.meets(condition)]
            failures.sort(key=lambda trial: (trial.explained, len(trial.kinds)))
            groups.setdefault(
                (condition, (failures[0].failure_kind, failures[0].kinds)), []
            ).extend(failures)
    evidence = evidence_from(platform)
    return [_proposal(condition, failures, evidence) for (condition, _), failures in groups.items()]


def _proposal(condition: Condition, failures: Sequence[Trial], evidence: Evidence) -> Proposal:
    first = failures[0]
    cause = " and ".join(first.kinds) or first.dtype
    call = first.call + ", compiled" * first.compiled
    return Proposal(
        id=slug(f"{family(first.key)} {cause}"),
        keys=tuple(dict.fromkeys(trial.key for trial in failures)),
        when=condition,
        symptom=first.symptom or "raises",
        reason=f"{call}: {first.detail}. {count(len(failures), 'sample')} failed.",
        evidence=evidence,
        is_of_generated=first.compiled,
        is_of_repair=any(trial.repaired for trial in failures),
    )
