"""Turns failures into proposals, and tests their conditions on fresh samples."""

import datetime
from collections.abc import Callable, Iterable, Sequence

from flagreg.manifest.entries import Evidence
from flagreg.ops.names import family
from flagreg.text import count
from flagreg.verify import rules
from flagreg.verify.journal import Trial
from flagreg.verify.proposal import Proposal, slug
from flagreg.verify.results import Platform
from flagreg.verify.rules import Clauses, Rule

ROUNDS = 3

Rerun = Callable[[int, list[str], tuple[Rule, ...]], Iterable[Trial]]
"""Tests some ops on the samples of a new round, with conditions in force."""


def propose(evidence: Iterable[Trial], rerun: Rerun, platform: Platform) -> list[Proposal]:
    trials: dict[str, list[Trial]] = {}
    learnt: dict[str, list[Clauses]] = {}

    def absorb(batch: Iterable[Trial]) -> list[str]:
        """The ops whose conditions are new, and so untested."""
        batch = list(batch)
        for trial in batch:
            trials.setdefault(trial.key, []).append(trial)
        failing = sorted({trial.key for trial in batch if trial.verdict == "failed"})
        learnt.update({key: rules.learn(trials[key]) for key in failing})
        return [key for key in failing if learnt[key] != [()]]

    untested = absorb(evidence)
    for number in range(1, ROUNDS + 1):
        if untested:
            in_force = tuple(
                Rule(key, clauses) for key, found in learnt.items() for clauses in found
            )
            untested = absorb(rerun(number, untested, in_force))
    # Fresh samples kept getting past these ops' conditions, so no narrow one can be trusted.
    learnt |= {key: [()] for key in untested}
    return _proposals(learnt, trials, platform)


def _proposals(
    learnt: dict[str, list[Clauses]], trials: dict[str, list[Trial]], platform: Platform
) -> list[Proposal]:
    """Ops that fail in the same way under the same condition share an entry."""
    groups: dict[tuple[Clauses, object], list[Trial]] = {}
    for key, found in sorted(learnt.items()):
        for clauses in found:
            failures = [
                t for t in trials[key] if t.verdict == "failed" and rules.covers(clauses, t)
            ]
            failures.sort(key=lambda trial: (trial.explained, len(trial.kinds)))
            groups.setdefault((clauses, (failures[0].manner, failures[0].kinds)), []).extend(
                failures
            )
    evidence = evidence_from(platform)
    return [_proposal(clauses, failures, evidence) for (clauses, _), failures in groups.items()]


def evidence_from(platform: Platform) -> Evidence:
    return Evidence(
        status="simulated" if platform.simulated else "reproduced",
        where=str(platform),
        date=datetime.date.today(),
    )


def _proposal(clauses: Clauses, failures: Sequence[Trial], evidence: Evidence) -> Proposal:
    first = failures[0]
    cause = " and ".join(first.kinds) or first.dtype
    return Proposal(
        id=slug(f"{family(first.key)} {cause}"),
        keys=tuple(dict.fromkeys(trial.key for trial in failures)),
        when=clauses,
        symptom=first.symptom or "raises",
        reason=f"{first.call}: {first.detail}. {count(len(failures), 'sample')} failed.",
        evidence=evidence,
    )
