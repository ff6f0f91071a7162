"""Tells whether some conditions cover another, without comparing it with each of them.

The conditions form a tree. Each node has a hull, which covers all that are below it, so a search
leaves out every node whose hull does not cover what it looks for.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from flagreg.manifest.conditions import Range
from flagreg.rules.conditions import Clause, Condition

_MAX_VISITS = 1024
"""A search that takes more gives up, so the change is called out and the time stays linear."""


@dataclass(frozen=True)
class _Node:
    hull: Condition
    children: tuple["_Node", ...] = ()


class Coverage:
    def __init__(self, conditions: Iterable[Condition]) -> None:
        self._conditions = dict.fromkeys(conditions)

    @cached_property
    def _root(self) -> _Node:
        return _tree([(c, {each.key: _order(each) for each in c}) for c in self._conditions], "")

    def covers(self, narrow: Condition) -> bool:
        """Whether every call that meets `narrow` is sure to meet one of the conditions."""
        if narrow in self._conditions or self._one_covers(narrow):
            return True
        # A list of choices may be covered one choice at a time. `all-dtypes` is not such a list.
        for clause in narrow:
            choices = clause.value
            if isinstance(choices, frozenset) and len(choices) > 1 and clause.key != "all-dtypes":
                others = narrow.clauses - {clause}
                singles = (replace(clause, value=frozenset([one])) for one in choices)
                return all(self.covers(Condition(*others, single)) for single in singles)
        return False

    def _one_covers(self, narrow: Condition) -> bool:
        pending = [self._root] if self._conditions else []
        for _ in range(_MAX_VISITS):
            if not pending:
                break
            if (node := pending.pop()).hull.covers(narrow):
                if not node.children:
                    return True
                pending += node.children
        return False


_Ordered = tuple[Condition, dict[str, tuple[Any, ...]]]


def _order(clause: Clause) -> tuple[Any, ...]:
    """Sorts clauses with the same key so that like ones are neighbours."""
    if isinstance(clause.value, Range):
        return clause.value.bounds
    members = clause.value if isinstance(clause.value, frozenset) else [clause.value]
    return tuple(sorted((len(text), text) for text in map(str, members)))


def _tree(conditions: Sequence[_Ordered], last: str) -> _Node:
    """Halves the conditions by each key in turn on which they differ."""
    if len(conditions) == 1:
        return _Node(conditions[0][0])
    first = conditions[0][1]
    keys = {key for _, each in conditions for key, _ in each.items() ^ first.items()}
    key = min(keys, key=lambda key: (key <= last, key), default=last)
    ordered = sorted(conditions, key=lambda pair: pair[1].get(key, ()))
    middle = len(ordered) // 2
    left, right = _tree(ordered[:middle], key), _tree(ordered[middle:], key)
    joined = (_joined(clause, right.hull.get(clause.key)) for clause in left.hull)
    return _Node(Condition(*filter(None, joined)), (left, right))


def _joined(clause: Clause, other: Any) -> Clause | None:
    """A clause that holds wherever this one does, or would with the other value."""
    if isinstance(other, frozenset):
        return replace(clause, value=clause.value | other)
    if isinstance(other, Range):
        lows, highs = zip(clause.value.bounds, other.bounds, strict=True)
        low, high = (None if abs(b) == math.inf else int(b) for b in (min(lows), max(highs)))
        return replace(clause, value=Range.model_construct(min=low, max=high))
    return clause if clause.value == other else None
