"""Launches the kernels that check one tensor, and copy it with its bad values replaced."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flagreg.compat import checks_kernel
from flagreg.dispatch.checks import faults, words
from flagreg.dispatch.checks.allowed import Allowed, Total
from flagreg.dispatch.checks.faults import Complaint
from flagreg.dispatch.operands import span

MOST = 2**29
"""The most elements that one launch may span, so that its offsets fit in 32 bits."""

_BLOCK, _RANK = 1024, 3

Dims = list[tuple[int, int]]
"""Sizes and strides, the outermost first."""


def sanitised(
    key: str,
    tensor: Tensor,
    allowed: Allowed,
    record: Tensor,
    programs: int,
    copies: bool = True,
    flag: Tensor | None = None,
) -> Tensor:
    """A dense copy of a tensor, in the same order of dimensions and expanded in the same way.

    Unless it `copies`, it only checks the tensor, and returns that. With a `flag` that is 0
    on the device, it does not even read it.
    """
    total = allowed.total
    if total and total.spread_over is None:
        tensor = tensor.contiguous()
    dims, strides = _walk(tensor)
    count = math.prod(size for size, _ in dims)
    copy = tensor.new_empty_strided(tensor.shape, strides) if copies else tensor
    code = _code(key, allowed.complaint, tensor.dtype, is_index=allowed.kind == "index")
    limits, width = _limits(allowed, tensor.dtype), _width(tensor)
    for part, offset, start in _parts(dims, torch.sym_int(tensor.storage_offset()), 0):
        sizes, steps = zip(*[(1, 1)] * (_RANK - len(part)), *part, strict=True)
        length = math.prod(sizes)
        checks_kernel.check_range[(min(-(-length // _BLOCK), programs),)](
            _as_integers(tensor, offset, span(sizes, steps)),
            None if copy is tensor else _as_integers(copy, start, length),
            flag,
            record,
            code,
            length,
            *sizes[1:],
            *steps,
            *limits,
            IS_DENSE=part == [(length, 1)],
            WORDS=width,
            BLOCK=_BLOCK,
        )
    if total:
        _check_totals(key, copy, count, total, record, programs)
    return copy


def _check_totals(
    key: str, copy: Tensor, count: int, total: Total, record: Tensor, programs: int
) -> None:
    length = (copy.shape or [1])[-1] if total.spread_over is None else count
    step = MOST // length * length
    for start in range(0, count, step):
        rows = min(step, count - start) // length
        checks_kernel.check_totals[(min(rows, programs),)](
            _as_integers(copy, start, rows * length),
            record,
            _code(key, total.complaint, torch.int64, is_index=False),
            rows,
            length,
            (total.spread_over or length) // length,
            total.low,
            total.high,
            *words.split(words.encode(total.mend, copy.dtype)),
            COUNTS=total.counts,
            WORDS=_width(copy),
            BLOCK=_BLOCK,
        )


def fits(tensor: Tensor, allowed: Allowed) -> bool:
    """Whether the kernels can check a tensor. They add up rows in 32 bits."""
    if not (total := allowed.total):
        return True
    return max(total.high, total.spread_over or (tensor.shape or [1])[-1]) <= MOST


def _code(key: str, text: str | None, dtype: torch.dtype, *, is_index: bool) -> int:
    return faults.code_of(Complaint(key, text, dtype, is_index)) if text else 0


def _limits(allowed: Allowed, dtype: torch.dtype) -> tuple[int, ...]:
    """The arguments of `check_range` from `low_lo` to `wrap`."""
    low, high = words.encode(allowed.low, dtype), words.encode(allowed.high, dtype)
    least = int(low > 0 or allowed.but == 0)
    accepted = -0.0 if dtype.is_floating_point else least if allowed.also is None else allowed.also
    special = words.encode(accepted if allowed.but is None else allowed.but, dtype)
    most = least if allowed.complaint else min(high, 2**31 - 1)
    wrap = high + 1 if allowed.wraps and high < 2**31 - 1 and dtype.itemsize >= 4 else 0
    bounds = (word for bound in (low, high, special) for word in words.split(bound))
    return *bounds, int(allowed.but is not None), least, most, wrap


def _walk(tensor: Tensor) -> tuple[Dims, list[int]]:
    """The fewest dimensions that reach each element once, and a copy's strides in that order."""
    shape, given = tensor.shape, tensor.stride()
    dims: Dims = []
    strides, count = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (given[dim], -dim)):
        if given[dim] or shape[dim] == 1:
            strides[dim], count = count, count * shape[dim]
        if given[dim] and shape[dim] > 1:
            if dims and given[dim] == dims[0][0] * dims[0][1]:
                dims[0] = dims[0][0] * shape[dim], dims[0][1]
            else:
                dims.insert(0, (shape[dim], given[dim]))
    return dims or [(1, 1)], strides


def _parts(dims: Dims, offset: int, start: int) -> Iterator[tuple[Dims, int, int]]:
    """Halves a walk until one launch can take each part. Gives its offsets in source and copy."""
    sizes, strides = zip(*dims, strict=True)
    (size, stride), *inner = dims
    if len(dims) <= _RANK and max(span(sizes, strides), math.prod(sizes)) <= MOST:
        yield dims, offset, start
        return
    for first, length in ((0, size // 2), (size // 2, size - size // 2)):
        half = [(length, stride), *inner] if length > 1 else inner or [(1, 1)]
        yield from _parts(half, offset + first * stride, start + first * math.prod(sizes[1:]))


def _width(tensor: Tensor) -> int:
    return 2 if tensor.element_size() == 8 else 1


def _as_integers(tensor: Tensor, offset: int, length: int) -> Tensor:
    return tensor.as_strided((length,), (1,), offset).view(words.CARRIERS[tensor.dtype])
