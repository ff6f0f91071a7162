"""Expressions for the memory of a reproducer's operands, which leave the call valid."""

import base64
import math
import re
import zlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flagreg.testing.calls import Call, cells
from flagreg.testing.comparison.tolerance import pieces, widened

Values = Callable[[Call, str], str]
"""Given a call and an operand's place, an expression for the memory that the operand spans."""

UNPACKED = """
def unpacked(dtype, text):
    import base64, zlib

    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)

"""
"""The source of a function that some expressions call."""

_MOST_LISTED = 4096
_MOST_PACKED = 2**16
"""In characters. Only values that cannot be made up may take more."""

# Each value of these is valid only beside the others: they add up, ascend, or differ.
_STRUCTURE = re.compile(
    r"(\w+_)?(offsets?|lengths|repeats|sorter|pivots|seed|mask)"
    r"|cum_seq_\w|offset2bag|bag_size|maximum_indices"
)
# These ops' indices must differ, lie in a window, or end at a marker.
_EXACT_INDICES = re.compile(r"scatter|put|index_copy|pool|multilabel|sparse")
_SORTED = ("sorted_sequence", "boundaries")
_MARKERS = ("ignore_index", "padding_idx")


def written_out(call: Call, place: str) -> str:
    """The real values, unless they are many and do not compress."""
    memory = cells(call.operands[place])
    if len(memory) <= _MOST_LISTED:
        return repr(memory.tolist())
    return text if len(text := _packed(memory)) <= _MOST_PACKED else made_up(call, place)


def made_up(call: Call, place: str) -> str:
    """Random values that the op accepts in place of the real ones, which may be private.

    Masks, and the operands that give the others their structure, are kept as they are.
    """
    tensor, argument = call.operands[place].detach(), call.argument(place)
    if not tensor.numel():
        return "[]"
    if tensor.dtype is torch.bool:
        is_dense = len(cells(tensor)) <= tensor.numel()  # or its count is not its memory's
        return _mask(cells(tensor)) if is_dense else _exact(cells(tensor))
    if tensor.is_complex():
        parts = (tensor.real, tensor.imag), (cells(tensor).real, cells(tensor).imag)
        return f"torch.complex({', '.join(map(_floats, *parts))})"
    if is_structure(call, place):
        return _exact(cells(tensor))
    if tensor.is_floating_point():
        text = _floats(tensor, cells(tensor))
    else:
        markers = [call.value(name) for name in _MARKERS] if argument.is_index else []
        text = _integers(tensor, cells(tensor), [m for m in markers if m is not None])
    # Every view of sorted memory is sorted.
    return f"{text}.sort().values" if argument.name in _SORTED else text


def is_structure(call: Call, place: str) -> bool:
    """Whether an operand's values are valid only as they are."""
    argument = call.argument(place)
    if argument.name in _SORTED:
        return call.value("sorter") is not None
    if call.operands[place].is_floating_point():
        return False
    is_exact = argument.is_index and _EXACT_INDICES.search(call.key)
    return bool(is_exact or _STRUCTURE.fullmatch(argument.name))


def _packed(memory: Tensor) -> str:
    plain = memory.detach().resolve_conj().resolve_neg().cpu()
    text = base64.b64encode(zlib.compress(plain.view(torch.uint8).numpy().tobytes())).decode()
    lines = (repr(text[start : start + 80]) for start in range(0, len(text), 80))
    return f"unpacked({memory.dtype}, {' '.join(lines)})"


def _exact(memory: Tensor) -> str:
    return f"torch.tensor({memory.tolist()})" if len(memory) <= 64 else _packed(memory)


def _mask(memory: Tensor) -> str:
    """The mask itself, or one with as many true cells if it does not compress."""
    text = _exact(memory)
    return text if len(text) <= _MOST_PACKED else _some(len(memory), int(memory.sum()))


def _some(length: int, count: int) -> str:
    return f"(torch.randperm({length}) < {count})"


def _bounds(tensor: Tensor, chosen: Callable[[Tensor], Tensor]) -> tuple[float, float] | None:
    """The least and the greatest of the chosen elements, if there are any."""
    found = []
    for (piece,) in pieces(tensor):
        piece = _wide(piece)
        if (values := piece[chosen(piece)]).numel():
            found += [values.min().item(), values.max().item()]
    return (min(found), max(found)) if found else None


def _wide(tensor: Tensor) -> Tensor:
    return widened(tensor) if tensor.is_floating_point() else tensor.long()


def _where(memory: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([test(_wide(piece)).cpu() for (piece,) in pieces(memory)])


def _with_markers(text: str, memory: Tensor, markers: list[float]) -> str:
    """Puts back the cells that hold a value with a meaning of its own."""
    for value in markers:
        found = _where(memory, torch.isnan if math.isnan(value) else partial(torch.eq, other=value))
        if found.any():
            text += f".masked_fill({_mask(found)}, {value})"
    return text


def _integers(tensor: Tensor, memory: Tensor, markers: list[float]) -> str:
    """Draws each sign from its own range, since 0 or the values between may be invalid."""

    def drawn(sign: Callable[[Tensor], Tensor]) -> str | None:
        bounds = _bounds(tensor, lambda t: sign(t) & _is_ordinary(t, markers))
        if bounds is None:
            return None
        low, high = min(int(bounds[0]), 2**63 - 2), min(int(bounds[1]) + 1, 2**63 - 1)
        return f"torch.randint({low}, {high}, ({len(memory)},))"

    negative, others = drawn(lambda t: t < 0), drawn(lambda t: t >= 0)
    text = negative or others or f"torch.zeros({len(memory)}).long()"
    if negative and others:
        count = int(_where(memory, lambda t: (t < 0) & _is_ordinary(t, markers)).sum())
        text = f"torch.where({_some(len(memory), count)}, {negative}, {others})"
    return _with_markers(text + ".double()" * tensor.is_floating_point(), memory, markers)


def _floats(tensor: Tensor, memory: Tensor) -> str:
    # The least float is what an additive mask holds.
    markers = [math.nan, math.inf, -math.inf, torch.finfo(tensor.dtype).min]
    low, high = _bounds(tensor, lambda t: _is_ordinary(t, markers)) or (0, 0)
    has_fractions = _bounds(tensor, lambda t: _is_ordinary(t, markers) & (t != t.round()))
    if not has_fractions and max(-low, high) < 2**24:  # such as labels of -1 and 1
        return _integers(tensor, memory, markers)
    low, high = (max(min(bound, 1e37), -1e37) for bound in (low, high))
    text = f"torch.empty({len(memory)}, dtype=torch.float64).uniform_({low:.2g}, {high:.2g})"
    return _with_markers(text, memory, markers)


def _is_ordinary(tensor: Tensor, markers: list[float]) -> Tensor:
    found = ~tensor.isnan()
    for value in markers:
        found &= tensor != value
    return found
