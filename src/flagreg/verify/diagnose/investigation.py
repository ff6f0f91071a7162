"""One run of `flagreg diagnose`, from its settings to its results."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flagreg.ops.names import family
from flagreg.text import count, say
from flagreg.verify import proposing
from flagreg.verify.diagnose import exhibits, shadowing
from flagreg.verify.diagnose.bisection import Bisection
from flagreg.verify.diagnose.case import Case
from flagreg.verify.diagnose.results import Culprit, Diagnosis
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.supervisor import NEVER_REACHED, Inconclusive, Program, Run
from flagreg.verify.proposal import Proposal, slug
from flagreg.verify.rules import Clauses
from flagreg.verify.run import default_workers


@dataclass
class Investigation:
    program: Program
    orders: Orders
    diagnosis: Diagnosis
    folder: Path
    again: Sequence[str]
    """The command line of a diagnosis like this one."""

    def __post_init__(self) -> None:
        self._case, self._began = Case(), time.monotonic()
        self._unshadowed = False
        """Whether calls have been set aside since the last shadow run began."""

    def run(self, *, shadow: bool, bisect: bool, repeats: int) -> None:
        """`diagnosis` holds what was found, even if this is interrupted."""
        try:
            if shadow:
                self._shadow()
            if bisect:
                bisection = Bisection(self.program, self.orders, self._case, repeats)
                run = bisection.until_it_passes(self._shadow_again)
                self.diagnosis.calls = self.diagnosis.calls or dict(sorted(run.calls.items()))
                self._require_calls(run)
                self.diagnosis.passes = True
            elif not self.diagnosis.checked and not self._case.exhibits:
                raise Inconclusive("no call could be compared with the reference")
            self.diagnosis.complete = True
        except Inconclusive as problem:
            text = str(problem)
            self._case.problems.append(f"{text[0].upper()}{text[1:]}.")
            self.diagnosis.complete = True
        finally:
            self._conclude()

    def _shadow_again(self) -> bool:
        """A call that is set aside goes to the previous kernel, which may call other routed ops."""
        before = self._case.rules
        if self._unshadowed:
            self._shadow()
        return self._case.rules != before

    def _shadow(self) -> None:
        case, known = self._case, len(self._case.exhibits)
        run = shadowing.shadow(self.program, self.orders, case)
        self._unshadowed, new = run.orders.rules != case.rules, case.exhibits[known:]
        self.diagnosis.calls = dict(sorted(run.calls.items()))
        self.diagnosis.checked = dict(sorted(run.checked.items()))
        if new:
            say(f"trying {count(len(new), 'reproducer')}")
        exhibits.write(case.exhibits, self.folder, self.again)
        exhibits.try_out(new, self.folder, self.orders.timeout, default_workers())
        for exhibit in new:
            if exhibit.culprit.reproduces is False and not exhibit.culprit.values_saved:
                case.depends_on_values(exhibit.culprit.op)
        if run.failed:
            raise Inconclusive(
                "the program fails on the reference's results too, so the rest of it was not "
                f"checked: {run.last_words()} (see {run.log})"
            )
        self._require_calls(run)

    def _require_calls(self, run: Run) -> None:
        if not (run.reached or self._case.exhibits):
            raise Inconclusive(NEVER_REACHED)

    def _conclude(self) -> None:
        case, diagnosis, runs = self._case, self.diagnosis, self.program.runs
        exhibits.write(case.exhibits, self.folder, self.again)
        diagnosis.culprits = [exhibit.culprit for exhibit in case.with_conditions()]
        diagnosis.platform, diagnosis.problems = self.program.platform, case.problems
        diagnosis.unchecked = {reason: sorted(keys) for reason, keys in case.unchecked.items()}
        diagnosis.runs, diagnosis.seconds = len(runs), round(time.monotonic() - self._began, 1)

    def proposals(self) -> list[Proposal]:
        def proposal(culprit: Culprit, when: Clauses) -> Proposal:
            assert self.diagnosis.platform is not None
            # Neither the program's values nor its output belong in a manifest.
            error = f", with a relative error of {culprit.error:.2g}" if culprit.error else ""
            reason = f"{culprit.call}: {culprit.detail.partition(', such as ')[0]}{error}."
            if culprit.found_by == "bisection":
                company = " and ".join(["it", *culprit.together_with])
                reason = f"Bisection finds that a program fails with {company} on FlagGems."
            return Proposal(
                id=slug(f"{family(culprit.op)} {culprit.symptom}"),
                keys=(culprit.op,),
                when=when,
                symptom=culprit.symptom,
                reason=reason,
                evidence=proposing.evidence_from(self.diagnosis.platform),
            )

        return [proposal(self._case.culprit_for(rule), rule.clauses) for rule in self._case.rules]
