"""Runs a call in float64 on the CPU, to measure the reference's own error and validate the call."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import named

_LARGEST_RESULT = 2**22
_NUDGE = 1e-3
"""The part of a rounding that an input is really moved by, to stay clear of jumps."""
_DRAWS = 3
_WIDEST = {"_grouped_mm": torch.float32}
"""For the ops that the CPU does not have in float64."""
_SEARCHES = {"bucketize": "boundaries", "searchsorted": "sorted_sequence"}
_ROUND_THEIR_OPERANDS = frozenset(
    {"eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater"}
    | {"greater_equal", "isin", *_SEARCHES, "fmod", "remainder", "hardshrink"}
)


def _widened(call: Call) -> Call:
    def wide(dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex:
            return torch.complex128
        return _WIDEST.get(family(call.key), torch.float64) if dtype.is_floating_point else dtype

    call = call.cast(wide)
    return call.having({"half_to_float": False}) if "half_to_float" in call.arguments else call


def _values(call: Call) -> dict[str, Any]:
    call = call.mapped(lambda t: t.clone(memory_format=torch.contiguous_format)).bound_for("cpu")
    return named(call.run()) | {at: t for at, t in call.operands.items() if call.writes(at)}


def exact(call: Call, *, any_size: bool = False) -> dict[str, Any]:
    """Computes a call's results in float64.

    Raises for a call that has no one right answer, or that could trip a device's assertion.
    """
    if writes_twice(call):
        raise ValueError("several values go to one element, in no defined order")
    if family(call.key) == "_weight_norm_interface" and not _has_a_gain_for_each(call):
        raise ValueError("PyTorch does not check the gain's shape, and leaves norms unwritten")
    if family(call.key) in _SEARCHES and not _is_sorted(call.value(_SEARCHES[family(call.key)])):
        raise ValueError("a search of unsorted boundaries has no one answer")
    if call.key == "native_group_norm.default" and not call.value("HxW"):
        raise ValueError("PyTorch's own kernels differ on the statistics of an empty group")
    is_clamped = family(call.key) == "logit_backward" and call.value("eps") is not None
    if is_clamped and call.value("self").isnan().any():
        raise ValueError("PyTorch's CPU kernel gives 0 or NaN for NaN, by its place in a vector")
    if call.key == "nll_loss2d_forward.output" and _may_overflow(call):
        raise ValueError("its sibling's CUDA kernel adds in float16, in no defined order")
    if family(call.key) == "segment_reduce" and _ends_past_the_data(call):
        raise ValueError("PyTorch does not check the segments, and reads past the data")
    if family(call.key) == "linalg_lstsq" and _has_unstable_rank(call):
        raise ValueError("PyTorch's `gelsy` gives such a matrix another rank from call to call")
    values = _unwidened(call) or _values(_widened(call))
    sizes = (value.numel() for value in values.values() if isinstance(value, Tensor))
    if not any_size and max(sizes, default=0) > _LARGEST_RESULT:
        raise ValueError("the result is too large to compare")
    return values


def _unwidened(call: Call) -> dict[str, Any] | None:
    """The CPU's values in the call's own dtypes, for an op that float64 would give another task.

    In `half == 0.1`, the number is rounded to float16 first, and nothing is rounded after that.
    """
    is_half_power = family(call.key) == "pow" and call.dtype in ("float16", "bfloat16")
    if is_half_power or family(call.key) in _ROUND_THEIR_OPERANDS:
        with suppress(NotImplementedError):
            return _values(call)
    return None


def _is_sorted(rows: Tensor) -> bool:
    return bool(rows.ndim and (rows[..., 1:] >= rows[..., :-1]).all() and not rows.isnan().any())


def _has_unstable_rank(call: Call) -> bool:
    matrix, is_gelsy = call.value("self"), call.value("driver") in (None, "gelsy")
    return is_gelsy and bool((torch.linalg.matrix_rank(matrix) < min(matrix.shape[-2:])).any())


def _ends_past_the_data(call: Call) -> bool:
    offsets = call.value("offsets")
    ends = call.value("lengths").cumsum(-1) if offsets is None else offsets
    return bool((ends > call.value("data").size(call.value("axis"))).any())


def _may_overflow(call: Call) -> bool:
    """Whether some order of summing a loss's terms leaves float16's range."""
    if call.value("self").dtype is not torch.float16 or not call.value("reduction"):
        return False
    magnitudes = _widened(call).mapped(lambda t: t.abs() if t.is_floating_point() else t)
    total = _values(magnitudes.having({"reduction": 2}))["result[0]"]
    return bool(total.abs() > torch.finfo(torch.float16).max)


def _has_a_gain_for_each(call: Call) -> bool:
    return bool(call.value("g").numel() == call.value("v").size(call.value("dim")))


def writes_twice(call: Call) -> bool:
    """Whether several values go to one element, so that any of them is a right result."""
    name, given = family(call.key), call.arguments
    if name == "scatter" and "src" in given and "reduce" not in given:
        ones, hits = (torch.ones(given["src"].shape), torch.zeros(given["self"].shape))
        hits.scatter_add_(given["dim"], given["index"].long().cpu(), ones)
    elif name in ("index_put", "_index_put_impl") and not call.value("accumulate"):
        hits = torch.zeros(given["self"].shape)
        indices = [None if index is None else index.cpu() for index in given["indices"]]
        torch.ops.aten.index_put_(hits, indices, torch.ones(()), True)
    elif name == "index_copy":
        hits = given["index"].unique(return_counts=True)[1]
    elif name == "put" and not call.value("accumulate"):
        hits = (given["index"] % max(given["self"].numel(), 1)).unique(return_counts=True)[1]
    elif name in ("max_unpool2d", "max_unpool3d"):
        # Windows that overlap give one element the same value twice, which is no contest.
        plane = -len(given["output_size"])
        kept = _values(call)["result"].flatten(plane).gather(-1, given["indices"].flatten(plane))
        return not torch.allclose(kept, given["self"].flatten(plane), 0, 0, equal_nan=True)
    else:
        return False
    return bool((hits > 1).any())


def sensitivity(call: Call, name: str) -> Tensor:
    """How far a result moves when each input is off by one rounding of its own dtype.

    A kernel that adds in another order is entitled to about that much. It is a slope, taken on the
    gentler side, so a jump such as a remainder's at an exact multiple earns nothing.
    """
    wide = _widened(call)
    centre = _values(wide)[name]
    generator, moves = torch.Generator().manual_seed(0), []
    floats = {at: t for at, t in call.data.items() if t.is_floating_point() or t.is_complex()}
    for _ in range(_DRAWS):
        roundings = {
            at: (torch.randint(2, t.shape, generator=generator) * 2 - 1).double()
            * (torch.finfo(t.dtype).eps * _NUDGE)
            for at, t in floats.items()
        }
        sides = []
        for sign in (1, -1):
            nudged = {at: wide.operands[at] * (1 + sign * r) for at, r in roundings.items()}
            sides.append((_values(wide.having(nudged))[name] - centre).abs())
        moves.append(torch.minimum(*sides) / _NUDGE)
    return torch.stack(moves).nan_to_num(0, 0, 0).amax(0)
