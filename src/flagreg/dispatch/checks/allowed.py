"""For each family of aten ops, the values that PyTorch accepts in its arguments."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.compat.ops import Kwargs


class Total(NamedTuple):
    """A range for what each row of a tensor adds up to."""

    low: int
    high: int
    complaint: str
    mend: float
    """A bad row becomes this, followed by zeros."""
    counts: bool = False
    """Whether the positive values are counted, rather than added."""
    spread_over: int | None = None
    """If given, the whole tensor is one row, and is broadcast to this many elements."""


class Allowed(NamedTuple):
    """A closed range for every element of one argument. A complaint may use `value` and `high`."""

    argument: str
    low: float
    high: float
    complaint: str | None
    """With None, PyTorch refuses nothing, and values are clamped to keep a kernel in bounds."""
    kind: Literal["index", "integer", "float"] = "index"
    """A tensor of another dtype is left alone. An index raises `IndexError`."""
    wraps: bool = False
    """Whether a negative index counts from the end."""
    also: int | None = None
    """A value outside the range that is accepted."""
    but: int | None = None
    """A value inside the range that is refused."""
    item: int | None = None
    """The position in an argument that is a list."""
    total: Total | None = None


Describe = Callable[[Kwargs], Iterator[Allowed]]
"""Takes all of a call's arguments by name. It raises `IndexError` if their ranks make no sense."""

FAMILIES: dict[str, Describe] = {}

_MASKS = (torch.bool, torch.uint8)
_ABOVE_ZERO, _BELOW_ONE = math.nextafter(0, 1), math.nextafter(1, 0)
_MAX_MODE = 2


def describer(key: str) -> Describe | None:
    return None if "dimname" in key.lower() else FAMILIES.get(family(key))


def division_describer(key: str) -> Describe | None:
    """For an integer divided by 0, which the CPU refuses and CUDA does not."""
    name = family(key)
    rounds = name in ("floor_divide", "remainder", "fmod") or (name == "div" and "mode" in key)
    return _divisor if rounds else None


def _divisor(call: Kwargs) -> Iterator[Allowed]:
    dividend, divisor = call["self"], call["other"]
    dtype = torch.result_type(dividend, divisor)
    is_empty = isinstance(dividend, Tensor) and not dividend.numel()
    if call.get("rounding_mode", True) and not (dtype.is_floating_point or is_empty):
        yield Allowed("other", -math.inf, math.inf, "an integer is divided by 0", "integer", but=0)


def _of(*families: str) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FAMILIES.update(dict.fromkeys(families, describe))
        return describe

    return register


def _index(argument: str, size: int, of: str, *, wraps: bool = False, **more: Any) -> Allowed:
    complaint = f"index {{value}} is out of range for {of}"
    return Allowed(argument, -size if wraps else 0, size - 1, complaint, wraps=wraps, **more)


def _along(argument: str, shape: Any, dim: int, **more: Any) -> Iterator[Allowed]:
    size = (shape or [1])[dim]
    if all(shape) or not size:  # the slices of an empty tensor are never visited
        yield _index(argument, size, f"dimension {dim}, of size {{size}}", **more)


def _between(argument: str, low: float, high: float, what: str, **more: Any) -> Allowed:
    return Allowed(argument, low, high, f"`{argument}` must be {what}, but has {{value}}", **more)


def _clamped(argument: str, size: int) -> Allowed:
    return Allowed(argument, 0, max(size - 1, 0), None)


def _probability(argument: str) -> Allowed:
    return _between(argument, 0, 1, "between 0 and 1", kind="float")


def _not_negative(argument: str, kind: str = "float") -> Allowed:
    return _between(argument, 0, math.inf, "at least 0", kind=kind)


def _offsets(argument: str, most: int, **more: Any) -> Allowed:
    return _between(argument, 0, most, "between 0 and {high}", **more)


def _adding_up(argument: str, total: int) -> Allowed:
    complaint = f"`{argument}` must add up to {{high}}, but adds up to {{value}}"
    return _offsets(argument, total, kind="integer", total=Total(total, total, complaint, total))


# Indices


@_of("gather", "gather_backward", "index_select", "index_copy", "index_reduce")
@_of("scatter", "scatter_add", "scatter_reduce")
def _along_a_dimension(call: Kwargs) -> Iterator[Allowed]:
    return _along("index", call["self"].shape, call["dim"])


@_of("index_add")
def _index_add(call: Kwargs) -> Iterator[Allowed]:
    # PyTorch has nothing to add to in an empty tensor, and looks at no index.
    return _along_a_dimension(call) if call["self"].numel() else iter(())


@_of("index_fill")
def _index_fill(call: Kwargs) -> Iterator[Allowed]:
    return _along("index", call["self"].shape, call["dim"], wraps=True)


@_of("index_select_backward")
def _index_select_backward(call: Kwargs) -> Iterator[Allowed]:
    return _along("index", call["self_sizes"], call["dim"])


@_of("take", "put")
def _flat(call: Kwargs) -> Iterator[Allowed]:
    yield _index("index", call["self"].numel(), "a tensor of {size} elements", wraps=True)


@_of("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
def _advanced(call: Kwargs) -> Iterator[Allowed]:
    indices: list[Tensor | None] = call["indices"]
    if any(index is not None and not index.numel() for index in indices):
        return  # the others are broadcast to nothing
    dim = 0
    for item, index in enumerate(indices):
        if index is not None and index.dtype not in _MASKS:
            yield from _along("indices", call["self"].shape, dim, wraps=True, item=item)
        dim += index.ndim if index is not None and index.dtype in _MASKS else 1


@_of("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate")
def _masked_advanced(call: Kwargs) -> Iterator[Allowed]:
    return (each._replace(complaint=None) for each in _advanced(call) if each.high >= 0)


@_of("embedding", "embedding_backward", "embedding_dense_backward", "embedding_renorm")
def _embedding(call: Kwargs) -> Iterator[Allowed]:
    table: Any = call.get("weight", call.get("self"))
    rows = call["num_weights"] if table is None else table.size(0)
    yield _index("indices", rows, "a table of {size} rows", wraps="max_norm" in call)


@_of("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only", "_embedding_bag_backward")
@_of("_embedding_bag_dense_backward", "_embedding_bag_per_sample_weights_backward")
def _embedding_bag(call: Kwargs) -> Iterator[Allowed]:
    yield from _embedding(call)
    if "offsets" in call:
        yield _offsets("offsets", call["indices"].numel())
    if "offset2bag" in call:
        yield _clamped("offset2bag", call["grad"].size(0))
    if "maximum_indices" in call and call["mode"] == _MAX_MODE:
        yield _index("maximum_indices", call["num_weights"], "a table of {size} rows", also=-1)


@_of("nll_loss", "nll_loss_nd", "nll_loss_forward", "nll_loss_backward", "cross_entropy_loss")
@_of("nll_loss2d", "nll_loss2d_forward", "nll_loss2d_backward")
@_of("multi_margin_loss", "multi_margin_loss_backward")
def _labels(call: Kwargs) -> Iterator[Allowed]:
    classes = (call["self"].shape or [1])[:2][-1]
    complaint = "target {value} is out of range for {size} classes"
    yield Allowed("target", 0, classes - 1, complaint, also=call.get("ignore_index"))


@_of("multilabel_margin_loss", "multilabel_margin_loss_forward", "multilabel_margin_loss_backward")
def _several_labels(call: Kwargs) -> Iterator[Allowed]:
    return _labels(call | {"ignore_index": -1})


@_of("ctc_loss", "_ctc_loss", "_ctc_loss_backward")
def _padded_labels(call: Kwargs) -> Iterator[Allowed]:
    yield _clamped("targets", call["log_probs"].size(-1))


@_of("one_hot")
def _one_hot(call: Kwargs) -> Iterator[Allowed]:
    if (classes := call["num_classes"]) < 0:
        yield _not_negative("self", "integer")
    else:
        yield _index("self", classes, "{size} classes")


def _in_a_plane(shape: Any, **more: Any) -> Allowed:
    return _index("indices", math.prod(shape), "a plane of {size} elements", **more)


@_of("max_unpool2d", "max_unpool3d")
def _unpooling(call: Kwargs) -> Iterator[Allowed]:
    if all(call["output_size"]):
        yield _in_a_plane(call["output_size"])


def _pooling(rank: int, also: int | None = None) -> Describe:
    return lambda call: iter([_in_a_plane(call["self"].shape[-rank:], also=also)])


for _rank in (2, 3):
    # A window that lies in the padding has no maximum.
    FAMILIES[f"max_pool{_rank}d_with_indices_backward"] = _pooling(_rank, also=-1)
    FAMILIES[f"adaptive_max_pool{_rank}d_backward"] = _pooling(_rank)
    FAMILIES[f"fractional_max_pool{_rank}d_backward"] = _pooling(_rank)


@_of("searchsorted")
def _sorter(call: Kwargs) -> Iterator[Allowed]:
    return _along("sorter", call["sorted_sequence"].shape, -1)


@_of("lu_unpack", "linalg_lu_solve")
def _pivots(call: Kwargs) -> Iterator[Allowed]:
    argument, factors = ("pivots", "LU") if "LU" in call else ("LU_pivots", "LU_data")
    if call.get("unpack_pivots", True):
        yield _between(argument, 1, call[factors].size(-2), "between 1 and {high}", kind="integer")


@_of("linalg_ldl_solve")
def _signed_pivots(call: Kwargs) -> Iterator[Allowed]:
    size, what = call["LD"].size(-2), "between 1 and {high} in magnitude"
    yield _between("pivots", -size, size, what, kind="integer", but=0)


# Counts and offsets


@_of("bincount")
def _bins(call: Kwargs) -> Iterator[Allowed]:
    yield _not_negative("self", "integer")


@_of("repeat_interleave")
def _repeats(call: Kwargs) -> Iterator[Allowed]:
    repeats, total = call["repeats"], call["output_size"]
    is_broadcast = "self" in call and not (isinstance(repeats, Tensor) and repeats.numel() > 1)
    if total is None or is_broadcast:
        yield _not_negative("repeats", "integer")
    else:
        yield _adding_up("repeats", total)


@_of("segment_reduce", "_segment_reduce_backward")
def _segments(call: Kwargs) -> Iterator[Allowed]:
    size = call["data"].size(call["axis"])
    yield _offsets("offsets", size)
    # A caller that waives PyTorch's check may leave the last elements out.
    lengths = _adding_up("lengths", size)
    if lengths.total and call.get("unsafe", True):
        lengths = lengths._replace(total=lengths.total._replace(low=0))
    yield lengths


@_of("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _groups(call: Kwargs) -> Iterator[Allowed]:
    left, right = call["self"], call["mat2"]
    divided = left.size(0) if right.ndim == 3 else right.size(1 if left.ndim == 3 else 0)
    yield _offsets("offs", divided)


@_of("_jagged_to_padded_dense_forward")
def _jagged(call: Kwargs) -> Iterator[Allowed]:
    sizes = [*(inner.numel() - 1 for inner in call["offsets"][1:]), call["values"].size(0)]
    return (_offsets("offsets", size, item=item) for item, size in enumerate(sizes))


@_of("masked_scatter")
def _masked_scatter(call: Kwargs) -> Iterator[Allowed]:
    available = call["source"].numel()
    try:
        places = math.prod(torch.broadcast_shapes(call["self"].shape, call["mask"].shape))
    except RuntimeError as error:
        raise IndexError from error
    if places > available:
        complaint = "`mask` selects {value} elements, but `source` has {high}"
        total = Total(0, available, complaint, 0, counts=True, spread_over=places)
        yield Allowed("mask", 0, 255, None, "integer", total=total)


@_of("_assert_async")
def _assertion(call: Kwargs) -> Iterator[Allowed]:
    yield _between("self", -math.inf, math.inf, "true", kind="integer", but=0)


# Probabilities and other parameters of distributions


@_of("multinomial")
def _weights(call: Kwargs) -> Iterator[Allowed]:
    if (weights := call["self"]).is_floating_point():
        some = Total(1, weights.size(-1), "a row of probabilities adds up to 0", 1, counts=True)
        complaint = "probabilities must be finite and at least 0, but one is {value}"
        yield Allowed("self", 0, torch.finfo(weights.dtype).max, complaint, "float", total=some)


@_of("bernoulli")
def _bernoulli(call: Kwargs) -> Iterator[Allowed]:
    yield _probability("p" if "p" in call else "self")


@_of("dropout", "native_dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
def _dropout(call: Kwargs) -> Iterator[Allowed]:
    if call["train"] is not False:
        yield _probability("p")


@_of("binary_cross_entropy")
def _binary_cross_entropy(call: Kwargs) -> Iterator[Allowed]:
    return map(_probability, ("self", "target"))


@_of("poisson")
def _rates(call: Kwargs) -> Iterator[Allowed]:
    yield _not_negative("self")


@_of("normal")
def _normal(call: Kwargs) -> Iterator[Allowed]:
    yield _not_negative("std")


@_of("exponential", "cauchy", "log_normal")
def _scale(call: Kwargs) -> Iterator[Allowed]:
    argument = next(name for name in ("lambd", "sigma", "std") if name in call)
    yield _between(argument, _ABOVE_ZERO, math.inf, "above 0", kind="float")


@_of("geometric")
def _geometric(call: Kwargs) -> Iterator[Allowed]:
    yield _between("p", _ABOVE_ZERO, _BELOW_ONE, "above 0 and below 1", kind="float")


@_of("uniform")
def _uniform(call: Kwargs) -> Iterator[Allowed]:
    yield _between("from", -math.inf, call["to"], "at most `to`, which is {high}", kind="float")
