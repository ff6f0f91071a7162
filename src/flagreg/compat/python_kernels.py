"""Finds out whether a kernel that was registered from Python leads to some package's code."""

import inspect
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from flagreg.aten.schema import Argument
from flagreg.compat import backports
from flagreg.compat.ops import Op

_STAND_INS = {"bool": False, "str": "", "Device": torch.device("cpu")}


class _Entered(BaseException):
    """Stops a kernel before its first line."""


def reaching(ops: list[Op], dispatch_key: str, package: str, folder: str) -> set[str]:
    """The ops whose kernel is a function from `folder`, or refers to one or to `package`."""

    def reaches(op: Op) -> bool:
        if not (entry := _entry(op, dispatch_key)):
            return False
        found = list(_reached(*entry, set()))
        return package in found or any(each.startswith(folder) for each in found)

    # torch 2.7 says that every Python kernel is from /dev/null.
    suspects = [op for op in ops if re.search(r"\.py:|/dev/null|<\w+>:", op.owner(dispatch_key))]
    if not suspects:
        return set()
    with ThreadPoolExecutor(1) as thread:  # it has neither the program's modes nor its profiler
        return thread.submit(lambda: {op.key for op in suspects if reaches(op)}).result()


def _entry(op: Op, dispatch_key: str) -> tuple[CodeType, dict[str, Any], list[Any]] | None:
    """A kernel's code, globals and closure. The dispatcher does not give its function back.

    So the kernel is called, and stopped as soon as Python enters it.
    """
    call = backports.get_kernel(op.overload, dispatch_key).call_boxed
    keyset = torch.DispatchKeySet(getattr(torch.DispatchKey, dispatch_key))
    args, kwargs = op.unbind({a.name: _stand_in(a) for a in op.arguments if op.is_required(a)})
    entered = []

    def stop(frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module != backports.__name__ and module.partition(".")[0] != "torch":
            entered.append((frame.f_code, frame.f_globals, list(frame.f_locals.values())))
            raise _Entered

    sys.setprofile(stop)
    try:
        call(keyset, *args, **kwargs)
    except (_Entered, Exception):
        pass
    finally:
        sys.setprofile(None)
    return entered[0] if entered else None


def _stand_in(argument: Argument) -> Any:
    if argument.is_optional:
        return None
    if argument.is_list:
        return [False] * 3 if argument.type == "bool" else []
    return torch.empty(0, device="cpu") if argument.is_tensor else _STAND_INS.get(argument.type, 0)


def _reached(
    code: CodeType, scope: dict[str, Any], held: list[Any], seen: set[CodeType]
) -> Iterator[str]:
    """The files, modules and names that code refers to, through the functions of its own module."""
    seen.add(code)
    yield code.co_filename
    yield from (name.partition(".")[0] for name in code.co_names)
    for value in (*held, *(scope.get(name) for name in code.co_names)):
        value = value.func if isinstance(value, partial) else value
        if isinstance(value, ModuleType):
            yield str(vars(value).get("__file__"))
        elif isinstance(value, FunctionType) and value.__code__ not in seen:
            yield value.__code__.co_filename
            if value.__globals__ is scope:
                with suppress(ValueError):  # a variable of its closure has no value yet
                    closure = inspect.getclosurevars(value).nonlocals
                    yield from _reached(value.__code__, scope, list(closure.values()), seen)
