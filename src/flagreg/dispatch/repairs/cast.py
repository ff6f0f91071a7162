"""The `cast` remedy: computes a call in another dtype."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat.ops import Op
from flagreg.dispatch.repairs import results
from flagreg.dispatch.repairs.call import Call, Rewrite
from flagreg.dispatch.repairs.prediction import Declined
from flagreg.dispatch.traits import Trait, traits

Casts = Mapping[torch.dtype, torch.dtype]

_OPMATH: Casts = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


def opmath(op: Op) -> Casts:
    """The casts under which an op rounds once, as PyTorch's kernels for half precision do."""
    return {} if op.is_random or Trait.DEPENDS_ON_DTYPE in traits(op) else _OPMATH


def casting(casts: Casts) -> Rewrite:
    def rewrite(argument: Argument, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in casts and not argument.is_index:
            return value.to(casts[value.dtype])
        if argument.name == "half_to_float" and torch.float16 in casts:
            return False
        return casts.get(value, value) if isinstance(value, torch.dtype) else value

    return rewrite


def cast(call: Call, names: Mapping[str, str]) -> Any:
    casts = {getattr(torch, source): getattr(torch, target) for source, target in names.items()}
    found = [tensor.dtype for tensor in results.operands(call.values)]
    found += [value for value in call.values.values() if isinstance(value, torch.dtype)]
    if casts.keys().isdisjoint(found):
        raise Declined("it has none of the dtypes")
    return call.rewritten(casting(casts), call.op.dispatch)
