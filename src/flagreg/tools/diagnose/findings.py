"""The culprits that have been found so far, and the conditions that divert their calls."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from flagreg.review.results.diagnose import Cause, Culprit
from flagreg.rules.conditions import ALWAYS, Condition, DTypes
from flagreg.testing.program.records import Failure, Record
from flagreg.testing.program.supervisor import Death
from flagreg.testing.proposals import learning
from flagreg.testing.proposals.vocabulary import Candidates
from flagreg.testing.trial import Trial
from flagreg.text import say

_MOST_DEATHS = 3


@dataclass(frozen=True)
class Finding:
    culprit: Culprit
    failure: Failure | None = None
    """None for a culprit that bisection found."""


@dataclass
class Findings:
    found: list[Finding] = field(default_factory=list)
    conditions: Candidates = field(default_factory=dict)
    unchecked: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    problems: list[str] = field(default_factory=list)
    _trials: defaultdict[str, list[Trial]] = field(default_factory=lambda: defaultdict(list))
    _causes: dict[str, dict[Condition, Cause]] = field(default_factory=dict)
    _varied: dict[str, int] = field(default_factory=dict)
    """By op, how many of its trials there were when its failures were last taken to be varied."""

    @property
    def keys(self) -> set[str]:
        return {finding.culprit.op for finding in self.found}

    @property
    def diverted(self) -> Candidates:
        return {key: list(found) for key, found in self.conditions.items() if found}

    def on_record(self, record: Record) -> None:
        if record.unchecked:
            self.unchecked[record.unchecked][record.key] = None
        if record.passed:
            self._trials[record.key].append(record.passed)
        if record.failure:
            self._add(record.failure)

    def blame(self, death: Death) -> None:
        failure, symptom = death.pending, "hang" if death.hung else "abort"
        found = {"symptom": symptom, "detail": death.detail, "died": True}
        self._add(failure.model_copy(update={"trial": failure.trial.model_copy(update=found)}))

    def _add(self, failure: Failure) -> None:
        trial = failure.trial
        self._trials[trial.key].append(trial)
        known = {(finding.culprit.op, finding.culprit.symptom) for finding in self.found}
        if failure.call_site and (trial.key, trial.symptom) not in known:
            culprit = Culprit(
                op=trial.key,
                found_by="shadow",
                symptom=trial.symptom or "raises",
                detail=trial.detail,
                error=trial.mismatch.error if trial.mismatch else None,
                reference="CPU" if failure.on_cpu else "previous kernel",
                **dict(failure.call_site),
            )
            self.add(Finding(culprit, failure))

    def add(self, finding: Finding) -> None:
        self.found.append(finding)
        say(f"found {finding.culprit.op}: {finding.culprit.detail}")

    def learn(self) -> None:
        """Covers each failure with a condition, from the program's calls alone."""
        for key, trials in self._trials.items():
            known = self.conditions.get(key, [])
            failures = [trial for trial in trials if trial.verdict == "failed"]
            passes = [trial for trial in trials if trial.verdict == "passed"]
            new = [t for t in failures if not any(t.meets(when) for when in known)]
            # What also holds of a call that passes cannot be why this one fails: its values are.
            alike = {trial.facts for trial in passes}
            new = [_by_dtype(t) if t.facts in alike or t.statistical else t for t in new]
            found = known + (learning.learn(new + passes) if new else [])
            if ALWAYS in found or sum(t.died for t in self._unexplained(key)) >= _MOST_DEATHS:
                found = [ALWAYS]
            if found:
                self.conditions[key] = found

    def _unexplained(self, key: str, start: int = 0) -> list[Trial]:
        failures = (trial for trial in self._trials[key][start:] if trial.verdict == "failed")
        return [t for t in failures if not any(map(t.meets, self._causes.get(key, ())))]

    def to_vary(self) -> dict[str, list[Trial]]:
        """By op, the new failures that no tested condition covers."""
        found = {key: self._unexplained(key, self._varied.get(key, 0)) for key in self._trials}
        self._varied = {key: len(trials) for key, trials in self._trials.items()}
        return {key: trials for key, trials in found.items() if trials}

    def explain(self, key: str, causes: list[tuple[Condition, Cause]]) -> None:
        """Puts tested conditions in the place of those learnt from the program's calls."""
        if causes:
            tested = self._causes[key] = self._causes.get(key, {}) | dict(causes)
            self.conditions[key] = [
                each for each in tested if not any(c != each and c.covers(each) for c in tested)
            ]
            self.learn()

    def is_explained(self, key: str) -> bool:
        return key in self._causes

    def cause_of(self, key: str, when: Condition) -> Cause | None:
        return self._causes.get(key, {}).get(when)

    def depends_on_values(self, key: str) -> None:
        """Forgets an op's conditions on layout, because other values pass in the same layout."""
        trials = self._trials[key]
        trials[:] = [_by_dtype(t) if t.verdict == "failed" else t for t in trials]
        if self.conditions[key] != [ALWAYS]:
            died = any(trial.died for trial in trials)
            self.conditions[key] = [ALWAYS] if died else []
            self.learn()

    def culprit_for(self, key: str, when: Condition) -> Culprit:
        """The finding that best explains a condition."""
        own = [finding for finding in self.found if finding.culprit.op == key]
        if not when:
            return own[-1].culprit
        covered = (e for e in own if e.failure and e.failure.trial.meets(when))
        return next(covered, own[0]).culprit

    def with_conditions(self) -> list[Finding]:
        def conditioned(culprit: Culprit) -> Culprit:
            found = self.conditions.get(culprit.op, [])
            when = [f"{{ {condition.toml} }}" for condition in found if condition]
            causes = [cause for each in found if (cause := self.cause_of(culprit.op, each))]
            return culprit.model_copy(
                update={"when": when, "set_aside": bool(found), "causes": causes}
            )

        return [replace(finding, culprit=conditioned(finding.culprit)) for finding in self.found]


def _by_dtype(trial: Trial) -> Trial:
    facts = frozenset(fact for fact in trial.facts if isinstance(fact, DTypes))
    return trial.model_copy(update={"facts": facts})
