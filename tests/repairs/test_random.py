"""The portable random kernels follow PyTorch's generators, in a replayed call and in a graph."""

import pytest
import torch
import torch.nn.functional as F
from replaying import patch
from support import left_the_device
from templating import DEFECTS, DEVICE, PORTABLE

import flagreg

DRAWS = {
    "uniform": lambda x: torch.empty_like(x).uniform_(),
    "normal": lambda x: torch.empty_like(x).normal_(),
    "dropout": lambda x: F.dropout(x, 0.5),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.view(1, 1, 16, 16).cumsum(2) / 16] * 3, dropout_p=0.5
    ),
}


def are_all_different(draws):
    return len({tuple(each.flatten().tolist()) for each in draws}) == len(draws)


def test_threefry_gives_its_authors_known_answer(repair, portable):
    repair(PORTABLE)
    out, key = torch.empty(2, dtype=torch.int32, device=DEVICE), torch.zeros(2, dtype=torch.int32)
    bits = portable(".random_kernel", "bits")
    portable(".templates", "pointwise")(bits, out, keys=lambda: key.to(DEVICE))
    assert [word % 2**32 for word in out.tolist()] == [0x6B200159, 0x99BA4EFE]


def test_normal_draws_are_normal_and_neighbours_are_independent(repair):
    repair(PORTABLE, defects=DEFECTS)
    torch.manual_seed(0)
    draws = torch.empty(40_000, device=DEVICE).normal_(3, 2).cpu().double()
    shares = torch.special.ndtr((draws - 3) / 2)
    assert (shares.sort().values - torch.linspace(0, 1, len(draws))).abs().max() < 0.01
    cells = torch.histogramdd(shares.view(-1, 2), [8, 8], range=[0, 1, 0, 1]).hist
    assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 110  # chi squared, 63 degrees


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_no_uniform_draw_is_rounded_up_to_its_bound(repair, dtype):
    repair(PORTABLE)
    low, high = 1.0, 1 + 4 * torch.finfo(dtype).eps
    draws = torch.empty(500, dtype=dtype, device=DEVICE).uniform_(low, high).cpu()
    assert low == draws.min() < draws.max() < high


def test_a_replayed_call_draws_what_the_stock_path_would(repair):
    act, x = repair(PORTABLE + patch(), record=False), torch.ones(256).to(DEVICE)
    cache, runs = act._installation.replay_cache, []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(torch.stack([F.dropout(x, 0.5).cpu() for _ in range(4)]))
    assert runs[0].equal(runs[1])
    assert are_all_different(runs[0])
    assert cache.compiled.replays >= 6


@pytest.mark.parametrize("name", DRAWS)
def test_each_replay_of_a_graph_draws_anew_and_follows_the_seed(repair, name):
    act, x = repair(PORTABLE, defects=DEFECTS), torch.ones(256).to(DEVICE)
    with torch.flagos.graph(graph := torch.flagos.CUDAGraph()):
        results = [DRAWS[name](x) for _ in range(2)]

    def replayed():
        graph.replay()
        return [each.cpu() for each in results]

    torch.manual_seed(1)
    draws = replayed() + replayed()
    torch.manual_seed(1)
    assert replayed()[0].equal(draws[0])
    assert not left_the_device(act)
    act.close()
    assert are_all_different(draws + replayed() + replayed())


def test_a_graph_follows_a_generator_of_the_programs_own(repair):
    repair(PORTABLE)
    generator, x = torch.Generator(DEVICE), torch.empty(64, device=DEVICE)
    with torch.flagos.graph(graph := torch.flagos.CUDAGraph()):
        x.uniform_(generator=generator)
    draws = []
    for seed in (1, 2, 1):
        generator.manual_seed(seed)
        graph.replay()
        draws.append(x.cpu())
    assert draws[0].equal(draws[2])
    assert not draws[0].equal(draws[1])


def test_a_capture_that_was_not_seen_to_begin_gets_no_key(repair, monkeypatch):
    repair()
    x = torch.ones(1).to(DEVICE)
    monkeypatch.setattr(torch.flagos, "is_current_stream_capturing", lambda: True)
    with pytest.raises(NotImplementedError, match="same numbers"):
        flagreg.random_key(x)


def test_a_strided_view_is_filled_on_the_device_and_nothing_around_it(agree):
    def filled(x, fill):
        fill(x[1:, ::2].T)
        changed = x != 7
        return changed.sum(0), changed.sum(1)

    fills = [
        torch.Tensor.bernoulli_,
        torch.Tensor.cauchy_,
        torch.Tensor.log_normal_,
        torch.Tensor.normal_,
    ]
    fills += [
        lambda x: x.bernoulli_(x / 9),
        lambda x: x.geometric_(0.999),
        torch.nn.init.trunc_normal_,
    ]
    for fill in fills:
        agree(lambda x, fill=fill: filled(x, fill), torch.full((4, 6), 7.0))
