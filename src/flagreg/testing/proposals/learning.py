"""Finds narrow conditions that cover an op's failing samples, and generalise by kind."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

from flagreg.rules.conditions import ALWAYS, Absent, Clause, Condition, dtypes
from flagreg.testing.proposals.vocabulary import COSTS, EDGE_CASES, INCIDENTAL, cost
from flagreg.testing.trial import Trial

_VALUE_KINDS = frozenset(
    {"large", "cancelling", "ties", "nan", "infinity", "exact-multiples", "fractions"}
    | {"ignored-target", "tiny", "positive", "neighbours", "uniform", "one-cell"}
    | {"negative-index", "repeated-index", "end-index"}
)
_FLOATING = dtypes("dtypes", "floating")
_MOST_GUESSES = 2
"""More conditions on incidental facts than this mean that the cause was not found."""
_ORDER = {clause: number for number, clause in enumerate(COSTS)}


def _position(clause: Clause) -> int:
    return _ORDER.get(clause, len(_ORDER))


def _toml_key(clause: Clause) -> str:
    return clause.key.partition(".")[0] if isinstance(clause, Absent) else clause.key


def learn(trials: Sequence[Trial]) -> list[Condition]:
    """Finds conditions that cover each of one op's failures, and as few passes as can be."""
    passes = [trial for trial in trials if trial.verdict == "passed"]
    failures = [trial for trial in trials if trial.verdict == "failed"]
    found: list[Condition] = []
    # A failure that a simpler sample shares says little about the cause, so it waits its turn.
    for batch in ([trial for trial in failures if not trial.explained], failures):
        while left := [t for t in batch if not any(t.meets(each) for each in found)]:
            found.append(_best(left, passes))
    for each in sorted(found, key=len, reverse=True):
        others = [other for other in found if other != each]
        if all(any(trial.meets(other) for other in others) for trial in failures):
            found = others
    guesses = [each for each in found if _is_guess(each)]
    return [ALWAYS] if ALWAYS in found or len(guesses) > _MOST_GUESSES else found


def _is_guess(condition: Condition) -> bool:
    return any(cost(clause) >= INCIDENTAL for clause in condition)


def _best(failures: Sequence[Trial], passes: Sequence[Trial]) -> Condition:
    @cache
    def harm(condition: Condition) -> float:
        return sum(_loss(trial) for trial in passes if trial.meets(condition))

    supporters: Counter[Condition] = Counter()
    for failure in failures:
        # A guess is believed only if next to nothing speaks against it.
        likely = [c for c in _candidates(failure, passes) if not _is_guess(c) or harm(c) < 0.5]
        if not likely:
            return ALWAYS
        supporters.update(likely)

    def rank(condition: Condition) -> tuple[float, list[int], str]:
        complexity = sum(map(cost, condition)) + len(condition) // 2
        return (
            -supporters[condition] / (complexity + harm(condition)),
            [*map(_position, condition)],
            condition.toml,
        )

    return min(supporters, key=rank)


def _loss(trial: Trial) -> float:
    """How much it matters that a condition takes this passing call away from FlagGems."""
    if not trial.facts.isdisjoint(EDGE_CASES):
        return 0.05
    return 1 if trial.dtype == "float32" else 0.25


def _candidates(failure: Trial, passes: Sequence[Trial]) -> Iterator[Condition]:
    """The conditions that could be why a sample failed."""
    if failure.ordinary:
        return
    facts = sorted(failure.facts, key=lambda fact: (_position(fact), fact.toml()))
    by_value = failure.statistical or not _VALUE_KINDS.isdisjoint(failure.kinds)
    if by_value:
        # No condition sees values, and the shape of the sample that held them is no evidence.
        sizes = ("shape.", "numel") * ("long" in failure.kinds)
        facts = [f for f in facts if f in EDGE_CASES or "dtype" in f.key or f.key.startswith(sizes)]
        if {"absent", "fractions"}.isdisjoint(failure.kinds):
            facts = [fact for fact in facts if not isinstance(fact, Absent)]
    if _FLOATING in facts and "mixed-dtypes" not in failure.kinds:
        # Beside float data, an integer or bool operand is an index or a mask, and is always there.
        facts = [f for f in facts if f.key != "dtypes" or any("float" in name for name in f.value)]
    ordinary = [trial for trial in passes if trial.ordinary]
    pairs = (Condition(a, b) for a, b in combinations(facts, 2) if _toml_key(a) != _toml_key(b))
    for condition in (*map(Condition, facts), *pairs):
        # What is also true of the ordinary call, which passes, cannot be the cause.
        if by_value or not any(trial.meets(condition) for trial in ordinary):
            yield condition
