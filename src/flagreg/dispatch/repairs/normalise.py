"""The `normalise` remedy: hands a kernel the plain operands that TensorIterator would."""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat import ops, torch_runtime
from flagreg.compat.numbers import NUMBERS, WIDEST
from flagreg.compat.ops import Kernel
from flagreg.dispatch.operands import is_dense, is_expanded, span
from flagreg.dispatch.repairs import cast, results
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.prediction import predict
from flagreg.dispatch.scalars import is_inexact
from flagreg.dispatch.traits import Trait, traits
from flagreg.rules.repairs import DIMENSIONS

_EVERYTHING = frozenset(
    {"contiguous", "aligned", "lazy-bits", "scalar", "mixed-devices", "mixed-dtypes", "rank"}
    | {"broadcasting", *DIMENSIONS}
)
_ENDED_AS = {"all-data": "dtypes", "mixed-data": "mixed-dtypes", "broadcast": "broadcasting"}
# A 0-dim operand that gains dimensions would count for more in promotion, so that is settled first.
_PROMOTING = frozenset(
    {"scalar", "mixed-devices", "mixed-dtypes", "dtypes", "all-dtypes"}
    | {"rank", "broadcasting", "mixed-shapes"}
)


def normalise(call: Call, keys: Collection[str], kernel: Kernel) -> Any:
    """Runs a kernel on a call that is rewritten to end the clauses with these keys, or else all."""
    needs = {_ENDED_AS.get(key, key) for key in keys} or _EVERYTHING
    if (empty := call.empty_result()) is not None:
        return empty
    if not needs.isdisjoint(DIMENSIONS):
        call = _with_dimensions(call)
    return call.rewritten(_Plain(call, needs), kernel)


def _with_dimensions(call: Call) -> Call:
    """Makes dimensions positive, and lists them where none stands for all."""
    argument = next((a for a in call.op.arguments if a.name in ("dim", "dims")), None)
    if argument is None or not (operands := results.operands(call.values)):
        return call
    # `stack` counts in its result's dimensions.
    rank = max(1, operands[0].ndim, *(len(x.shape) for x in call.layouts or () if x))
    value = call.op.with_defaults(call.values)[argument.name]
    reduces = argument.is_list and any(a.name == "keepdim" for a in call.op.arguments)
    if reduces and (value is None or not (value or Trait.EMPTY_DIMS_ARE_NONE in traits(call.op))):
        value = range(operands[0].ndim)
    if value is None:
        return call
    positive = [dim % rank for dim in value] if argument.is_list else value % rank
    return replace(call, values=call.values | {argument.name: positive})


class _Plain:
    """Rewrites one call's operands. `needs` holds the keys of the clauses that it has to end."""

    def __init__(self, call: Call, needs: Collection[str]) -> None:
        self._op, self._needs, self._device = call.op, needs, call.device
        self._result = next(iter(call.layouts or ()), None)
        given = [a for a in call.op.arguments if a.is_tensor and a.name in call.values]
        data = [call.values[a.name] for a in given if self._is_data(a) and not a.is_out]
        self._is_elementwise = bool(call.op.is_pointwise and self._result and data)
        self._has_dim = any(a.name in ("dim", "dims") for a in call.op.arguments)
        self._half = cast.opmath(call.op) if {"dtypes", "all-dtypes"} & {*needs} else {}
        self._dtypes = self._promotion(call, [value for value in data if value is not None])

    def _is_data(self, argument: Argument) -> bool:
        return not (argument.is_index or argument.is_mask)

    def _promotion(self, call: Call, data: list[Any]) -> tuple[torch.dtype, ...]:
        """The dtypes that each data operand is cast to in turn."""
        if self._result is None or _PROMOTING.isdisjoint(self._needs):
            return ()
        result = self._result.dtype
        if not self._is_elementwise:  # a sum or a product is computed in its result's dtype
            accumulates = any(argument.name == "dtype" for argument in self._op.arguments)
            is_integer = (
                bool(data) and isinstance(data[0], Tensor) and not is_inexact(data[0].dtype)
            )
            return (result,) if accumulates and is_integer and not self._op.is_random else ()
        if Trait.UNIFORM in traits(self._op):
            data = data[:1]
        common, result = _result_type(data), _unwritten_dtype(call) or result
        if is_inexact(result) and not is_inexact(common):
            common = result
        has_number = any(not isinstance(value, Tensor) or value.is_cpu for value in data)
        wide = (cast.opmath(self._op) if has_number else self._half).get(common, common)
        is_rounded = result is torch.bool or Trait.ROUNDS_NUMBERS in traits(self._op)
        return (common, wide) if is_rounded else (wide,)

    def __call__(self, argument: Argument, value: Any) -> Any:
        needs = self._needs
        if argument.is_tensor and type(value) in NUMBERS and "scalar" in needs and self._dtypes:
            value = torch.tensor(value, dtype=WIDEST[type(value)], device="cpu")
        elif type(value) in (int, float) and (argument.is_tensor or argument.type == "Scalar"):
            return self._rounded(value)
        elif not (argument.is_tensor and isinstance(value, Tensor)):
            return cast.casting(self._half)(argument, value)
        elif value.is_cpu and "mixed-devices" not in needs:
            return value
        if "lazy-bits" in needs:
            value = results.without_lazy_bits(value)
        if self._is_data(argument) and not argument.is_out:
            value = reduce(Tensor.to, self._dtypes, value)
        value = results.moved(cast.casting(self._half)(argument, value), self._device)
        # The value of a fill has to stay 0-dim.
        return self._laid_out(value if argument.name == "value" else self._shaped(value))

    def _rounded(self, number: float) -> float:
        """A kernel that gets widened data no longer rounds a number to the data's own dtype."""
        if len(set(self._dtypes)) < 2:
            return number
        with torch_runtime.outside_modes():
            return (
                torch.tensor(number, dtype=torch.float64, device="cpu").to(self._dtypes[0]).item()
            )

    def _shaped(self, tensor: Tensor) -> Tensor:
        expands = self._is_elementwise and {"broadcasting", "mixed-shapes"} & {*self._needs}
        if expands and self._result and tensor.shape != self._result.shape:
            tensor = tensor.expand(self._result.shape).contiguous()
        if "rank" in self._needs and not tensor.ndim and (self._is_elementwise or self._has_dim):
            return tensor.view(1)
        return tensor

    def _laid_out(self, tensor: Tensor) -> Tensor:
        faults = {
            "contiguous": not tensor.is_contiguous(),
            "dense": not is_dense(tensor),
            "expanded": is_expanded(tensor),
            "aligned": tensor.data_ptr() % 16,
            "span": span(tensor.shape, tensor.stride()) > tensor.numel(),
        }
        if any(faults.get(need) for need in self._needs):
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor


def _unwritten_dtype(call: Call) -> torch.dtype | None:
    """For an in-place or `out=` call, the dtype of its result before that is cast and written."""
    for key in ops.siblings(call.op.key)[: call.op.mutates]:
        for layout in predict(ops.op(key), results.for_sibling(call.op, call.values)) or ():
            return layout.dtype if layout else None
    return None


def _result_type(data: list[Any]) -> torch.dtype:
    """`torch.result_type` for any number of operands. Those with dimensions count for most."""
    tensors = sorted((v for v in data if isinstance(v, Tensor)), key=lambda t: not t.ndim)
    first, *others = tensors + [value for value in data if not isinstance(value, Tensor)]
    dtype = torch.result_type(first, first)
    for other in others:
        shape = (1,) * bool(getattr(first, "ndim", 0))
        dtype = torch.result_type(torch.empty(shape, dtype=dtype, device="meta"), other)
    return dtype
