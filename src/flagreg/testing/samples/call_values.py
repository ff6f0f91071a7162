"""Summarises a tensor without its contents, and draws another like it from the summary."""

import math
import random
from collections.abc import Collection
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import ops
from flagreg.dispatch.operands import span
from flagreg.testing import calls
from flagreg.testing.calls import dtype_name, laid_out, misalignment
from flagreg.testing.samples.call_file import Operand

_SAMPLE = 2**16
"""The most cells of a tensor that are read, unless it holds indices or a mask."""
_PERIOD = 65_521
"""It is prime, so that no two nearby rows are the same."""
_MOST_INDICES = 2**20
"""Up to this many, indices and masks are drawn in full, since repeats would change their cost."""


def outline(tensor: Tensor, *, cpu: bool) -> Operand:
    """A tensor's summary, with nothing about its values."""
    usual = tensor.stride() == _contiguous(tuple(tensor.shape))
    return Operand(
        dtype=dtype_name(tensor.dtype),
        shape=tuple(tensor.shape),
        strides=None if usual else tensor.stride(),
        offset=misalignment(tensor),
        cpu=cpu,
        conj=tensor.is_conj(),
        neg=tensor.is_neg(),
    )


def summarise(
    tensor: Tensor, *, cpu: bool, markers: Collection[int] = (), axis: int | None = None
) -> Operand:
    """A tensor's summary. Indices have an `axis`, and may have `markers` that index nothing."""
    operand = outline(tensor, cpu=cpu)
    if not tensor.numel():
        return operand
    cells = tensor.detach().as_strided(operand.cells, tensor.stride())
    if cells.is_floating_point() or cells.is_complex():
        found = _floats(cells)
    elif cells.dtype is torch.bool:
        unset = cells.numel() - int(cells.cpu().count_nonzero())
        found = {"counts": {"0": unset} if unset else {}, "range": (1, 1)}
    else:
        found = _integers((_sample(cells) if axis is None else cells.cpu()).long(), markers, axis)
    return operand.model_copy(update=found)


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[at + 1 :]) for at in range(len(shape)))


def _sample(cells: Tensor) -> Tensor:
    """Evenly spaced cells, on the CPU."""
    while cells.numel() > _SAMPLE:
        longest = max(range(cells.ndim), key=cells.size)
        cells = cells[(*[slice(None)] * longest, slice(None, None, 3))]
    return cells.cpu().resolve_conj().resolve_neg()


def _floats(cells: Tensor) -> dict[str, Any]:
    values = _sample(cells).real.double()
    # A mask of the least float32 is still one after a sum, or a cast to bfloat16.
    huge = values.isfinite() & (values.abs() > torch.finfo(cells.dtype).max / 2)
    special = {
        "0": values == 0,
        "-inf": values == -math.inf,
        "inf": values == math.inf,
        "min": huge & (values < 0),
        "max": huge & (values > 0),
    }
    counts = {k: int(at.sum()) * cells.numel() // values.numel() for k, at in special.items()}
    found: dict[str, Any] = {"counts": {name: n for name, n in counts.items() if n}}
    rest = values[values.isfinite() & ~huge & (values != 0)]
    if not rest.numel():
        return found
    low, high = float(rest.min()), float(rest.max())
    found["ascending"] = values.numel() > 3 and _ascends(values)
    if rest.equal(rest.round()) and max(-low, high) < 2**24:
        return found | {"range": (int(low), int(high))}
    # Rounding inwards keeps the values inside any domain that they were in.
    for digits in (2, 3):
        ends = _rounded(low, digits, ROUND_CEILING), _rounded(high, digits, ROUND_FLOOR)
        if ends[0] < ends[1]:
            scale = max(-low, high)  # so that no square overflows
            spread, mean = (float(each) * scale for each in torch.std_mean(rest / scale))
            return found | {"range": ends, "normal": (_rounded(mean, digits), _rounded(spread, 2))}
    return found | {"range": (_rounded(low, 3),) * 2}


def _rounded(number: float, digits: int, rounding: str = ROUND_HALF_EVEN) -> float:
    return float(Context(digits, rounding).create_decimal_from_float(number))


def _ascends(values: Tensor) -> bool:
    rises = values.ndim > 0 and bool((values[..., 0] < values[..., -1]).all())
    return rises and bool((values[..., :-1] <= values[..., 1:]).all())


def _integers(values: Tensor, markers: Collection[int], axis: int | None) -> dict[str, Any]:
    counts = {marker: n for marker in markers if (n := int((values == marker).sum()))}
    found: dict[str, Any] = {"counts": {str(marker): n for marker, n in counts.items()}}
    rest = values[~torch.isin(values, values.new_tensor(list(counts)))]
    if not rest.numel():
        return found
    found |= {"range": (int(rest.min()), int(rest.max())), "ascending": _ascends(values)}
    if axis is not None and values.numel() > 1 and not counts:
        axis %= values.ndim
        if len(values.unique()) == values.numel():
            found["distinct"] = tuple(range(values.ndim))
        elif values.size(axis) > 1 and values.sort(axis).values.diff(dim=axis).all():
            found["distinct"] = (axis,)
    return found


def draw(operand: Operand, generator: torch.Generator) -> Tensor:
    """A tensor on the CPU, with the operand's layout and with values like its own."""
    dtype = getattr(torch, operand.dtype)
    values = _usual(operand, dtype, generator)
    if dtype.is_complex:
        values = values + 1j * _usual(operand, dtype, generator)
    elif operand.ascending and values.ndim and values.numel():
        values = values.sort().values
        if operand.range:  # offsets start at 0, and end at the total
            values[..., 0], values[..., -1] = operand.range
    if operand.counts and not (operand.ascending and dtype.is_floating_point):
        _place(values, operand, dtype, generator)
    strides = _contiguous(operand.shape) if operand.strides is None else operand.strides
    memory = torch.zeros(operand.offset + span(operand.shape, strides), dtype=dtype)
    memory = memory.conj() if operand.conj else memory
    memory = ops.op("_neg_view.default").overload(memory) if operand.neg else memory
    memory.as_strided(operand.cells, strides, operand.offset).copy_(values)
    return memory.as_strided(operand.shape, strides, operand.offset)


def draw_on(device: torch.device, operand: Operand, generator: torch.Generator) -> Tensor:
    """As `draw`, on a device. A large tensor repeats a short draw, which is much quicker."""
    count, is_ordered = math.prod(operand.cells), operand.ascending or operand.distinct
    if (
        count <= (_PERIOD if "float" in operand.dtype else _MOST_INDICES)
        or is_ordered
        or operand.neg
    ):
        found = draw(operand, generator)
        memory = torch.empty(operand.offset + span(found.shape, found.stride()), dtype=found.dtype)
        memory[operand.offset :] = calls.cells(found)
        return laid_out(memory.to(device), found)
    counts = {value: n * _PERIOD // count for value, n in operand.counts.items()}
    short = {"shape": (_PERIOD,), "strides": None, "offset": 0, "counts": counts}
    period = draw(operand.model_copy(update=short), generator).to(device)
    strides = _contiguous(operand.shape) if operand.strides is None else operand.strides
    repeats = (operand.offset + span(operand.shape, strides)) // _PERIOD + 1
    memory = period.new_empty((repeats, _PERIOD)).copy_(period)
    return memory.as_strided(operand.shape, strides, operand.offset)


def _usual(operand: Operand, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """The values before the counted ones are placed, as int64 or float64."""
    shape, is_float = operand.cells, dtype.is_floating_point or dtype.is_complex
    wide = torch.float64 if is_float else torch.int64
    if operand.range is None and is_float:
        return torch.randn(shape, dtype=wide, generator=generator)
    low, high = operand.range or (0, 1)
    if low == high:
        return torch.full(shape, low, dtype=wide)
    if operand.distinct:
        return _distinct(operand, range(int(low), int(high) + 1), generator).to(wide)
    if not is_float or (type(low) is type(high) is int and not operand.normal):
        end = min(int(high) + 1, 2**63 - 1)
        return torch.randint(int(low), end, shape, generator=generator).to(wide)
    shares = torch.rand(shape, dtype=wide, generator=generator)
    if not operand.normal:
        return low + shares * (high - low)
    mean, spread = operand.normal
    first, last = (math.erf((end - mean) / spread / math.sqrt(2)) for end in (low, high))
    normal = shares.mul_(last - first).add_(first).erfinv_().mul_(spread * math.sqrt(2))
    return normal.add_(mean).clamp_(low, high)


def _distinct(operand: Operand, choices: range, generator: torch.Generator) -> Tensor:
    shape, axes = operand.cells, operand.distinct
    others = [n for n in range(len(shape)) if n not in axes]
    chance = random.Random(int(torch.randint(2**62, (), generator=generator)))
    length, lines = math.prod(shape[n] for n in axes), math.prod(shape[n] for n in others)
    values = torch.tensor([chance.sample(choices[: 2**62], length) for _ in range(lines)])
    order = [*others, *axes]
    return values.view([shape[n] for n in order]).movedim(list(range(len(order))), order).clone()


def _place(
    values: Tensor, operand: Operand, dtype: torch.dtype, generator: torch.Generator
) -> None:
    """Puts the counted values in random cells. If it can, it leaves each row one other value."""
    keys = torch.rand(values.shape or (1,), generator=generator)
    if keys.numel():
        keys += keys == keys.amax(-1, keepdim=True)
    cells, start = keys.flatten().argsort(), 0
    for name, count in operand.counts.items():
        if name in ("min", "max"):
            value = getattr(torch.finfo(dtype), name)
        else:
            value = float(name) if "inf" in name else int(name)
        values.put_(cells[start : start + count], values.new_full((count,), value))
        start += count
