"""Finds a smallest set of ops with which a program fails, when its verdict may be flaky."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

Ops = frozenset[str]


class Flaky(Exception):
    """The same ops gave both verdicts, or the verdicts contradict each other."""

    def __init__(self, ops: Ops | None, failures: int, runs: int) -> None:
        self.ops, self.failures, self.runs = ops, failures, runs


class Oracle:
    """Remembers each verdict. `None` stands for all ops."""

    def __init__(self, fails: Callable[[Ops | None], bool], repeats: int) -> None:
        self._fails, self.repeats = fails, repeats
        self._verdicts: defaultdict[Ops | None, list[bool]] = defaultdict(list)

    def fails(self, ops: Collection[str] | None, times: int = 1, *, again: bool = False) -> bool:
        """Whether the program fails, in `times` runs, or with `again` in one more than so far."""
        chosen = None if ops is None else frozenset(ops)
        verdicts = self._verdicts[chosen]
        for _ in range(len(verdicts), max(times, len(verdicts) + again)):
            verdicts.append(self._fails(chosen))
            if len(set(verdicts)) > 1:
                raise Flaky(chosen, sum(verdicts), len(verdicts))
        return verdicts[0]

    def always_fails(self, ops: Collection[str] | None) -> bool:
        return self.fails(ops, self.repeats)

    def forget(self) -> None:
        """Drops the verdicts that diverting an op invalidates: all but the one with no ops."""
        self._verdicts = defaultdict(list, {frozenset(): self._verdicts[frozenset()]})


def minimal(ops: Sequence[str], oracle: Oracle) -> list[str]:
    """Finds a smallest failing subset of `ops`.

    Given that all of `ops` fail and none pass. Each member takes about log2(len(ops)) runs.
    """
    found: list[str] = []
    rest = list(ops)
    while rest and not (found and oracle.fails(found)):
        low, high = 1, len(rest)
        while low < high:  # the shortest prefix that fails ends in a member
            middle = (low + high) // 2
            low, high = (low, middle) if oracle.fails(found + rest[:middle]) else (middle + 1, high)
        found.append(rest[low - 1])
        del rest[low - 1 :]
    return _confirmed(found, oracle)


def _confirmed(found: list[str], oracle: Oracle) -> list[str]:
    """Tests a search's answer again, since one unlucky verdict can mislead it."""
    if not oracle.always_fails(found):
        raise Flaky(None, 0, 0)
    for op in found if len(found) > 1 else ():
        # A fault that shows only now and then looks like one that needs company.
        if oracle.fails(
            others := [other for other in found if other != op], 2 * oracle.repeats - 1
        ):
            return _confirmed(others, oracle)
    oracle.fails((), again=True)  # an earlier run may have left something that fails every run
    return found
