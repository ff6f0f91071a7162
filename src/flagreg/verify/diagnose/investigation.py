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
from flagreg.verify.program.supervisor import Inconclusive, Program, Run
from flagreg.verify.proposal import Proposal, slug
from flagreg.verify.rules import Clauses
from flagreg.verify.run import default_workers

_NEVER_REACHED = (
    "no call reached a FlagGems kernel, so nothing was tested: the program must put its tensors on "
    "the manifest's device, and call ops that the manifest routes"
)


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

    def run(self, *, shadow: bool, bisect: bool, repeats: int) -> None:
        """`diagnosis` holds what was found, even if this is interrupted."""
        try:
            if shadow:
                self._shadow()
            if bisect:
                run = Bisection(self.program, self.orders, self._case, repeats).until_it_passes()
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

    def _shadow(self) -> None:
        case = self._case
        run = shadowing.shadow(self.program, self.orders, case)
        self.diagnosis.checked = dict(sorted(run.checked.items()))
        if case.exhibits:
            say(f"trying {count(len(case.exhibits), 'reproducer')}")
        exhibits.write(case.exhibits, self.folder, self.again)
        exhibits.try_out(case.exhibits, self.folder, self.orders.timeout, default_workers())
        for exhibit in case.exhibits:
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
            raise Inconclusive(_NEVER_REACHED)

    def _conclude(self) -> None:
        case, diagnosis, runs = self._case, self.diagnosis, self.program.runs
        exhibits.write(case.exhibits, self.folder, self.again)
        diagnosis.culprits = [exhibit.culprit for exhibit in case.with_conditions()]
        diagnosis.platform, diagnosis.problems = self.program.platform, case.problems
        diagnosis.unchecked = {reason: sorted(keys) for reason, keys in case.unchecked.items()}
        if runs:
            longest = max(runs, key=lambda run: run.calls.total())
            diagnosis.calls = dict(sorted(longest.calls.items()))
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
