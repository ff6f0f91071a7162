"""Finds the ops that change the program's own verdict, which is its exit status."""

import math
from collections.abc import Callable

from flagreg.manifest.entries import Symptom
from flagreg.review.results.diagnose import Culprit, Source
from flagreg.rules.conditions import ALWAYS
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.supervisor import Inconclusive, Program, Run
from flagreg.text import count, say
from flagreg.tools.diagnose import search
from flagreg.tools.diagnose.findings import Finding, Findings
from flagreg.tools.diagnose.search import Flaky, Ops, Oracle

_STILL_IN_USE = (
    "The host's own code and the manifest's repairs were still in use: to rule the repairs out, "
    'run it under an overlay with provider.repairs = "never"'
)
_CANNOT_TEST = 125  # as in `git bisect run`
_SIGNALLED = range(128 + 1, 128 + 32)  # as a shell reports it


class FailsAnyway(Inconclusive):
    """The program fails although no result comes from FlagGems."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(f"{message}: {run.outcome()} (see {run.log}). {_STILL_IN_USE}")
        self.run = run


def _named(ops: Ops | None) -> str:
    if ops is None:
        return "all ops"
    return (
        ", ".join(sorted(ops)) if 0 < len(ops) <= 3 else count(len(ops), "op") if ops else "no op"
    )


def _symptom(run: Run) -> Symptom:
    if run.status is None:
        return "hang"
    return "abort" if run.status < 0 or run.status in _SIGNALLED else "wrong-result"


class Bisection:
    def __init__(
        self, program: Program, options: RunOptions, findings: Findings, repeats: int
    ) -> None:
        self._program, self._options, self._findings, self._repeats = (
            program,
            options,
            findings,
            repeats,
        )
        self._runs: dict[Ops | None, Run] = {}

    def until_it_passes(self, cheaper: Callable[[], bool]) -> Run:
        """Diverts culprits, and returns the run that then passes. Raises `Inconclusive`.

        `cheaper` is tried before each search, and says whether it has diverted anything.
        """
        oracle = Oracle(self._fails, self._repeats)
        try:
            if not self._program.runs:  # or else a shadow run has passed, on the reference
                self._control(oracle)
            while oracle.fails(None):
                if not cheaper():
                    self._control(oracle)
                    oracle.always_fails(None)
                    self._find(oracle)
                oracle.forget()
        except Flaky as flaky:
            evidence = "its runs contradict each other"
            if flaky.runs:
                evidence = (
                    f"with {_named(flaky.ops)} on FlagGems, it failed {flaky.failures} of "
                    f"{flaky.runs} runs"
                )
            raise Inconclusive(
                f"the program's verdict is flaky, so bisection blames no op for it: {evidence}. "
                "Seed it, or widen its tolerance"
            ) from None
        return self._runs[None]

    def _control(self, oracle: Oracle) -> None:
        if oracle.always_fails(()):
            raise FailsAnyway(
                "the program fails with no op on FlagGems too", self._runs[frozenset()]
            )

    def blame_generated(self, failed: Run) -> bool:
        """Sets aside an op whose generated kernel breaks the program. False if none does."""
        oracle = Oracle(self._fails_generating, self._repeats)
        suspects = [key for key in failed.generated if key not in self._findings.diverted]
        try:
            if not suspects or oracle.fails(()):
                return False
            found = sorted(search.minimal(suspects, oracle), key=suspects.index)
        except Flaky:
            return False
        # An op comes before the parts that it is decomposed into, and the cause is in a part.
        *others, key = found
        run = self._runs[frozenset(found)]
        culprit = Culprit(
            op=key,
            found_by="bisection",
            symptom=_symptom(run),
            detail=f"the program fails if torch.compile generates its kernel: {run.outcome()}",
            call=f"{key}, in compiled code",
            operands=[],
            source=Source(),
            generated=True,
            together_with=others,
        )
        self._findings.add(Finding(culprit))
        self._findings.conditions[key] = [ALWAYS]
        return True

    def _fails_generating(self, ops: Ops | None) -> bool:
        say(f"run {len(self._program.runs) + 1}: {_named(ops)} in generated kernels")
        return self._fails_with(ops, only=frozenset(), generated=ops)

    def _find(self, oracle: Oracle) -> None:
        whole = self._runs[None]
        found = search.minimal(list(whole.reached), oracle)
        run = self._runs[frozenset(found)]
        for key in sorted(found):
            others = sorted(set(found) - {key})
            company = f"it and {', '.join(others)}" if others else "it alone"
            culprit = Culprit(
                op=key,
                found_by="bisection",
                symptom=_symptom(run),
                detail=f"the program fails with {company} on FlagGems: {run.outcome()}",
                together_with=others,
                **dict(run.reached.get(key) or whole.reached[key]),
            )
            self._findings.add(Finding(culprit))
        # Any one of them is enough, and the least used costs the least.
        self._findings.conditions[min(found, key=lambda key: (whole.counts.calls[key], key))] = [
            ALWAYS
        ]

    def _fails(self, ops: Ops | None) -> bool:
        aside = ", less the calls set aside" * bool(self._findings.diverted and ops != frozenset())
        say(f"run {len(self._program.runs) + 1}: {_named(ops)} on FlagGems{aside}")
        return self._fails_with(ops, only=self._options.only if ops is None else ops)

    def _fails_with(self, ops: Ops | None, **chosen: Ops | None) -> bool:
        program = self._program
        # A program cannot be quiet for longer than a whole run of it takes.
        longest = max((run.seconds for run in program.runs if run.status == 0), default=math.inf)
        options = self._options.model_copy(update={"diverted": self._findings.diverted, **chosen})
        run = program.run(
            options, on_record=self._findings.on_record, silence=longest + options.timeout
        )
        if run.status == _CANNOT_TEST:
            raise Inconclusive(f"the program says that it cannot be tested: {run.outcome()}")
        self._runs[ops] = run
        return run.failed
