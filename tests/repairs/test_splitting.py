"""A call whose offsets would overflow is split. Here they overflow at a few hundred elements."""

import pytest
import torch
import torch.nn.functional as F
from support import left_the_device
from templating import DEFECTS, DEVICE, PORTABLE, both, on_both, with_gradients

MOST = 400


def trained(function):
    def step(*operands):
        return with_gradients(function)(function(*operands).detach().cos(), *operands)

    return step


def indices(like, high, *shape, low=0):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, generator=generator).to(like.device)


def norm(x):
    return F.batch_norm(x, None, None, x[0, :, 0].detach(), training=True)


CALLS = {
    "pointwise": lambda x: F.gelu(x.transpose(0, 2) + x[:, 0, 0]),
    "copies": lambda x: (x.mT.contiguous(), torch.cat([x, x], 1), x.flip(0)),
    "a range": lambda x: torch.arange(3, 2000, 2, dtype=torch.int32, device=x.device),
    "sums": lambda x: (x.sum(), x.sum(0), x.mean(2), x.mean((0, 2)), x.cumsum(2), x.argmax(2)),
    "moments": lambda x: (torch.var_mean(x, 0), torch.var_mean(x, (1, 2))),
    "rows": trained(lambda x: F.layer_norm(x.log_softmax(2), (16,), x[0, 0])),
    "batch norm": trained(norm),
    "products": lambda x: (x @ x.mT, F.linear(y := x.view(-1, 16), y[:9], y[0, :9]), y.T @ y),
    "a deep product": lambda x: torch.addmm(x[0, 0, :2], y := x.view(-1, 2).T, y.T, beta=2),
    "convolution": trained(lambda x: F.conv1d(x, x[:4, :, :3], x[0, 0, :4], padding=1)),
    "depthwise": trained(lambda x: F.conv1d(x, x[0, :, None, :3], groups=6)),
    "pooling": trained(lambda x: F.avg_pool1d(x, 2) + F.max_pool1d(x, 2)),
    "a table": trained(lambda x: F.embedding(indices(x, 60, 40), x.view(60, 16))),
    "negative indices": lambda x: x[indices(x, 10, 7, low=-10), :, indices(x, 16, 7)],
    "gather": trained(lambda x: x.gather(1, indices(x, 6, 10, 3, 16).int().long())),
    "sort": lambda x: tuple(x.topk(3)),
    "lists": lambda x: (torch._foreach_add([x, x[0]], 2.0), torch._foreach_norm([x, x[0]])),
}


@pytest.fixture
def small_offsets(repair, portable, monkeypatch):
    act = repair(PORTABLE, defects=DEFECTS)
    monkeypatch.setitem(portable(".operands", "layout").__globals__, "MOST", MOST)
    return act


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_stays_on_the_device(small_offsets, name):
    both(CALLS[name], *on_both(torch.randn(10, 6, 16)), atol=1e-3, rtol=1e-3)
    assert not left_the_device(small_offsets)


def test_each_piece_of_a_random_fill_has_numbers_of_its_own(small_offsets, launched):
    draws = torch.empty(1000, device=DEVICE).uniform_().cpu()
    assert len(draws.unique()) > 990
    assert [each["size0"] for each in launched if "size0" in each] == [256, 256, 244, 244]
