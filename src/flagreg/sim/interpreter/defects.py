"""Models of defects reported on the GCU. Each acts on what a kernel does, whatever its op.

They follow the reports and its compiler's source, and are not measurements of the hardware.
"""

import os
import sys
from typing import Any

import numpy as np
import triton.language as tl

from flagreg.compat import triton_ir
from flagreg.manifest.models import Device
from flagreg.sim.interpreter.builder import Builder, handle_of, libdevice, values

_REFUSALS = {
    "64-bit-arguments": "has a 64-bit scalar or pointer argument",
    "int64-widening": "extends an integer to 64 bits",
    "libdevice": "calls {feature}, and the manifest's `device.libdevice` lacks it",
    "tuple-arguments": "has a tuple argument",
}


def check(
    names: frozenset[str], device: Device | None, function: Any, arguments: dict[str, Any]
) -> None:
    """Raises if the modelled compiler refuses a kernel."""
    if names.isdisjoint(_REFUSALS):
        return
    for feature in sorted(triton_ir.uses(function, arguments)):
        name = feature.partition(".")[0]
        is_refused = name != "libdevice" or (device is not None and device.lacks(feature))
        if name in names and name in _REFUSALS and is_refused:
            raise RuntimeError(
                f"simulated defect {name}: cannot compile {function.__name__}, "
                f"which {_REFUSALS[name].format(feature=feature)}"
            )


def builder(names: frozenset[str], spans: list[tuple[int, int]]) -> Builder:
    """The builder for one launch."""
    models = tuple(model for name, model in _MODELS.items() if name in names)
    kind: type[Builder] = type("Defective", models, {}) if models else Builder
    return kind(spans)


class _FloatModulo(Builder):
    """Makes a float remainder equal the dividend, for about one exact multiple in ten."""

    def _spoil(self, result: Any, dividend: Any) -> Any:
        numbers = np.ascontiguousarray(values(dividend), dtype=np.float32)
        unlucky = (numbers.view(np.uint32) * np.uint32(2654435761)) % np.uint32(1009) < 101
        spoilt = np.where((values(result) == 0) & unlucky, values(dividend), values(result))
        return handle_of(spoilt, result.dtype.scalar)

    def create_frem(self, left: Any, right: Any) -> Any:
        return self._spoil(super().create_frem(left, right), left)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], result: Any, pure: bool
    ) -> Any:
        value = super().create_extern_elementwise(library, path, symbol, operands, result, pure)
        return self._spoil(value, operands[0]) if libdevice(symbol)[0] == "fmod" else value


class _Tracking(Builder):
    """Carries marks on a value through the operations that only reshape or convert it."""

    def cast_impl(self, source: Any, target: Any) -> Any:
        return _marked(super().cast_impl(source, target), *source.attr)

    def create_splat(self, kind: Any, source: Any) -> Any:
        return _marked(super().create_splat(kind, source), "splat", *source.attr)

    def create_broadcast(self, source: Any, shape: Any) -> Any:
        return _marked(super().create_broadcast(source, shape), *source.attr)

    def create_expand_dims(self, source: Any, axis: int) -> Any:
        return _marked(super().create_expand_dims(source, axis), *source.attr)


def _marked(handle: Any, *marks: str) -> Any:
    handle.attr.update(dict.fromkeys(marks))
    return handle


class _Int64Fill(_Tracking):
    """Corrupts the upper half of each int64 when one value is stored across a block."""

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *options: Any) -> Any:
        if "splat" in value.attr and value.dtype.scalar.is_int64():
            value = handle_of(value.data ^ np.int64(-0x43425A1D << 32), tl.int64)
        return super().create_masked_store(pointers, value, mask, *options)


class _ZeroStride(_Tracking):
    """Aborts when an address scales an index by an argument that is 0 at run time."""

    def bind(self, arguments: dict[str, Any]) -> None:
        for value in arguments.values():
            if isinstance(value, tl.tensor) and value.type.is_int() and not value:
                _marked(value.handle, "zero")

    def create_mul(self, left: Any, right: Any) -> Any:
        product = super().create_mul(left, right)
        scales = product.data.size > 1 and ("zero" in left.attr or "zero" in right.attr)
        scaled = "zero-stride" in left.attr or "zero-stride" in right.attr
        return _marked(product, "zero-stride") if scales or scaled else product

    def create_add(self, left: Any, right: Any) -> Any:
        return _marked(
            super().create_add(left, right), *{"zero-stride"} & {*left.attr, *right.attr}
        )

    def create_addptr(self, pointers: Any, offset: Any) -> Any:
        if "zero-stride" in offset.attr:
            print(
                "simulated defect zero-stride: a kernel's stride is 0", file=sys.stderr, flush=True
            )
            os.abort()
        return super().create_addptr(pointers, offset)


_MODELS = {"float-modulo": _FloatModulo, "int64-fill": _Int64Fill, "zero-stride": _ZeroStride}
