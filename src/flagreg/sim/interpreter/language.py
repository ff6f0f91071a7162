"""Implements Triton's language for an interpreted kernel. Rewritten kernels call these."""

import builtins
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce, wraps
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice as libdevice_stubs
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from flagreg.sim.interpreter import budget, reductions
from flagreg.sim.interpreter.rewrite import rewritten

running = threading.local()
"""`running.semantic` is the semantic of the launch that this thread is executing."""


def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    budget.step()
    return rewritten(kernel, sys.modules[__name__])(*args, **kwargs)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def assigned(value: Any) -> Any:
    """Turns a number into a tensor, as Triton does when one is assigned."""
    value = _plain(value)
    return running.semantic.to_tensor(value) if isinstance(value, int | float) else value


def unpacked(values: Any) -> list[Any]:
    return [assigned(value) for value in _plain(values)]


def condition(value: Any) -> bool:
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        raise reductions.BranchOnBlock("a kernel cannot branch on a block of values")
    return bool(value)


def boolean(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluates `and` or `or`: lane by lane on tensors, and short-circuiting on constants."""
    combine = running.semantic.logical_and if is_and else running.semantic.logical_or
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor) and not value.type.is_ptr():
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(combine, tensors) if tensors else value


def negated(value: Any) -> Any:
    is_number = isinstance(value, tl.tensor) and not value.type.is_ptr()
    return running.semantic.not_(value) if is_number else not value


def attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, tl.tensor):
        if name == "T":
            return running.semantic.permute(owner, (1, 0))
        member = getattr(owner, name)
        return partial(run, member, owner) if isinstance(member, JITFunction) else member
    if name == "value" and not hasattr(owner, name):
        return owner  # the compiler would have wrapped it in a constexpr
    return getattr(owner if hasattr(owner, name) else _plain(owner), name)


def _static_range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **more: Any) -> range:
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, end, 1 if step is None else step)


def _range(*bounds: Any, **options: Any) -> Iterator[Any]:
    """Yields a loop's variable as a tensor, as wide as the widest of its bounds."""
    widths = [b.dtype.primitive_bitwidth for b in bounds[:3] if isinstance(b, tl.tensor)]
    dtype = tl.int64 if 64 in widths else tl.int32
    make = running.semantic.scalar_constant
    return (make(index, dtype) for index in budget.iterations(_static_range(*bounds, **options)))


def _extremum(python: Callable[..., Any], triton: Any, *values: Any, **options: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(partial(call, triton, **options), values)
    return python(*map(_plain, values))


def _static_assert(condition: Any, msg: str = "") -> None:
    if not condition:
        raise AssertionError(f"static assertion failed: {msg}")


def _hint(value: Any, *hint: Any, **more: Any) -> Any:
    return value


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    builtins.range: _range,
    builtins.min: partial(_extremum, min, tl.minimum),
    builtins.max: partial(_extremum, max, tl.maximum),
    builtins.float: lambda value: float(_plain(value)),
    builtins.int: lambda value: int(_plain(value)),
    tl.range: _range,
    tl.static_range: _static_range,
    tl.static_assert: _static_assert,
    tl.static_print: print,
    tl.reduce: partial(reductions.reduce, run),
    tl.core._reduce_with_indices: partial(reductions.reduce_with_indices, run),
    tl.associative_scan: partial(reductions.scan, run),
    **dict.fromkeys((tl.multiple_of, tl.max_contiguous, tl.max_constancy, tl.assume), _hint),
}

# How a builtin calls back into a kernel function.
_GENERATOR = SimpleNamespace(call_JitFunction=lambda fn, args, kwargs: run(fn, *args, **kwargs))


@cache
def _wants_generator(function: Any) -> bool:
    return "_generator" in inspect.signature(function).parameters


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    budget.step()
    function = _plain(function)
    if isinstance(function, JITFunction):
        return run(function, *args, **kwargs)
    if getattr(function, "__module__", None) == libdevice_stubs.__name__:
        libdevice = hip_libdevice if running.semantic.builder.is_amd else cuda_libdevice
        function = getattr(libdevice, function.__name__)  # a stub, which each backend fills in
    unbound = getattr(function, "__func__", function)
    if replacement := _REPLACEMENTS.get(unbound):
        return replacement(*args, **kwargs)
    if tl.core.is_builtin(function):
        kwargs["_semantic"] = running.semantic
        if _wants_generator(unbound):
            kwargs["_generator"] = _GENERATOR
    return function(*args, **kwargs)


def install() -> None:
    """Makes tensors' operators find the running launch. They still work for the compiler."""

    def with_semantic(operator: Any) -> Any:
        @wraps(operator)
        def supplied(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            budget.step()
            semantic = _semantic or getattr(running, "semantic", None)
            return operator(*args, _semantic=semantic, **kwargs)

        return supplied

    for name, member in list(vars(tl.tensor).items()):
        if name.startswith("__") and tl.core.is_builtin(member):
            setattr(tl.tensor, name, with_semantic(member))

    def truth(tensor: Any) -> bool:
        scalar = isinstance(tensor.handle, TensorHandle) and tensor.handle.data.size == 1
        return bool(tensor.handle.data.item()) if scalar else True

    def index(tensor: Any) -> int:
        if not isinstance(tensor.handle, TensorHandle):
            raise TypeError("a tensor has no value while it is being compiled")
        return int(tensor.handle.data.item())

    tl.tensor.__bool__, tl.tensor.__index__ = truth, index

    to_ir = tl.dtype.to_ir
    tl.dtype.to_ir = lambda dtype, builder: (
        dtype if isinstance(builder, InterpreterBuilder) else to_ir(dtype, builder)
    )
