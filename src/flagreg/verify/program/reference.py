"""Runs a call as it would run with no FlagGems: on the previous kernel, or else on the CPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flagreg.runtime.cpu import run_on_cpu
from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op


class Missing(NotImplementedError):
    """Neither the device nor the CPU has another kernel for a call."""


class _Gates(threading.local):
    shut = False
    """While they are, every routed call of this thread goes to the reference."""


gates = _Gates()
on_cpu: set[str] = set()
"""The keys that have needed the CPU."""


@contextmanager
def gates_are(*, shut: bool) -> Iterator[None]:
    before, gates.shut = gates.shut, shut
    try:
        yield
    finally:
        gates.shut = before


def run(op: Op, previous: Kernel, args: Args, kwargs: Kwargs, *, shut: bool = False) -> Any:
    """With `shut`, the ops that the reference calls stay off FlagGems too."""
    before = gates.shut
    gates.shut = before or shut
    try:
        try:
            return previous(*args, **kwargs)
        except NotImplementedError:
            gates.shut = True
        try:
            result = run_on_cpu(op, args, kwargs)
        except NotImplementedError as error:
            raise Missing(*error.args) from None
        on_cpu.add(op.key)
        return result
    finally:
        gates.shut = before
