"""Finds narrow conditions that cover an op's failing samples, and generalise by kind."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from flagreg.verify.journal import Trial
from flagreg.verify.vocabulary import COSTS, INCIDENTAL, cost, key_of

Clauses = tuple[str, ...]
"""All must hold. With none, every call is covered."""

_VALUE_KINDS = frozenset({"large", "ties", "nan", "infinity", "exact-multiples"})
_MOST_INCIDENTAL_RULES = 2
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
    guesses = [rule for rule in rules if any(cost(clause) >= INCIDENTAL for clause in rule)]
    ordinary = [trial for trial in passes if trial.ordinary]
    # So many guesses, or one that takes in the ordinary call, mean that the cause was not found.
    lost = len(guesses) > _MOST_INCIDENTAL_RULES or any(
        covers(g, t) for g in guesses for t in ordinary
    )
    return [()] if lost else rules


def _best(failures: Sequence[Trial], passes: Sequence[Trial]) -> Clauses:
    supporters: dict[Clauses, int] = {}
    for failure in failures:
        for clauses in _candidates(failure, passes):
            supporters[clauses] = supporters.get(clauses, 0) + 1

    def worth(clauses: Clauses) -> tuple[float, list[int], Clauses]:
        # Losing a plain call matters more than losing an exotic one.
        harm = sum(0.25 if trial.kinds else 1 for trial in passes if covers(clauses, trial))
        complexity = sum(map(cost, clauses)) + len(clauses) // 2 if clauses else 0.5
        order = [_ORDER.get(clause, len(_ORDER)) for clause in clauses]
        return -supporters[clauses] / (complexity + harm), order, clauses

    return min(supporters, key=worth)


def _candidates(failure: Trial, passes: Iterable[Trial]) -> Iterator[Clauses]:
    facts = sorted(failure.facts, key=lambda fact: (_ORDER.get(fact, len(_ORDER)), fact))
    # No condition can see values, so the shape of the sample that held them is no evidence.
    if _VALUE_KINDS.intersection(failure.kinds) or any(p.facts == failure.facts for p in passes):
        sized = "several-blocks" in failure.kinds and not _VALUE_KINDS.intersection(failure.kinds)
        facts = [f for f in facts if cost(f) < INCIDENTAL or (sized and key_of(f) == "numel")]
        facts = [f for f in facts if "absent" in failure.kinds or key_of(f) != "absent"]
    yield ()
    yield from ((fact,) for fact in facts)
    yield from (pair for pair in combinations(facts, 2) if key_of(pair[0]) != key_of(pair[1]))
