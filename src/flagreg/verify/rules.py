"""Finds narrow conditions that cover an op's failing samples, and generalise by kind."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

from flagreg.verify.journal import Trial
from flagreg.verify.vocabulary import COSTS, INCIDENTAL, UNUSUAL, cost, key_of

Clauses = tuple[str, ...]
"""All must hold. With none, every call is covered."""

_VALUE_KINDS = frozenset(
    {"large", "cancelling", "ties", "nan", "infinity", "exact-multiples", "fractions"}
    | {"ignored-target"}
)
_FLOATING = 'dtypes = ["floating"]'
_MOST_GUESSES = 2
"""More conditions on incidental clauses than this mean that the cause was not found."""
_ORDER = {clause: number for number, clause in enumerate(COSTS)}


@dataclass(frozen=True)
class Rule:
    key: str
    clauses: Clauses


def covers(clauses: Clauses, trial: Trial) -> bool:
    return trial.facts.issuperset(clauses)


def learn(trials: Sequence[Trial]) -> list[Clauses]:
    """Conditions for one op. Each failure is covered, and as few passing samples as can be."""
    passes = [trial for trial in trials if trial.verdict == "passed"]
    failures = [trial for trial in trials if trial.verdict == "failed"]
    rules: list[Clauses] = []
    # A failure that a simpler sample shares says little about the cause, so it waits its turn.
    for batch in ([trial for trial in failures if not trial.explained], failures):
        while left := [t for t in batch if not any(covers(rule, t) for rule in rules)]:
            rules.append(_best(left, passes))
    for rule in sorted(rules, key=len, reverse=True):
        others = [other for other in rules if other != rule]
        if all(any(covers(other, trial) for other in others) for trial in failures):
            rules = others
    guesses = [rule for rule in rules if _is_guess(rule)]
    return [()] if () in rules or len(guesses) > _MOST_GUESSES else rules


def _is_guess(clauses: Clauses) -> bool:
    return any(cost(clause) >= INCIDENTAL for clause in clauses)


def _best(failures: Sequence[Trial], passes: Sequence[Trial]) -> Clauses:
    @cache
    def harm(clauses: Clauses) -> float:
        return sum(_loss(trial) for trial in passes if covers(clauses, trial))

    supporters: Counter[Clauses] = Counter()
    for failure in failures:
        # A guess is believed only if next to nothing speaks against it.
        likely = [c for c in _candidates(failure, passes) if not _is_guess(c) or harm(c) < 0.5]
        if not likely:
            return ()
        supporters.update(likely)

    def worth(clauses: Clauses) -> tuple[float, list[int], Clauses]:
        complexity = sum(map(cost, clauses)) + len(clauses) // 2
        order = [_ORDER.get(clause, len(_ORDER)) for clause in clauses]
        return -supporters[clauses] / (complexity + harm(clauses)), order, clauses

    return min(supporters, key=worth)


def _loss(trial: Trial) -> float:
    """How much it matters that a condition takes this passing call away from FlagGems."""
    if not trial.facts.isdisjoint(UNUSUAL):
        return 0.05
    return 1 if trial.dtype == "float32" else 0.25


def _candidates(failure: Trial, passes: Sequence[Trial]) -> Iterator[Clauses]:
    """The conditions that could be why a sample failed."""
    if failure.ordinary:
        return
    facts = sorted(failure.facts, key=lambda fact: (_ORDER.get(fact, len(_ORDER)), fact))
    by_value = failure.statistical or not _VALUE_KINDS.isdisjoint(failure.kinds)
    if by_value:
        # No condition sees values, and the shape of the sample that held them is no evidence.
        facts = [fact for fact in facts if fact in UNUSUAL or "dtype" in fact]
        if {"absent", "fractions"}.isdisjoint(failure.kinds):
            facts = [fact for fact in facts if key_of(fact) != "absent"]
    if _FLOATING in facts and "mixed-dtypes" not in failure.kinds:
        # Beside float data, an integer or bool operand is an index or a mask, and is always there.
        facts = [f for f in facts if key_of(f) != "dtypes" or "float" in f]
    ordinary = [trial for trial in passes if trial.ordinary]
    pairs = (pair for pair in combinations(facts, 2) if key_of(pair[0]) != key_of(pair[1]))
    for clauses in (*((fact,) for fact in facts), *pairs):
        # What is also true of the ordinary call, which passes, cannot be the cause.
        if by_value or not any(covers(clauses, trial) for trial in ordinary):
            yield clauses
