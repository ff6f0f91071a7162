"""Stands in for the kernels of PyTorch that put a Python number on the device.

They wrap it in a tensor that promotes as a number does, and call other ops with that. PyTorch
cannot hand such a tensor to a Python kernel, so `2 ** x` would fail an internal assertion.
"""

from typing import Any

import torch

from flagreg.compat import ops
from flagreg.compat.numbers import WIDEST
from flagreg.compat.ops import Args, Kwargs, Op, Step

_TENSOR_FORMS = {
    f"{name}.{scalar}{out}": f"{name}.{tensor}{out}"
    for name, scalar, tensor in (
        ("pow", "Scalar", "Tensor_Tensor"),
        ("isin", "Scalar_Tensor", "Tensor_Tensor"),
        ("bucketize", "Scalar", "Tensor"),
        ("searchsorted", "Scalar", "Tensor"),
    )
    for out in ("", "_out")
}


def affected(backend: str) -> list[Op]:
    """The ops that need a registration for this, even if they have no rules."""
    return [op for op in map(ops.op, _TENSOR_FORMS) if op.has_kernel(backend)]


def is_affected(op: Op) -> bool:
    return op.key in _TENSOR_FORMS


def previous(op: Op, dispatch_key: str) -> Step:
    """As `Op.previous`. An affected op gets its Tensor form's kernel, on a plain 0-dim tensor."""
    if not (op.key in _TENSOR_FORMS and op.has_kernel(dispatch_key)):
        return op.previous(dispatch_key)
    kernel = ops.op(_TENSOR_FORMS[op.key]).previous(dispatch_key)
    at = int(op.arguments[0].is_tensor)

    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        number, other = args[at], args[1 - at]
        wide = torch.tensor(number, dtype=WIDEST[type(number)], device="cpu")
        cast = wide.to(torch.result_type(other, number))
        value = other.new_full((), cast.item(), dtype=cast.dtype)  # a fill can be captured
        return kernel(keyset, (*args[:at], value, *args[at + 1 :]), kwargs)

    return run
