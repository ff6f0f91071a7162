"""One run of `flagreg diagnose`, from its settings to its results."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flagreg.aten.names import family
from flagreg.manifest.models import Provider
from flagreg.review.results.diagnose import Culprit, Diagnosis
from flagreg.rules.conditions import Condition
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.supervisor import NEVER_REACHED, Inconclusive, Program, Run
from flagreg.testing.proposals.writing import Proposal, evidence_from, slug
from flagreg.text import count, say
from flagreg.tools.diagnose import reproducers, shadowing, summary
from flagreg.tools.diagnose.bisection import Bisection, FailsAnyway
from flagreg.tools.diagnose.causes.run import explain
from flagreg.tools.diagnose.findings import Findings

_MOST_ROUNDS = 3


@dataclass
class Diagnoser:
    program: Program
    options: RunOptions
    diagnosis: Diagnosis
    provider: Provider
    folder: Path
    again: Sequence[str]
    """The command line of a diagnosis like this one."""
    variations: int
    """How many may be run for each failing call."""

    def __post_init__(self) -> None:
        self._findings, self._began = Findings(), time.monotonic()
        self._unshadowed = False
        """Whether calls have been set aside since the last shadow run began."""

    def run(self, *, shadow: bool, bisect: bool, repeats: int) -> None:
        """Fills in `diagnosis`, even if it is interrupted."""
        try:
            self._search(shadow=shadow, bisect=bisect, repeats=repeats)
            self.diagnosis.complete = True
        except Inconclusive as problem:
            text = str(problem)
            self._findings.problems.append(f"{text[0].upper()}{text[1:]}.")
            self.diagnosis.complete = True
        finally:
            self._conclude()

    def _search(self, *, shadow: bool, bisect: bool, repeats: int) -> None:
        bisection = Bisection(self.program, self.options, self._findings, repeats)
        try:
            if shadow:
                self._shadow()
            run = bisection.until_it_passes(self._shadow_again) if bisect else None
        except FailsAnyway as failure:
            if not (bisect and bisection.blame_generated(failure.run)):
                raise
            self._search(shadow=shadow, bisect=bisect, repeats=repeats)
            return
        if run:
            self.diagnosis.calls = self.diagnosis.calls or dict(sorted(run.counts.calls.items()))
            self._require_calls(run)
            self.diagnosis.passes = True
        elif not self.diagnosis.checked and not self._findings.found:
            raise Inconclusive("no call could be compared with the reference")

    def _shadow_again(self) -> bool:
        """Runs shadow mode again: a diverted call's previous kernel may call other routed ops."""
        before = self._findings.diverted
        if self._unshadowed:
            self._shadow()
        return self._findings.diverted != before

    def _shadow(self) -> None:
        """Runs shadow mode until no call has gone unchecked under a condition that was dropped."""
        for _ in range(_MOST_ROUNDS):
            relied_on, final = self._shadow_once().options.diverted, self._findings.diverted
            if all(
                any(each.covers(old) for each in final.get(key, ()))
                for key, found in relied_on.items()
                for old in found
            ):
                return

    def _shadow_once(self) -> Run:
        findings, known = self._findings, len(self._findings.found)
        run = shadowing.shadow(self.program, self.options, findings)
        new = findings.found[known:]
        self.diagnosis.calls = dict(sorted(run.counts.calls.items()))
        self.diagnosis.checked = dict(sorted(run.counts.checked.items()))
        if new:
            say(f"trying {count(len(new), 'reproducer')}")
        reproducers.write(findings.found, self.folder, self.again)
        reproducers.run(new, self.folder, self.options.timeout, self.provider)
        failures = findings.to_vary() if self.variations else {}
        for key, causes in explain(failures, self.program, self.options.timeout, self.variations):
            findings.explain(key, causes)
        for culprit in (finding.culprit for finding in new):
            by_values = culprit.reproduces is False and not culprit.values_saved
            if by_values and not findings.is_explained(culprit.op):
                findings.depends_on_values(culprit.op)
        self._unshadowed = run.options.diverted != findings.diverted
        if run.failed:
            why = "the program fails on the reference's results too, so the rest was not checked"
            raise FailsAnyway(why, run)
        self._require_calls(run)
        return run

    def _require_calls(self, run: Run) -> None:
        if not (run.reached or self._findings.found):
            raise Inconclusive(NEVER_REACHED)

    def _conclude(self) -> None:
        findings, diagnosis, runs = self._findings, self.diagnosis, self.program.runs
        reproducers.write(findings.found, self.folder, self.again)
        diagnosis.culprits = [finding.culprit for finding in findings.with_conditions()]
        diagnosis.platform, diagnosis.problems = self.program.platform, findings.problems
        diagnosis.unchecked = {reason: sorted(keys) for reason, keys in findings.unchecked.items()}
        diagnosis.runs, diagnosis.seconds = len(runs), round(time.monotonic() - self._began, 1)

    def proposals(self) -> list[Proposal]:
        def proposal(culprit: Culprit, when: Condition) -> Proposal:
            assert self.diagnosis.platform is not None
            # Neither the program's values nor its output belong in a manifest.
            error = f", with a relative error of {culprit.error:.2g}" if culprit.error else ""
            reason = f"{culprit.call}: {culprit.detail.partition(', such as ')[0]}{error}."
            if cause := self._findings.cause_of(culprit.op, when):
                reason += f" {summary.verdict(cause)}"
            elif culprit.generated:
                reason = (
                    "Bisection finds that a program fails if torch.compile generates its kernel."
                )
            elif culprit.found_by == "bisection":
                company = " and ".join(["it", *culprit.together_with])
                reason = f"Bisection finds that a program fails with {company} on FlagGems."
            return Proposal(
                id=slug(f"{family(culprit.op)} {culprit.symptom}"),
                keys=(culprit.op,),
                when=when,
                symptom=culprit.symptom,
                reason=reason,
                evidence=evidence_from(self.diagnosis.platform),
                is_of_generated=culprit.generated,
            )

        diverted = [(key, when) for key, found in self._findings.diverted.items() for when in found]
        return [proposal(self._findings.culprit_for(key, when), when) for key, when in diverted]
