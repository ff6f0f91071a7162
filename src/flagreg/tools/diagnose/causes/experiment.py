"""Decides which variations of a failing call to run. This needs no torch."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Protocol

from flagreg.review.results.diagnose import Cause, Variation
from flagreg.rules.conditions import Condition, DTypes
from flagreg.testing.proposals.vocabulary import COSTS
from flagreg.testing.trial import Trial
from flagreg.tools.diagnose.causes import choice
from flagreg.tools.diagnose.causes.choice import Result, Steps

_UNDOING = (
    *("dense", "aligned", "on-device", "not-empty", "not-0-dim", "tensors-for-numbers"),
    *("unbroadcast", "one-dtype:first", "one-dtype:last"),
)
_DRAWS = ("plain-values:1", "plain-values:2")
_OF_ARGUMENTS = ("argument", "flag", "absent")
_RARE = {f"in-dtype:{n}" for n in ("float64", "complex64", "int16", "int8", "uint8", "bool")}
_SMALL = 1024
"""A call with no more elements than this is not shrunk."""
_DEATH, _HANG = 4, 20
"""What each costs, in variations: one needs a new worker, and the other the whole timeout."""
_FEW = 3
"""The variations that are run only to confirm a condition, where they may kill the worker."""


class Variations(Protocol):
    """Builds and runs the variations of one call."""

    def offers(self, steps: Steps) -> tuple[list[int], list[str]]:
        """A variation's sizes, and steps that suit it."""

    def prepare(self, steps: Steps) -> Trial | None:
        """A variation's trial before it has run, or None if there is no such call."""

    def attempt(self, trial: Trial) -> Trial:
        """Runs the variation that was prepared last."""


class _Spent(Exception):
    """No more variations may be run."""


class Experiment:
    """Changes one thing at a time, and keeps each simplification that leaves the call failing."""

    def __init__(self, variations: Variations, failure: Trial, budget: int) -> None:
        self._variations, self._failure, self._budget = variations, failure, budget
        self._results: dict[Steps, Result | None] = {}
        self._simplest: Steps = ()
        self._by_values = failure.statistical
        self._settled: set[str] = set()
        """The kinds of step that have been tried in full, so that a pass may support a clause."""

    def run(self) -> tuple[Condition, Cause] | None:
        """Finds the condition. None if the call could not be run outside the program."""
        complete = False
        with suppress(_Spent):
            if self._fails_alone():
                self._isolate()
                self._test_both_sides()
            complete = True
        results = self._evidence()
        if not any(each.failed or not each.steps for each in results):
            return None
        condition = self._condition()
        depends_on = "values" if self._by_values else "condition" if condition else "nothing"
        simplest = self._results.get(self._simplest)
        return condition, Cause(
            depends_on=depends_on if any(each.failed for each in results) else "program",
            when=f"{{ {condition.toml} }}" if condition else None,
            simplest=simplest.trial.call if simplest else self._failure.call,
            inside=[_variation(each) for each in results if each.trial.meets(condition)],
            outside=[_variation(each) for each in results if not each.trial.meets(condition)],
            complete=complete,
        )

    def _evidence(self) -> list[Result]:
        return [each for each in self._results.values() if each]

    def _condition(self) -> Condition:
        facts = self._failure.facts
        if self._by_values:
            # A cast changes values too, so one dtype's pass does not clear its neighbours.
            facts = frozenset(f for f in facts if isinstance(f, DTypes) and f in COSTS)
        return choice.choose(facts, self._evidence(), self._settled)

    def _try(self, steps: Steps, *, controlled: bool = True) -> Result | None:
        """Runs a variation. None if it shows nothing."""
        if steps not in self._results:
            if self._budget <= 0:
                raise _Spent
            self._results[steps] = None
            if (trial := self._variations.prepare(steps)) and not self._is_needless(steps, trial):
                trial = self._variations.attempt(trial)
                self._budget -= _HANG if trial.symptom == "hang" else _DEATH if trial.died else 1
                if trial.verdict in ("passed", "failed"):
                    self._results[steps] = Result(
                        steps, trial, controlled and not self._is_other(steps, trial)
                    )
        return self._results[steps]

    def _is_other(self, steps: Steps, trial: Trial) -> bool:
        """Whether a variation fails in another way, in a dtype that kernels often get wrong."""
        if trial.verdict != "failed" or _RARE.isdisjoint(steps):
            return False
        return all(
            _how(trial) != _how(r.trial) for r in self._evidence() if r.failed and r.controlled
        )

    def _is_needless(self, steps: Steps, trial: Trial) -> bool:
        """Whether a variation is likely to kill the worker, and can rule out no clause."""
        if not (self._failure.died and steps and steps[-1].startswith(("in-dtype", "argument"))):
            return False
        return choice.shared(self._failure.facts, self._evidence()) <= trial.facts

    def _simplify(self, step: str) -> bool | None:
        """Whether the call still fails after a step, which is then kept. None if unknown."""
        if (result := self._try((*self._simplest, step))) and result.failed:
            self._simplest = result.steps
        return result.failed if result else None

    def _fails_alone(self) -> bool:
        if not self._by_values and any(map(self._simplify, _DRAWS)):
            return True
        real = self._try(())
        self._by_values |= any(each.steps for each in self._evidence())
        return bool(real and real.failed)

    def _isolate(self) -> None:
        if not self._by_values:
            self._shrink()
            for step in _UNDOING:
                self._simplify(step)
                self._settled.add(choice.kind_of(step))
            self._vary_rank()
        offered = self._variations.offers(self._simplest)[1]
        for kinds in [("in-dtype",)] + [_OF_ARGUMENTS] * (not self._by_values):
            for step in (step for step in offered if choice.kind_of(step) in kinds):
                result = self._try((*self._simplest, step))
                # Rounding or a new argument may only have hidden the fault in these values.
                if result and not result.failed and not self._by_values:
                    self._try((*result.steps, _DRAWS[0]))
            self._settled.update(kinds)

    def _vary_rank(self) -> None:
        self._try((*self._simplest, "added-dim"))
        # Merging keeps every element, so it changes nothing but the rank.
        while True:
            fails = self._simplify("merged-dims")
            if not (self._simplify("dropped-dim") if fails is None else fails):
                break
        self._settled.update(("added-dim", "merged-dims", "dropped-dim"))

    def _shrink(self) -> None:
        sizes = self._variations.offers(self._simplest)[0]
        if math.prod(sizes) <= _SMALL and not any(f.key == "numel" for f in self._failure.facts):
            return
        least: dict[int, int] = {}
        for size in sizes:
            if smaller := _smaller(size, {*sizes, *least.values()}):
                least[size] = smaller[0]
        if least and self._simplify(_resized(least.items())):
            return
        for size in sorted(least):
            choices = _smaller(size, self._variations.offers(self._simplest)[0])
            while choices:  # the smallest first, and then by halves
                at = 0 if size in least else len(choices) // 2
                least.pop(size, None)
                if self._simplify(_resized([(size, choices[at])])):
                    size, choices = choices[at], choices[:at]
                else:
                    choices = choices[at + 1 :]
        sizes = self._variations.offers(self._simplest)[0]
        for size in (size for size in sizes if size > 1):
            self._try((*self._simplest, _resized([(size, 1)])))
            for smaller_size in _smaller(size, sizes)[:1]:
                self._try((*self._simplest, _resized([(size, smaller_size)])))
        self._settled.add("resized")

    def _test_both_sides(self) -> None:
        """Varies the calls on each side of the condition, until that leaves it as it is."""
        tested: set[Condition] = set()
        while (condition := self._condition()) not in tested:
            tested.add(condition)
            nearest = [choice.witness(c, condition, self._evidence()) for c in condition]
            for each in nearest:
                self._challenge(each)
            if self._condition() != condition or self._by_values:
                continue
            for step in self._further(self._simplest)[: _FEW if self._failure.died else None]:
                self._try((*self._simplest, step), controlled=False)
            for each in filter(None, nearest):
                for step in self._further(each.steps):
                    self._try((*each.steps, step), controlled=False)

    def _challenge(self, passing: Result | None) -> None:
        """Tests that a call passes for want of a clause, and not by the luck of its values."""
        if passing is None or self._by_values:
            return
        self._try((*passing.steps, _DRAWS[0]))
        if passing.steps[0] in _DRAWS:
            self._try(passing.steps[1:])
        if choice.kind_of(passing.steps[-1]) == "resized":
            pairs = (pair.split("=") for pair in passing.steps[-1].partition(":")[2].split(","))
            back = self._try((*passing.steps, _resized((int(b), int(a)) for a, b in pairs)))
            if not (back and back.failed):  # so shrinking had lost the values that matter
                self._settled.discard("resized")

    def _further(self, steps: Steps) -> list[str]:
        """One step of each of verify's kinds that suits a call."""
        by_kind: dict[str, list[str]] = {}
        for step in self._variations.offers(steps)[1]:
            if (kind := choice.kind_of(step)) not in ("in-dtype", *_OF_ARGUMENTS):
                by_kind.setdefault(kind, []).append(step)
        first = sorted(by_kind, key=lambda kind: kind not in ("several-blocks", "sliced"))
        return [by_kind[kind][0] for kind in first]


def _how(trial: Trial) -> object:
    return trial.symptom, trial.mismatch and trial.mismatch.kind


def _smaller(size: int, taken: Collection[int]) -> list[int]:
    """Smaller sizes, from the least up. They are odd or even as it is, and equal no other.

    None is under 8, since a wrong kernel is often right by chance on less.
    """
    found = set()
    for shift in range(1, size.bit_length() - 3):
        new = size >> shift & ~1 | size & 1
        while new in taken:
            new += 2
        found.add(new)
    return sorted(new for new in found if new < size)


def _resized(changes: Iterable[tuple[int, int]]) -> str:
    return "resized:" + ",".join(f"{old}={new}" for old, new in changes)


def _variation(result: Result) -> Variation:
    trial = result.trial
    return Variation(steps=list(result.steps), call=trial.call, symptom=trial.symptom)
