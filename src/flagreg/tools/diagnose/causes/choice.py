"""Chooses the condition that a call's variations support.

A clause is believed only if it has a *witness*: a call that passes, and that differs from a failing
one by a step which is about that clause. So what is merely true of the failing call is left out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

from flagreg.manifest.dtypes import expand_dtypes
from flagreg.rules.conditions import ALWAYS, Clause, Condition, DTypes
from flagreg.testing.proposals.vocabulary import COSTS, cost
from flagreg.testing.trial import Trial

Steps = tuple[str, ...]

_MOST_CLAUSES = 3
_SIZES = ("numel", "shape")
_NEIGHBOURS = ({"float32", "float16", "bfloat16"}, {"int64", "int32"})
_ABOUT = {
    "dense": ("contiguous", "expanded"),
    "aligned": ("aligned",),
    "on-device": ("mixed-devices",),
    "not-empty": ("empty",),
    "not-0-dim": ("rank",),
    "tensors-for-numbers": ("scalar",),
    "unbroadcast": ("broadcasting",),
    "one-dtype": ("mixed-dtypes",),
    "in-dtype": ("dtypes", "all-dtypes", "args.dtype"),
    "resized": _SIZES,
    **dict.fromkeys(("added-dim", "merged-dims", "dropped-dim"), ("rank",)),
}
"""The keys of the clauses that each kind of step tests."""


@dataclass(frozen=True)
class Result:
    steps: Steps
    trial: Trial
    controlled: bool
    """False if it adds a peculiarity, and so may have met another fault or another path."""

    @property
    def failed(self) -> bool:
        return self.trial.verdict == "failed"


def kind_of(step: str) -> str:
    return step.partition(":")[0]


def _is_about(step: str, clause: Clause) -> bool:
    kind, _, target = step.partition(":")
    if kind in ("argument", "flag", "absent"):
        return clause.name == target.partition("=")[0]
    return not {clause.key, clause.key.partition(".")[0]}.isdisjoint(_ABOUT.get(kind, ()))


def shared(facts: frozenset[Clause], results: Sequence[Result]) -> frozenset[Clause]:
    """The facts that hold for every controlled variation that fails."""
    for each in results:
        if each.failed and each.controlled:
            lost = facts - each.trial.facts
            # A size of 1 also makes a tensor contiguous, for example, and is an edge case itself.
            if each.steps and each.steps[-1].startswith("resized") and each.steps[-1][-2:] == "=1":
                lost = frozenset(fact for fact in lost if fact.key.startswith(_SIZES))
            facts -= lost
    return facts


def witness(clause: Clause, condition: Condition, results: Sequence[Result]) -> Result | None:
    """The simplest passing call that meets all of a condition but the clause that it varied."""
    failing = {each.steps for each in results if each.failed}
    found = (
        each
        for each in results
        if each.controlled and not each.failed and each.steps and each.steps[:-1] in failing
        if _is_about(each.steps[-1], clause) and condition.clauses - each.trial.facts == {clause}
    )
    return max(found, key=lambda each: len(each.steps), default=None)


def choose(
    facts: frozenset[Clause], results: Sequence[Result], settled: Collection[str]
) -> Condition:
    """The condition, of a failing call's facts, that best parts the failures from the passes.

    Only the `settled` kinds of step give witnesses.
    """
    usable = [r for r in results if r.failed or (r.steps and kind_of(r.steps[-1]) in settled)]
    clauses = [c for c in shared(facts, results) if witness(c, Condition(c), usable)]
    clauses = [clause for clause in clauses if _clears_neighbours(clause, results)]
    clauses.sort(key=lambda clause: (clause.key, clause.toml()))
    witnesses = [
        each
        for each in usable
        if each.controlled and not each.failed
        if any(_is_about(each.steps[-1], clause) for clause in clauses)
    ]
    conditions = [ALWAYS]
    for count in range(1, _MOST_CLAUSES + 1):
        for chosen in combinations(clauses, count):
            condition = Condition(*chosen)
            if _can_be_written(chosen) and all(witness(c, condition, usable) for c in chosen):
                conditions.append(condition)

    def merit(condition: Condition) -> tuple[float, ...]:
        return (
            sum(not each.trial.meets(condition) for each in witnesses),
            sum(each.trial.meets(condition) for each in results if each.failed),
            sum(not each.trial.meets(condition) for each in results if not each.failed),
            -len(condition),
            # Where nothing tells two apart, the wider is the safer.
            -sum(each.covers(condition) for each in conditions if len(each) == len(condition)),
            condition.get("contiguous") is not None,
            -sum(cost(clause) + (clause not in COSTS) for clause in condition),
        )

    return max(conditions, key=merit)


def _clears_neighbours(clause: Clause, results: Sequence[Result]) -> bool:
    """Whether the dtypes that a clause parts from their like were seen to pass, and not skipped."""
    if "dtype" not in clause.key or not isinstance(clause.value, frozenset):
        return True
    names = clause.value if isinstance(clause, DTypes) else expand_dtypes(clause.written)
    last = (each.steps[-1] for each in results if each.steps and not each.failed)
    passed = {step.removeprefix("in-dtype:").partition("+")[0] for step in last}
    return all(group <= names | passed for group in _NEIGHBOURS if group & names)


def _can_be_written(clauses: Sequence[Clause]) -> bool:
    """Whether each clause has a key of its own in TOML."""
    keys = [clause.toml().partition(" =")[0] for clause in clauses]
    return len(set(keys)) == len(keys)
