"""Triton's NumPy builder, with bfloat16, float8, libdevice and bounds checks added."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

from flagreg.errors import NotSimulated
from flagreg.sim.faults import DeviceFault

_look_up = interpreter._get_np_dtype
_np_dtypes: dict[str, Any] = {}


def _get_np_dtype(dtype: Any) -> Any:
    """Caches Triton's look-up, which would otherwise take a fifth of a kernel's time."""
    scalar = dtype.scalar
    name = "pointer" if isinstance(scalar, tl.pointer_type) else scalar.name
    if name not in _np_dtypes:
        _np_dtypes[name] = _look_up(dtype)
    return _np_dtypes[name]


interpreter._get_np_dtype = _get_np_dtype


_FLOAT8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def _is_float8(dtype: Any) -> bool:
    return bool(dtype.name.startswith("fp8"))  # Triton's `is_fp8` holds for a pointer to one too


def _float8(dtype: Any) -> torch.dtype:
    if dtype.name not in _FLOAT8:
        raise NotSimulated(f"the simulator does not implement {dtype.name}")
    return _FLOAT8[dtype.name]


def values(handle: Any) -> Any:
    """A handle's numbers. bfloat16 and float8, held as raw bits, come back as float32."""
    if _is_float8(handle.dtype.scalar):
        dtype = _float8(handle.dtype.scalar)
        return _from_torch(lambda bits: bits.view(dtype).float())(handle.data)
    if handle.dtype.scalar.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _is_raw(handle: Any) -> bool:
    return bool(handle.dtype.scalar.is_bf16() or _is_float8(handle.dtype.scalar))


def handle_of(numbers: Any, dtype: Any) -> Any:
    """The inverse of `values`. It rounds to the nearest even. float8 saturates, as on a GPU."""
    if _is_float8(dtype):
        narrow = _float8(dtype)
        most = torch.finfo(narrow).max
        numbers = np.clip(np.asarray(numbers, dtype=np.float32), -most, most)
        return TensorHandle(_from_torch(lambda x: x.to(narrow).view(torch.uint8))(numbers), dtype)
    if not dtype.is_bf16():
        return TensorHandle(np.asarray(numbers).astype(_get_np_dtype(dtype), copy=False), dtype)
    numbers = np.asarray(numbers, dtype=np.float32)
    bits = numbers.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16), dtype)


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *arrays: function(*(torch.from_numpy(np.array(a)) for a in arrays)).numpy()


# libdevice's functions, where NumPy has none of that name. `fast_` and a type suffix are ignored.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ["acos", "asin", "atan", "atan2"]},
    **{name: getattr(np, f"arc{name[1:]}") for name in ["acosh", "asinh", "atanh"]},
    **{name: _from_torch(getattr(torch, name)) for name in ["erf", "erfc", "erfinv", "lgamma"]},
    **dict.fromkeys(("fdiv", "ddiv", "fdivide"), np.divide),
    **dict.fromkeys(("pow", "powi", "pown"), np.power),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("cyl_bessel_i0", "i0"), _from_torch(torch.special.i0)),
    **dict.fromkeys(("cyl_bessel_i1", "i1"), _from_torch(torch.special.i1)),
    "iabs": np.abs,
    "exp10": lambda x: np.power(10.0, x),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def libdevice(symbol: str) -> tuple[str, Callable[..., Any]]:
    """The plain name of a symbol such as `__nv_fast_expf`, and a function that computes it."""
    name = re.sub(r"^__(nv|ocml|triton_hip)_(fast_)?|_r[nzud]$|_f(16|32|64)$", "", symbol)
    for candidate in (name, name[:-1]):
        function = _LIBDEVICE.get(candidate) or getattr(np, candidate, None)
        if candidate in _LIBDEVICE or isinstance(function, np.ufunc):
            return candidate, function  # type: ignore[return-value]
    raise NotSimulated(f"the simulator does not implement libdevice's {symbol}")


class Builder(InterpreterBuilder):  # type: ignore[misc]
    """Executes one launch."""

    is_amd = False

    def __init__(self, storages: list[tuple[int, int]]) -> None:
        """Takes the start and end address of each operand's memory."""
        super().__init__()
        self.options = InterpreterOptions(sanitize_overflow=False)
        self._storages: list[tuple[int, int]] | None = storages

    def bind(self, arguments: dict[str, Any]) -> None:
        """Receives the kernel's arguments, before its first program runs."""

    def get_bf16(self, value: float) -> Any:
        return handle_of([value], tl.bfloat16)

    def cast_impl(self, source: Any, target: Any) -> Any:
        return handle_of(values(source), target.scalar)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        result = self.cast_impl(source, target)
        if rounding == ir.ROUNDING_MODE.RTZ:  # one less in the bits is one step towards zero
            bits = result.data.view(f"u{result.data.itemsize}")
            too_far = abs(values(result)) > abs(values(source))
            result.data = (bits - too_far).view(result.data.dtype)
        return result

    def binary_op(self, left: Any, right: Any, op: Callable[..., Any]) -> Any:
        if left.data.dtype == bool and op in (np.add, np.subtract):
            op = np.not_equal  # one-bit integers wrap around
        result = op(values(left), values(right))
        return handle_of(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def unary_op(self, operand: Any, op: Callable[..., Any]) -> Any:
        return handle_of(op(values(operand)), operand.dtype.scalar)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        return handle_of(np.clip(*map(values, (operand, low, high))), operand.dtype.scalar)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return handle_of(values(x).astype(np.float64) * values(y) + values(z), z.dtype.scalar)

    def create_erf(self, operand: Any) -> Any:
        return self.unary_op(operand, _LIBDEVICE["erf"])

    def create_dot(self, a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
        a, b = (self.cast_impl(x, tl.float32) if _is_raw(x) else x for x in (a, b))
        return super().create_dot(a, b, accumulator, *options)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], result: Any, pure: bool
    ) -> Any:
        if self.is_amd and symbol.startswith("__nv_"):
            raise RuntimeError(f"cannot compile a call to NVIDIA's {symbol} for an AMD GPU")
        arrays = [values(operand) for operand in operands]
        wide = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays]
        name, function = libdevice(symbol)
        # The others are computed in double precision, and rounded once.
        exact = function(*(arrays if name == "nextafter" else wide))
        rounded = handle_of(exact, result.scalar)
        if symbol.endswith("_rz"):
            data = rounded.data
            rounded.data = np.where(abs(data) > abs(exact), np.nextafter(data, 0 * data), data)
        return rounded

    def create_int_to_ptr(self, source: Any, target: Any) -> Any:
        self._storages = None  # an address that the kernel computes may be in any tensor
        return self.create_bitcast(source, target)

    def _inside(self, pointers: Any, mask: Any) -> Any:
        """The part of `mask` whose addresses are in an operand's storage."""
        if self._storages is None:
            return mask
        addresses = pointers.data
        lowest, highest = int(addresses.min()), int(addresses.max())
        if any(start <= lowest and highest < end for start, end in self._storages):
            return mask
        inside = np.zeros(addresses.shape, dtype=bool)
        for start, end in self._storages:
            inside |= (addresses >= np.uint64(start)) & (addresses < np.uint64(end))
        return TensorHandle(mask.data & inside, tl.int1)

    def _check_write(self, pointers: Any, mask: Any) -> None:
        inside = self._inside(pointers, mask)
        if inside is not mask and (inside.data != mask.data).any():
            raise DeviceFault(
                "illegal memory access: a simulated kernel wrote outside its operands"
            )

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        # Real kernels often read a little too far, unharmed. Here such lanes count as masked.
        return super().create_masked_load(pointers, self._inside(pointers, mask), *args, **kwargs)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *options: Any) -> Any:
        self._check_write(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *options)

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        self._check_write(pointers, TensorHandle(np.ones(pointers.data.shape, bool), tl.int1))
        return super().create_atomic_cas(pointers, *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check_write(pointers, mask)
        if not value.dtype.scalar.is_bf16():
            return super().create_atomic_rmw(op, pointers, value, mask, *rest)
        # Triton's native code has no bfloat16, and allows only addition for it. Lane by lane:
        before = np.zeros(pointers.data.shape, dtype=np.uint16)
        for lane in zip(*np.nonzero(mask.data), strict=True):
            address = TensorHandle(pointers.data[lane].reshape(1), pointers.dtype)
            old = self.create_load(address, None, None, False)
            self.create_store(
                address, handle_of(values(old) + values(value)[lane], tl.bfloat16), None, None
            )
            before[lane] = old.data[0]
        return TensorHandle(before, tl.bfloat16)
