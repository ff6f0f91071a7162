"""`flagreg.attention`."""

from typing import Literal

import torch
from torch import Tensor

from flagreg.aten.interfaces import ATTENTION
from flagreg.compat.ops import Args
from flagreg.dispatch import vendored
from flagreg.errors import EnvelopeError
from flagreg.kernels.selection import Operation


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    backend: str | None = None,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """Computes softmax(scale * q k^T) v. The heads of `q` may be a multiple of the others'.

    Args:
        causal: query `i` sees the keys up to `i + Skv - Sq`. There must be no fewer keys.
        scale: by default, one over the square root of the head dimension.
        layout: the order of the operands' axes and the result's, whatever their strides.
        backend: a kernel of the active manifest, or `"torch"`. By default it is the first kernel
            that takes the call and is not opt-in, and failing that PyTorch's own attention.
        kv_lengths: how many keys each sequence has, as int32 on the operands' device. It stands
            for Skv, and is clamped to it. A query that sees no key gives zeros.

    Raises:
        EnvelopeError: the backend does not take this call. Nothing has been launched.
    """
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'layout must be "bshd" or "bhsd", not {layout!r}')
    if f"attention.{backend}" in vendored.active.trained and _is_autocasting(q.device.type):
        q, k, v = map(_autocast, (q, k, v))
    if kv_lengths is None:
        return _operation((q, k, v, causal, scale, layout), backend)
    found = kv_lengths.dtype, tuple(kv_lengths.shape), kv_lengths.device
    if found != (wanted := (torch.int32, tuple(q.shape[:1]), q.device)):
        raise ValueError(f"kv_lengths must have the dtype, shape and device {wanted}, not {found}")
    return _operation((q, k, v, causal, scale, layout), backend, kv_lengths)


def _is_autocasting(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)


def _autocast(tensor: Tensor) -> Tensor:
    """As PyTorch's own attention casts its operands."""
    kind, is_eligible = tensor.device.type, tensor.is_floating_point() and tensor.itemsize < 8
    if is_eligible and _is_autocasting(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _built_in(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    layout: str,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    if not q.ndim == k.ndim == v.ndim == 4:
        ranks = f"q, k and v have {q.ndim}, {k.ndim} and {v.ndim}"
        raise EnvelopeError("attention.torch", [f"every operand must have 4 axes: {ranks}"])
    if layout == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    queries, keys = q.shape[2], k.shape[2]
    if causal and queries > keys:
        broken = f"if causal is true, Sq is at most Skv: Sq is {queries} and Skv is {keys}"
        raise EnvelopeError("attention.torch", [f"it requires that {broken}"])
    # These are branches, so that under torch.compile they give a bool and not a symbol.
    square, grouped, mask = False, False, None
    if q.shape[1] != k.shape[1]:
        grouped = True
    if kv_lengths is not None:
        k, v, mask, is_blind = _within(kv_lengths, k, v, queries, causal)
    elif causal and queries == keys:
        square = True
    elif causal and queries > 1:  # `is_causal` would align the top left corner
        mask = _lower_right(queries, keys, q.device)
    result = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=square, scale=scale, enable_gqa=grouped
    )
    if kv_lengths is not None:
        result = result.masked_fill(is_blind, 0)
    return result.transpose(1, 2) if layout == "bshd" else result


def _within(
    lengths: Tensor, k: Tensor, v: Tensor, queries: int, causal: bool
) -> tuple[Tensor, ...]:
    """Keys and values with zeros past each length, their mask, and the queries that see no key."""
    columns = torch.arange(k.shape[2], device=k.device, dtype=torch.int32)
    ends = lengths.clamp(0, k.shape[2])[:, None, None, None]
    is_past = columns[:, None] >= ends
    if causal:
        ends = ends - torch.arange(queries - 1, -1, -1, device=k.device, dtype=torch.int32)[:, None]
    # A row with no key at all would be NaN in some of PyTorch's kernels.
    return (
        k.masked_fill(is_past, 0),
        v.masked_fill(is_past, 0),
        columns < ends.clamp(min=1),
        ends < 1,
    )


def _lower_right(queries: int, keys: int, device: torch.device) -> Tensor:
    rows, columns = torch.arange(queries, device=device), torch.arange(keys, device=device)
    return columns <= rows[:, None] + (keys - queries)


def _with_scale(args: Args) -> Args:
    q, k, v, causal, scale, layout = args
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5 if q.ndim else 1.0
    return q, k, v, causal, scale, layout


_operation = Operation(ATTENTION, _built_in, _with_scale, "Tensor? kv_lengths=None")
