"""The table from instruction names to what they do."""

import re
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from flagreg.sim.wave64.assembly import Instruction, unknown
from flagreg.sim.wave64.wave import Wave

Action = Callable[..., None]
"""Takes the wave, the instruction, and the groups of the pattern that its name matched."""
_Action = TypeVar("_Action", bound=Action)

_table: list[tuple[re.Pattern[str], frozenset[str], Action]] = []


def implements(pattern: str, *modifiers: str) -> Callable[[_Action], _Action]:
    def register(action: _Action) -> _Action:
        _table.append((re.compile(pattern), frozenset(modifiers), action))
        return action

    return register


@cache
def _find(name: str) -> tuple[frozenset[str], Action, tuple[str, ...]] | None:
    for pattern, modifiers, action in _table:
        if match := pattern.fullmatch(name):
            return modifiers, action, match.groups()
    return None


def decode(instruction: Instruction) -> Callable[[Wave], None]:
    found = _find(instruction.name)
    if found is None or not found[0].issuperset(instruction.modifiers):
        raise unknown(instruction.text)
    _, action, groups = found
    return lambda wave: action(wave, instruction, *groups)
