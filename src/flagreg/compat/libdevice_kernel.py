"""The functions of CUDA's libdevice that FlagGems calls, and that HIP's lacks in some release.

FlagGems has stand-ins for the two divisions, but they round the quotient to an integer.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def div_rn(x, y):
    quotient = x / y  # in float32 it may be approximate
    if quotient.dtype.is_fp32():
        quotient = tl.div_rn(x, y)
    return quotient


@triton.jit
def div_rz(x, y):
    nearest = div_rn(x, y)
    remainder = tl.fma(-nearest, y, x)
    is_too_far = ((remainder < 0) & (x > 0)) | ((remainder > 0) & (x < 0))
    BITS: tl.constexpr = tl.int64 if nearest.dtype.is_fp64() else tl.int32
    # One less in the bits is one step towards zero.
    bits = nearest.to(BITS, bitcast=True) - is_too_far.to(BITS)
    return bits.to(nearest.dtype, bitcast=True)


@triton.jit
def finitef(x):
    return tl.abs(x) < float("inf")


@triton.jit
def rint(x):
    return libdevice.nearbyint(x)


isfinited = finitef
