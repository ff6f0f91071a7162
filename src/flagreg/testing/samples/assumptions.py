"""What PyTorch's kernels assume of a call without checking it. Other calls have no right result."""

from collections.abc import Callable

import torch

from flagreg.aten.names import family
from flagreg.testing.calls import Call

_MOST_CLASSES = 2**11
"""A multilabel loss costs the square of its classes, so a long row would take the CPU hours."""


def _bags_are_in_order(call: Call) -> bool:
    offsets, count = call.value("offsets").tolist(), call.value("indices").numel()
    if offsets[:1] != [0] or [*offsets, count] != sorted([*offsets, count]):
        return False
    saved = call.value("offset2bag")
    if saved is None:
        return not call.value("include_last_offset") or offsets[-1] == count
    own = torch.searchsorted(torch.tensor(offsets), torch.arange(count), right=True) - 1
    return saved.tolist() in ([], own.tolist()) and all(own < len(call.value("grad")))


def _labels_are_classes(call: Call) -> bool:
    labels, classes = call.value("targets"), call.value("log_probs").size(-1)
    return bool(((labels >= 0) & (labels < classes)).all())


def _labels_are_marked(call: Call) -> bool:
    scores, labels = call.value("self"), call.value("target")
    if scores.ndim and scores.size(-1) >= _MOST_CLASSES:
        return False
    marked = torch.ops.aten.multilabel_margin_loss_forward(scores.float(), labels, 0)[1]
    return torch.equal(marked, call.value("is_target").float())


def _draws_are_fractions(call: Call) -> bool:
    draws = call.value("random_samples").real.double()
    return bool(((draws >= 0) & (draws <= 1)).all())


def _buffer_is_the_forwards(call: Call) -> bool:
    """The CPU reads it, and other devices compute it again."""
    saved, own = call.value("buffer"), torch.ops.aten.log_sigmoid_forward(call.value("self"))[1]
    return saved.shape == own.shape and torch.allclose(saved.to(own.dtype), own, equal_nan=True)


_ASSUMED: dict[str, Callable[[Call], bool]] = {
    "_ctc_loss": _labels_are_classes,
    "_embedding_bag": _bags_are_in_order,
    "_embedding_bag_backward": _bags_are_in_order,
    "_embedding_bag_forward_only": _bags_are_in_order,
    "_embedding_bag_per_sample_weights_backward": _bags_are_in_order,
    "fractional_max_pool2d": _draws_are_fractions,
    "fractional_max_pool3d": _draws_are_fractions,
    "_logcumsumexp": lambda call: len({x.dtype for x in call.operands.values()}) == 1,
    "log_sigmoid_backward": _buffer_is_the_forwards,
    "multi_margin_loss": lambda call: call.value("self").numel() > 0,
    "multilabel_margin_loss_backward": _labels_are_marked,
    "multilabel_margin_loss_forward": lambda call: (
        max(call.value("self").shape, default=1) < _MOST_CLASSES
    ),
    "_pdist_backward": lambda call: call.value("grad").ndim == call.value("pdist").ndim == 1,
    "unique_dim": lambda call: not call.value("self").isnan().any(),
}


def hold(call: Call) -> bool:
    return _ASSUMED.get(family(call.key), bool)(call)
