"""Records changes to other packages' objects, so that each can be listed and undone."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

_ABSENT = object()


def describe(owner: Any, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}.{name}"


class Changes:
    def __init__(self) -> None:
        self.log: list[str] = []
        self._undo = ExitStack()

    def note(self, change: str, undo: Callable[[], object] | None = None) -> None:
        self.log.append(change)
        if undo:
            self._undo.callback(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def set(self, owner: Any, name: str, value: Any, how: str = "replaced") -> None:
        """Sets an attribute."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)

        self.note(f"{describe(owner, name)}: {how}", undo)

    def environment(self, name: str, value: str | None) -> None:
        """Sets an environment variable, or with None unsets it."""

        def assign(value: str | None) -> None:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

        original = os.environ.get(name)
        assign(value)
        self.note(f"${name}: set to {value}", lambda: assign(original))

    def module(self, module: ModuleType) -> None:
        """Makes a module importable."""
        sys.modules[module.__name__] = module
        self.note(f"{module.__name__}: added", lambda: sys.modules.pop(module.__name__, None))

    def undo(self) -> None:
        """Undoes every change, the last first. One that fails does not stop the rest."""
        self._undo.close()
