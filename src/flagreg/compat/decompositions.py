"""torch's decompositions: those in its Python table, and composite ops' own kernels."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from flagreg.compat import ops
from flagreg.compat.composites import composite_key
from flagreg.compat.numbers import with_numbers
from flagreg.compat.ops import Kernel, Op


@cache
def _table() -> dict[str, Callable[..., Any]]:
    return {
        ops.op_of(overload).key: function
        for overload, function in decomposition_table.items()
        if isinstance(overload, torch._ops.OpOverload) and overload.namespace == "aten"
    }


@cache
def names() -> dict[str, str]:
    known = ops.schemas()
    return {key: function.__name__ for key, function in sorted(_table().items()) if key in known}


def from_table(op: Op) -> Kernel | None:
    return _table().get(op.key)


def of_composite(op: Op) -> Kernel | None:
    if (key := composite_key(op)) is None:
        return None
    return lambda *args, **kwargs: with_numbers(partial(op.run_kernel, key, *args, **kwargs))
