"""The evidence that has been gathered so far, and the calls that it sets aside."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from flagreg.text import say
from flagreg.verify import rules
from flagreg.verify.diagnose.results import Culprit
from flagreg.verify.journal import Trial
from flagreg.verify.program.logbook import Entry, Failure
from flagreg.verify.program.supervisor import Death
from flagreg.verify.rules import Clauses, Rule

_MOST_DEATHS = 3


@dataclass(frozen=True)
class Exhibit:
    culprit: Culprit
    failure: Failure | None = None
    """None for a culprit that bisection found."""


@dataclass
class Case:
    exhibits: list[Exhibit] = field(default_factory=list)
    conditions: dict[str, list[Clauses]] = field(default_factory=dict)
    unchecked: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    problems: list[str] = field(default_factory=list)
    _trials: defaultdict[str, list[Trial]] = field(default_factory=lambda: defaultdict(list))

    @property
    def keys(self) -> set[str]:
        return {exhibit.culprit.op for exhibit in self.exhibits}

    @property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(Rule(key, when) for key, found in self.conditions.items() for when in found)

    def hear(self, entry: Entry) -> None:
        if entry.unchecked:
            self.unchecked[entry.unchecked][entry.key] = None
        if entry.passed:
            self._trials[entry.key].append(entry.passed)
        if entry.failure:
            self._add(entry.failure)

    def blame(self, death: Death) -> None:
        assert death.flight.failure is not None
        failure, symptom = death.flight.failure, "hang" if death.hung else "abort"
        found = {"symptom": symptom, "detail": death.detail, "died": True}
        self._add(failure.model_copy(update={"trial": failure.trial.model_copy(update=found)}))

    def _add(self, failure: Failure) -> None:
        trial = failure.trial
        self._trials[trial.key].append(trial)
        known = {(exhibit.culprit.op, exhibit.culprit.symptom) for exhibit in self.exhibits}
        if failure.sighting and (trial.key, trial.symptom) not in known:
            culprit = Culprit(
                op=trial.key,
                found_by="shadow",
                symptom=trial.symptom or "raises",
                detail=trial.detail,
                error=trial.mismatch.error if trial.mismatch else None,
                reference="CPU" if failure.on_cpu else "previous kernel",
                **dict(failure.sighting),
            )
            self.convict(Exhibit(culprit, failure))

    def convict(self, exhibit: Exhibit) -> None:
        self.exhibits.append(exhibit)
        say(f"found {exhibit.culprit.op}: {exhibit.culprit.detail}")

    def learn(self) -> None:
        """Cover each failure. A condition that a run has relied on is never taken back."""
        for key, trials in self._trials.items():
            known = self.conditions.get(key, [])
            failures = [trial for trial in trials if trial.verdict == "failed"]
            passes = [trial for trial in trials if trial.verdict == "passed"]
            new = [t for t in failures if not any(rules.covers(when, t) for when in known)]
            # What also holds of a call that passes cannot be why this one fails: its values are.
            alike = {trial.facts for trial in passes}
            new = [_by_dtype(t) if t.facts in alike or t.statistical else t for t in new]
            found = known + (rules.learn(new + passes) if new else [])
            if () in found or sum(trial.died for trial in failures) >= _MOST_DEATHS:
                found = [()]
            if found:
                self.conditions[key] = found

    def depends_on_values(self, key: str) -> None:
        """Made-up values of the same layout pass, so no condition on the layout can be trusted."""
        trials = self._trials[key]
        trials[:] = [_by_dtype(t) if t.verdict == "failed" else t for t in trials]
        if self.conditions[key] != [()]:
            died = any(trial.died for trial in trials)
            self.conditions[key] = [()] if died else []
            self.learn()

    def culprit_for(self, rule: Rule) -> Culprit:
        """The finding that best explains a rule."""
        own = [exhibit for exhibit in self.exhibits if exhibit.culprit.op == rule.key]
        if not rule.clauses:
            return own[-1].culprit
        covered = (e for e in own if e.failure and rules.covers(rule.clauses, e.failure.trial))
        return next(covered, own[0]).culprit

    def with_conditions(self) -> list[Exhibit]:
        def conditioned(culprit: Culprit) -> Culprit:
            found = self.conditions.get(culprit.op, [])
            when = [f"{{ {', '.join(clauses)} }}" for clauses in found if clauses]
            return culprit.model_copy(update={"when": when, "set_aside": bool(found)})

        return [replace(exhibit, culprit=conditioned(exhibit.culprit)) for exhibit in self.exhibits]


def _by_dtype(trial: Trial) -> Trial:
    facts = frozenset(fact for fact in trial.facts if "dtypes = [" in fact)
    return trial.model_copy(update={"facts": facts})
