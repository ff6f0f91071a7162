"""Asks the active Triton backend what it would compile into a kernel about a pointer argument."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any


def of_pointers() -> Callable[[Any], Hashable]:
    """Returns a function whose result differs for two pointers that cannot share a binary.

    Every backend looks at alignment. AMD's also uses 32-bit offsets into a storage under 2 GiB.
    """
    import triton
    from triton.backends import backends
    from triton.backends.compiler import BaseBackend

    target = triton.runtime.driver.active.get_current_target()
    kinds = (each.compiler for each in backends.values())
    # The simulator's model of a vendor's driver has no compiler.
    backend = next((kind(target) for kind in kinds if kind.supports_target(target)), BaseBackend)
    if hasattr(backend, "get_tensor_specialization"):  # from Triton 3.6
        return partial(backend.get_tensor_specialization, align=True)
    if hasattr(backend, "get_arg_specialization"):  # from 3.3
        return partial(backend.get_arg_specialization, ty="tensor", align=True)
    if hasattr(backend, "compute_spec_key"):  # 3.2
        return partial(backend.compute_spec_key, align=True)
    return lambda pointer: pointer.data_ptr() % 16 == 0
