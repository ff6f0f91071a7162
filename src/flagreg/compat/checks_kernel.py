"""The kernels that look for values which PyTorch refuses. `flagreg.dispatch.checks` launches them.

They run wherever Triton does, so they have no tuples, atomics, libdevice or 64-bit arithmetic.
Every dtype arrives as integers, and a 64-bit value is a low and a high word.
"""

import triton
import triton.language as tl

TAG = tl.constexpr(0x5AFE)
"""The upper half of every fault's code. Memory that was never written does not look like one."""
SLOT_WORDS = tl.constexpr(5)
"""A record is a fault's code, and then a slot for each program: the code, a value and a bound."""


@triton.jit
def _report(record, code, lo, hi, bound_lo, bound_hi):
    """Keeps the first fault. A slot has one writer, so its words belong together."""
    slot = record + 1 + tl.program_id(0) * SLOT_WORDS
    pending = tl.load(record)
    is_first = (((pending >> 16) != TAG) | (pending == code)) & (tl.load(slot) != code)
    tl.store(slot + 1, lo, mask=is_first)
    tl.store(slot + 2, hi, mask=is_first)
    tl.store(slot + 3, bound_lo, mask=is_first)
    tl.store(slot + 4, bound_hi, mask=is_first)
    tl.store(slot, code, mask=is_first)
    tl.store(record, code, mask=is_first)


@triton.jit
def _load(values, at, mask, WORDS: tl.constexpr):
    lo = tl.load(values + at * WORDS, mask=mask, other=0).to(tl.int32)
    hi = lo >> 31
    if WORDS == 2:
        hi = tl.load(values + at * 2 + 1, mask=mask, other=0)
    return lo, hi


@triton.jit
def _store(values, at, lo, hi, mask, WORDS: tl.constexpr):
    tl.store(values + at * WORDS, lo.to(values.dtype.element_ty), mask=mask)
    if WORDS == 2:
        tl.store(values + at * 2 + 1, hi, mask=mask)


@triton.jit
def _is_less(a_lo, a_hi, b_lo, b_hi):
    is_lower = (a_lo < b_lo) ^ ((a_lo ^ b_lo) < 0)  # Ascend's compiler cannot compare uint32
    return (a_hi < b_hi) | ((a_hi == b_hi) & is_lower)


@triton.jit
def _offset(at, size1, size2, stride0, stride1, stride2, IS_DENSE: tl.constexpr):
    if not IS_DENSE:
        outer = at // size2
        at = (outer // size1) * stride0 + (outer % size1) * stride1 + (at % size2) * stride2
    return at


# fmt: off
@triton.jit(do_not_specialize=[
    "code", "count", "size1", "size2", "stride0", "stride1", "stride2", "low_lo", "low_hi",
    "high_lo", "high_hi", "special_lo", "special_hi", "refuses_special", "least", "most", "wrap",
])
def check_range(
    source, copy, flag, record, code, count, size1, size2, stride0, stride1, stride2,
    low_lo, low_hi, high_lo, high_hi, special_lo, special_hi, refuses_special, least, most, wrap,
    IS_DENSE: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """Checks values. Any `copy` gets them, with `most` for one above the range and `least` for
    any other bad one.

    One special value has a verdict of its own. A negative value has `wrap` added. With a code of 0,
    nothing is reported.
    """
    if flag is not None:
        count = tl.where(tl.load(flag) == 0, 0, count)
    first = tl.zeros([BLOCK], tl.int32) + count
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside = at < count
        offsets = _offset(at, size1, size2, stride0, stride1, stride2, IS_DENSE)
        lo, hi = _load(source, offsets, inside, WORDS)
        is_above = _is_less(high_lo, high_hi, lo, hi)
        is_outside = (is_above | _is_less(lo, hi, low_lo, low_hi)).to(tl.int32)
        is_bad = tl.where((lo == special_lo) & (hi == special_hi), refuses_special, is_outside) != 0
        first = tl.where(is_bad & inside, tl.minimum(first, at), first)
        if copy is not None:
            wraps = (hi < 0) & (wrap > 0)
            lo = tl.where(is_bad, tl.where(is_above, most, least), tl.where(wraps, lo + wrap, lo))
            _store(copy, at, lo, tl.where(is_bad | wraps, 0, hi), inside, WORDS)
    found = tl.min(first, 0)
    if (found < count) & (code != 0):
        offset = _offset(found, size1, size2, stride0, stride1, stride2, IS_DENSE)
        bad_lo, bad_hi = _load(source, offset, found < count, WORDS)
        _report(record, code, bad_lo, bad_hi, high_lo, high_hi)


# fmt: off
@triton.jit(do_not_specialize=[
    "code", "rows", "length", "scale", "low", "high", "mend_lo", "mend_hi",
])
def check_totals(
    values, record, code, rows, length, scale, low, high, mend_lo, mend_hi,
    COUNTS: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """Adds up each dense row, or with `COUNTS` counts its positive values, and scales that.

    A row whose total is out of range becomes `mend`, followed by zeros.
    """
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        sums = tl.zeros([BLOCK], tl.int32)
        rough = tl.zeros([BLOCK], tl.float32)  # it shows whether the sum has overflowed
        for start in range(0, length, BLOCK):
            at = start + tl.arange(0, BLOCK)
            lo, hi = _load(values, row * length + at, at < length, WORDS)
            if COUNTS:
                lo = ((hi >= 0) & ((lo | hi) != 0)).to(tl.int32)
            sums += lo
            rough += lo.to(tl.float32)
        total = tl.sum(sums, 0) * scale
        if (total < low) | (total > high) | (tl.sum(rough, 0) > 3e9):
            _report(record, code, total, total >> 31, high, high >> 31)
            for begin in range(0, length, BLOCK):
                to = begin + tl.arange(0, BLOCK)
                new_lo, new_hi = tl.where(to == 0, mend_lo, 0), tl.where(to == 0, mend_hi, 0)
                _store(values, row * length + to, new_lo, new_hi, to < length, WORDS)
