"""Calls that PyTorch refuses for a value, for the tests on the simulator and on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

aten, nan, inf = torch.ops.aten, torch.nan, torch.inf


class Case(NamedTuple):
    """`call` takes a float table of 3 by 4 inside a larger one, and the tensor under test."""

    call: Callable
    good: list
    bad: list
    says: str
    is_random: bool = False


def _loss_gradient(x, target):
    return aten.nll_loss_backward(x[0, 0], x, target, None, 2, -100, x[0, 1])


def _pooling_gradient(x, at):
    options = [3, 2], [3, 2], [0, 0], [1, 1], False
    return aten.max_pool2d_with_indices_backward(x[None, :1, :2], x[None], *options, at[None, None])


CASES = {
    "embedding": Case(lambda x, i: F.embedding(i, x), [2, 0], [0, 3], "index 3 .* 3"),
    "negative row": Case(lambda x, i: F.embedding(i, x), [2, 0], [0, -1], "index -1 "),
    "upper word": Case(lambda x, i: F.embedding(i, x), [2, 0], [2**32, 1], "index 4294967296 "),
    "embedding's gradient": Case(
        lambda x, i: aten.embedding_backward(x, i, 5, -1, False, False),
        [4, 0, 4],
        [4, 5, 0],
        "index 5 .* 5",
    ),
    "gather": Case(lambda x, i: x.gather(1, i.expand(3, 2)), [3, 0], [4, 0], "gather.* 4 .* 4"),
    "index_select": Case(lambda x, i: x.index_select(-1, i), [3, 0], [0, -2], "select.* -2 "),
    "index": Case(lambda x, i: x[:, i], [-4, 3], [-5, 3], "index -5 .* dimension 1, of size 4"),
    "two indices": Case(lambda x, i: x[i[:1], i[1:]], [-1, 3], [2, 4], "index 4 .* dimension 1"),
    "take": Case(lambda x, i: x.take(i), [-12, 11], [12, 0], "take: index 12 "),
    "scatter_": Case(
        lambda x, i: x.scatter_(0, i[None], x[1:2, :2] + 1), [2, 0], [3, 0], "scatter.* 3 "
    ),
    "scatter_add_": Case(
        lambda x, i: x.scatter_add_(0, i[None], x[1:2] + 1), [2, 0], [0, -1], "scatter_add.* -1 "
    ),
    "index_add_": Case(lambda x, i: x.index_add_(0, i, x[:2] + 1), [2, 2], [4, 2], "add.* 4 "),
    "index_copy_": Case(lambda x, i: x.index_copy_(0, i, x[:2] + 1), [2, 1], [1, 3], "copy.* 3 "),
    "index_fill_": Case(lambda x, i: x.index_fill_(0, i, 7.0), [-1], [-4], "fill.* -4 "),
    "index_put_": Case(lambda x, i: x.index_put_((i,), x[:2] + 1), [-1, 0], [3, 1], "put.* 3 "),
    "cross_entropy": Case(F.cross_entropy, [3, -100, 0], [0, -1, 2], "nll.* -1 .* 4 classes"),
    "loss's gradient": Case(_loss_gradient, [3, -100, 0], [0, 4, 2], "nll.* 4 .* 4 classes"),
    "pooling's gradient": Case(_pooling_gradient, [9, 3], [12, 3], "pool.* 12 .* 12 elements"),
    "repeats": Case(lambda x, n: torch.repeat_interleave(n), [2, 0, 1], [3, -1, 1], "repeat.* -1"),
    "total of repeats": Case(
        lambda x, n: torch.repeat_interleave(n, output_size=3), [2, 1], [2, 2], "to 3, .* to 4"
    ),
    "short source": Case(
        lambda x, mask: x.masked_scatter_(mask[:, None], x[0] + 1),
        [False, True, False],
        [True, True, False],
        "selects 8 .* has 4",
    ),
    "binary_cross_entropy": Case(
        lambda x, p: F.binary_cross_entropy(p, x[0, :2] / 64), [0.5, 1.0], [0.5, 1.5], "ropy.* 1.5"
    ),
    **{
        f"weight of {bad}": Case(
            lambda x, p: torch.multinomial(p, 1), [0.0, 2.0], [bad, 2.0], f"nomial.* {bad}", True
        )
        for bad in (nan, inf, -0.5)
    },
    "no weight": Case(
        lambda x, p: torch.multinomial(p, 3, True),
        [[0.0, 1.0], [1.0, -0.0]],
        [[0.0, 1.0], [0.0, -0.0]],
        "multinomial.* adds up to 0",
        True,
    ),
    "bernoulli": Case(lambda x, p: torch.bernoulli(p), [0.0, 1.0], [0.5, 1.25], "lli.* 1.25", True),
    "normal": Case(
        lambda x, std: torch.normal(x[0, :2], std), [0.0, -0.0], [1.0, -2.0], "normal.* -2.0", True
    ),
}
"""The random ops get values that leave nothing to chance."""


def run(case, values, device):
    """The call's result, and the rows around its table."""
    memory = torch.arange(28.0).view(7, 4).to(device)
    return case.call(memory[2:5], torch.tensor(values).to(device)), memory


def assert_untouched(memory):
    rows = [0, 1, 5, 6]
    assert torch.equal(memory.cpu()[rows], torch.arange(28.0).view(7, 4)[rows])
