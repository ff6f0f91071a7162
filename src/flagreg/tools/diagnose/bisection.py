"""Finds the ops that change the program's own verdict, which is its exit status."""

import math
from collections.abc import Callable

from flagreg.manifest.entries import Symptom
from flagreg.review.results.diagnose import Culprit
from flagreg.rules.conditions import ALWAYS
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.supervisor import Inconclusive, Program, Run
from flagreg.text import count, say
from flagreg.tools.diagnose import search
from flagreg.tools.diagnose.findings import Finding, Findings
from flagreg.tools.diagnose.search import Flaky, Ops, Oracle

STILL_IN_USE = (
    "The host's own code and the manifest's repairs were still in use: to rule the repairs out, "
    'run it under an overlay with provider.repairs = "never"'
)
_CANNOT_TEST = 125  # as in `git bisect run`
_SIGNALLED = range(128 + 1, 128 + 32)  # as a shell reports it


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
            run = self._runs[frozenset()]
            raise Inconclusive(
                f"the program fails with no op on FlagGems too: {run.outcome()} (see {run.log}). "
                + STILL_IN_USE
            )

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
        program = self._program
        # A program cannot be quiet for longer than a whole run of it takes.
        longest = max((run.seconds for run in program.runs if run.status == 0), default=math.inf)
        current = {
            "diverted": self._findings.diverted,
            "only": self._options.only if ops is None else ops,
        }
        options = self._options.model_copy(update=current)
        aside = ", less the calls set aside" * bool(options.diverted and ops != frozenset())
        say(f"run {len(program.runs) + 1}: {_named(ops)} on FlagGems{aside}")
        run = program.run(
            options, on_record=self._findings.on_record, silence=longest + options.timeout
        )
        if run.status == _CANNOT_TEST:
            raise Inconclusive(f"the program says that it cannot be tested: {run.outcome()}")
        self._runs[ops] = run
        return run.failed
