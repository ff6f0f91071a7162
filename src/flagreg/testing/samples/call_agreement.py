"""Makes operands that were drawn one by one agree, where one is a function of others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.compat import ops
from flagreg.testing.calls import Call

_EPS = 1e-5
Derived = dict[str, Any]


def _forward(call: Call, key: str, results: str, **given: Any) -> Derived:
    """Names the results of a forward op, after its first. It shares the call's arguments."""
    shared = {a.name for a in ops.op(key).arguments} & call.arguments.keys()
    forward = Call(key, {name: call.arguments[name] for name in shared} | given)
    wide = forward.mapped(lambda t: (t.double() if t.is_floating_point() else t).contiguous())
    return dict(zip(results.split(), wide.run()[1:], strict=False))


def _pool(call: Call) -> Derived:
    key = f"{family(call.key).removesuffix('_backward')}.default"
    if not key.startswith("adaptive"):
        return _forward(call, key, "indices")
    rank = 2 if "2d" in key else 3
    return _forward(call, key, "indices", output_size=call.value("grad_output").shape[-rank:])


def _norm(call: Call) -> Derived:
    key = f"{family(call.key).removesuffix('_backward')}.default"
    return _forward(call, key, "mean rstd", weight=None, bias=None, eps=_EPS)


def _batch_norm(call: Call) -> Derived:
    if not call.value("train"):  # one kernel reads the running statistics, and another the saved
        mean, variance = map(call.value, ("running_mean", "running_var"))
        if mean is None or variance is None:
            return {}
        return {"save_mean": mean, "save_invstd": (variance.double() + call.value("eps")).rsqrt()}
    unused = dict.fromkeys(["weight", "bias", "running_mean", "running_var"])
    results = "save_mean save_invstd"
    return _forward(call, "native_batch_norm.default", results, training=True, momentum=0, **unused)


def _weight_norm(call: Call) -> Derived:
    given = {"v": call.value("saved_v"), "g": call.value("saved_g")}
    return _forward(call, "_weight_norm_interface.default", "saved_norms", **given)


def _embedding_bag(call: Call) -> Derived:
    bags, width = (grad := call.value("grad")).shape
    return _forward(
        call,
        "_embedding_bag.default",
        "offset2bag bag_size maximum_indices",
        weight=torch.arange(call.value("num_weights") * width)
        .cos()
        .view(-1, width)
        .to(grad.device),
        include_last_offset=len(call.value("offsets")) > bags,
    )


def _repeats(call: Call) -> Derived:
    repeats, data, dim = map(call.value, ("repeats", "self", "dim"))
    if call.value("output_size") is None or not isinstance(repeats, Tensor):
        return {}
    if data is not None:
        repeats = repeats.expand(data.numel() if dim is None else data.size(dim))
    return {"output_size": int(repeats.sum())}


def _without_repeats(positions: Tensor, size: int) -> Tensor:
    """Moves each row's repeats to free positions: which of two writes is kept is undefined."""
    length = positions.size(-1)
    if not 1 < length <= size or positions.sort().values.diff().all():
        return positions
    rows = []
    for row in positions.reshape(-1, length).tolist():
        # In order, each position moves past the one before, and leaves room for those after.
        order, moved, last = sorted(range(length), key=row.__getitem__), [0] * length, -1
        for rank, at in enumerate(order):
            moved[at] = last = min(max(row[at], last + 1), size - length + rank)
        rows.append(moved)
    return torch.tensor(rows).view(positions.shape)


def _scatter(call: Call) -> Derived:
    index, dim = call.value("index"), call.value("dim")
    if call.value("reduce") or not index.ndim or not call.value("self").ndim:
        return {}
    axis = dim if index.ndim > 1 else 0
    moved = _without_repeats(index.movedim(axis, -1), call.value("self").size(dim))
    return {"index": moved.movedim(-1, axis)}


def _index_put(call: Call) -> Derived:
    indices = {n: each for n, each in enumerate(call.value("indices")) if each is not None}
    masks = any(each.dtype in (torch.bool, torch.uint8) for each in indices.values())
    if call.value("accumulate") or masks or len({each.shape for each in indices.values()}) != 1:
        return {}
    sizes = [call.value("self").size(n) for n in indices]
    flat = torch.tensor(0)
    for each, size in zip(indices.values(), sizes, strict=True):
        flat = flat * size + each.flatten().long() % size
    if (moved := _without_repeats(flat, math.prod(sizes))) is flat:
        return {}
    places = (f"indices[{n}]" for n in indices)
    return dict(zip(places, torch.unravel_index(moved, sizes), strict=True))


_DERIVATIONS: dict[str, Callable[[Call], Derived]] = {
    "max_pool2d_with_indices_backward": _pool,
    "max_pool3d_with_indices_backward": _pool,
    "adaptive_max_pool2d_backward": _pool,
    "adaptive_max_pool3d_backward": _pool,
    "native_layer_norm_backward": _norm,
    "native_group_norm_backward": _norm,
    "native_batch_norm_backward": _batch_norm,
    "_weight_norm_interface_backward": _weight_norm,
    "_embedding_bag_backward": _embedding_bag,
    "repeat_interleave": _repeats,
    "scatter": _scatter,
    "index_copy": _scatter,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
}


def reconciled(call: Call) -> Call:
    """Overwrites the operands that follow from others, and keeps their layouts."""
    derive = _DERIVATIONS.get(family(call.key))
    for place, value in derive(call).items() if derive else ():
        if not isinstance(value, Tensor):
            call = call.having({place: value})
        elif (operand := call.operands.get(place)) is not None and _fits(value, operand):
            operand.copy_(value.reshape(operand.shape))
    return call


def _fits(value: Tensor, operand: Tensor) -> bool:
    """A device may save less than the CPU does, and an expanded operand cannot be written."""
    steps = zip(operand.shape, operand.stride(), strict=True)
    return value.numel() == operand.numel() and all(step or size < 2 for size, step in steps)
