"""Boxed calls in which a Python number stands for a tensor.

`x + 2` reaches a Python kernel with the number unwrapped, and only a handful of ops accept it back.
Wrapping it in a tensor would change type promotion and rounding. While an op in the `prims`
namespace runs, though, torch accepts a number for any tensor, and wraps it as `+` does.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
NUMBERS = frozenset(WIDEST)

_pending = threading.local()


def _run_pending() -> None:
    _pending.result = _pending.__dict__.pop("call")()


_prims = torch.library.Library("prims", "FRAGMENT")
_prims.define("_flagreg_with_numbers() -> ()")
_prims.impl("_flagreg_with_numbers", _run_pending, "CPU")
# Straight to its kernel. If it were dispatched, a mode or a transform would intercept it, and the
# call inside would run below them and below autograd, with no gradient.
_enter_prims = partial(
    torch.ops.prims._flagreg_with_numbers.default._op_dk, torch._C.DispatchKey.CPU
)
_has_function_mode = torch._C._is_torch_function_mode_enabled


def with_numbers(call: Callable[[], Any]) -> Any:
    """Makes a boxed call, with numbers allowed in place of tensors."""
    _pending.call = call
    if _has_function_mode():
        with torch._C.DisableTorchFunction():
            _enter_prims()
    else:
        _enter_prims()
    return _pending.__dict__.pop("result")
