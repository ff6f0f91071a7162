"""Compiles the kernels that the simulator launches, for the GPU that it stands for."""

from collections.abc import Hashable
from typing import Any

from flagreg.compat import triton_ir

_compiles: set[Hashable] = set()


def check(arch: str, function: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
    """Raises the compiler's error, unless the kernel has compiled for the same dtypes and flags.

    Sizes and alignment are left out of that. They would multiply the cost, and seldom matter.
    """
    constants = {p.name for p in function.params if p.is_constexpr}
    form = function, str([_form(value, name in constants) for name, value in arguments.items()])
    if form not in _compiles:
        triton_ir.compile_for(arch, function, arguments, options)
        _compiles.add(form)


def _form(value: Any, is_constant: bool) -> object:
    if isinstance(value, tuple):
        return [_form(item, is_constant) for item in value]
    if type(value) in (int, float) or (type(value) is bool and not is_constant):
        return type(value)
    return getattr(getattr(value, "base", value), "dtype", value)
