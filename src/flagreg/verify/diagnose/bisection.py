"""Finds the ops that change the program's own verdict, which is its exit status."""

import math
from collections.abc import Callable

from flagreg.manifest.entries import Symptom
from flagreg.text import count, say
from flagreg.verify.diagnose import search
from flagreg.verify.diagnose.case import Case, Exhibit
from flagreg.verify.diagnose.results import Culprit
from flagreg.verify.diagnose.search import Flaky, Ops, Oracle
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.supervisor import Inconclusive, Program, Run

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
    def __init__(self, program: Program, orders: Orders, case: Case, repeats: int) -> None:
        self._program, self._orders, self._case, self._repeats = program, orders, case, repeats
        self._runs: dict[Ops | None, Run] = {}

    def until_it_passes(self, cheaper: Callable[[], bool]) -> Run:
        """Set culprits aside, and return the run that then passes. Raises `Inconclusive`.

        `cheaper` is tried before each search, and says whether it has set anything aside.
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
                f"the program fails with no op on FlagGems too: {run.last_words()} (see {run.log})"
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
                detail=f"the program fails with {company} on FlagGems: {run.last_words()}",
                together_with=others,
                **dict(run.reached.get(key) or whole.reached[key]),
            )
            self._case.convict(Exhibit(culprit))
        # Any one of them is enough, and the least used costs the least.
        self._case.conditions[min(found, key=lambda key: (whole.calls[key], key))] = [()]

    def _fails(self, ops: Ops | None) -> bool:
        program = self._program
        # A program cannot be quiet for longer than a whole run of it takes.
        longest = max((run.seconds for run in program.runs if run.status == 0), default=math.inf)
        current = {"rules": self._case.rules, "only": self._orders.only if ops is None else ops}
        orders = self._orders.model_copy(update=current)
        aside = ", less the calls set aside" * bool(orders.rules and ops != frozenset())
        say(f"run {len(program.runs) + 1}: {_named(ops)} on FlagGems{aside}")
        run = program.run(orders, hear=self._case.hear, silence=longest + orders.timeout)
        if run.status == _CANNOT_TEST:
            raise Inconclusive(f"the program says that it cannot be tested: {run.last_words()}")
        self._runs[ops] = run
        return run.failed
