"""Ends a symbolic run at `type(n) is int`, the one test that a symbolic number would get wrong.

The code would skip a branch that real numbers take, and with it that branch's guards.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from flagreg.compat.symbolic.numbers import Unsupported

_TYPES = ("int", "float")
_AWARE = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
"""The packages that are written for symbolic numbers."""


@lru_cache(4096)
def _tests_identity(code: CodeType) -> bool:
    return any(
        load.opname == "LOAD_GLOBAL" and load.argval in _TYPES and then.opname == "IS_OP"
        for load, then in pairwise(dis.get_instructions(code))
    )


def _entered(frame: FrameType, event: str, value: Any) -> None:
    code = frame.f_code
    names_one = "int" in code.co_names or "float" in code.co_names
    if names_one and not code.co_filename.startswith(_AWARE) and _tests_identity(code):
        raise Unsupported(f"{code.co_name} in {code.co_filename} tests a number's type with `is`")


@contextmanager
def watching() -> Iterator[None]:
    """Raises `Unsupported` if this thread enters a function that has such a test."""
    before = sys.gettrace()
    sys.settrace(_entered)
    try:
        yield
    finally:
        sys.settrace(before)
