"""The portable templates at sizes that span many tiles, compiled for a real Hopper GPU.

The interpreter runs programs one at a time and loads one element at a time, so it shows no race
and no misaligned wide load.
"""

import pytest
import torch
import torch.nn.functional as F
from support import isolated

import flagreg

pytestmark = pytest.mark.hardware("sm90")


def products(draw):
    bias, left, right = draw(1003), draw(1100, 520), draw(1003, 520)
    return F.linear(left, right, bias), draw(3, 4104) @ draw(4104, 777)


def batches(draw):
    return (torch.baddbmm(draw(5, 1, 70), draw(5, 130, 33), draw(5, 70, 33).mT, beta=0.5),)


def last_wave(draw):
    return (draw(17 * 128, 2048) @ draw(2048, 2048),)


def pointwise(draw):
    x = draw(7, 130, 65)
    return F.silu(x.permute(2, 0, 1)[1:] * draw(130)), F.gelu(x[..., ::2]) + draw(7, 1, 1)


def reductions(draw):
    x = draw(300, 7, 1031)
    return x.sum(0), x.mean((0, 2)), x.var(-1), x.cumsum(-1), x.mT.sum()


def softmax(draw):
    return draw(33, 50_257).log_softmax(-1), draw(9, 301, 17).softmax(1)


def norms(draw):
    grouped = F.group_norm(draw(3, 12, 1001), 4, draw(12), draw(12))
    return F.layer_norm(draw(1031, 1000), (1000,), draw(1000), draw(1000)), grouped


def batch_norm(draw):
    x = draw(9, 33, 35, 72).permute(0, 3, 1, 2)
    statistics = x.new_zeros(72), x.new_ones(72)
    found = F.batch_norm(x, *statistics, draw(72), draw(72), True)
    # With float32 parameters, PyTorch would choose cuDNN.
    wide = F.batch_norm(draw(9, 5, 301).float(), None, None, draw(5).float(), draw(5).float(), True)
    return (found + sum(statistics)[:, None, None], wide.to(x.dtype))


def pooling(draw):
    last = draw(3, 57, 61, 72).permute(0, 3, 1, 2)
    return F.max_pool2d(last, 3, 2, 1), F.max_pool3d(draw(2, 5, 9, 30, 31), 2, 1, 1, 2)


def convolution(draw):
    return (F.conv2d(draw(3, 24, 37, 41), draw(40, 12, 3, 5), draw(40), 2, 1, 1, 2),)


def depthwise(draw):
    return (F.conv1d(draw(3, 70, 1001), draw(70, 1, 7), None, 1, 6, 2, 70),)


def indices(draw):
    table = draw(501, 200)
    index = torch.randint(501, (9001,)).clamp(max=300).to(table.device)
    return F.embedding(index, table), torch.cat([draw(9, 100, 7), draw(9, 1, 7)], 1)


def other_convolutions(draw):
    last = draw(8, 23, 19, 40).permute(0, 3, 1, 2)
    return (
        F.conv2d(last, draw(40, 1, 7, 7), draw(40), 2, 3, 1, 40),
        F.conv2d(draw(3, 40, 23, 19), draw(40, 1, 5, 3), None, 1, 2, 1, 40),
        F.conv_transpose2d(last, draw(40, 24, 3, 3), None, 2, 1, 1),
        F.conv2d(draw(8, 48, 24, 16), draw(56, 48, 1, 1), draw(56)),
        F.conv2d(last, draw(56, 40, 1, 1), draw(56)),
    )


def resampling(draw):
    x = draw(3, 24, 37, 41)
    return (
        F.avg_pool2d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x.to(memory_format=torch.channels_last), (5, 7)),
        *(F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bicubic")),
        F.pad(x, (3, 1, 2, 5), "reflect"),
    )


def rms_norm(draw):
    return (F.rms_norm(draw(1031, 5000), (5000,), draw(5000)),)


def attention(draw):
    q, k, v = (draw(2, length, 6, 80).transpose(1, 2) for length in (333, 517, 517))
    return (F.scaled_dot_product_attention(q, k, v, draw(6, 333, 517)),)


def with_gradients(case, dtype, device="cuda"):
    """A case's results and its operands' gradients, from numbers that bfloat16 holds."""
    operands = []

    def numbers(*shape):
        return torch.randn(shape).bfloat16().to(dtype).to(device)

    def draw(*shape):
        operands.append(numbers(*shape).requires_grad_())
        return operands[-1]

    torch.manual_seed(0)
    results = case(draw)
    gradients = torch.autograd.grad(results, operands, [numbers(*x.shape) for x in results])
    return [each.detach().cpu().double() for each in (*results, *gradients)]


CASES = products, batches, last_wave, pointwise, reductions, softmax, norms, convolution
CASES += (
    depthwise,
    batch_norm,
    pooling,
    indices,
    attention,
    other_convolutions,
    resampling,
    rms_norm,
)


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
@isolated
def test_results_and_gradients_are_as_exact_as_natives(name):
    case = globals()[name]
    exact, native = (with_gradients(case, dtype) for dtype in (torch.float64, torch.bfloat16))
    with flagreg.activate("sm90-bare", record=True, strict=True) as act:
        ours = with_gradients(case, torch.bfloat16)
    for at, (right, theirs, found) in enumerate(zip(exact, native, ours, strict=True)):
        assert (found - right).norm() <= 2 * (theirs - right).norm() + 4e-3 * right.norm(), at
    calls = act.usage()["calls"]
    assert not [call for call in calls if call["via"] not in {"provider", "vendored"}]


@isolated
def test_sorts_are_natives_to_the_bit():
    x = torch.randn(9, 128_257, device="cuda")
    x[x > 3] = torch.nan
    operands = x, x.bfloat16(), x[:, :777].double(), (x[:1].nan_to_num() * 9).long()
    right = [tuple(each.sort(descending=True, stable=True)) for each in operands]
    with flagreg.activate("sm90-bare", strict=True):
        ours = [tuple(each.sort(descending=True, stable=True)) for each in operands]
        tops = [each.topk(50).values for each in operands]
    expected = [right, [values[:, :50] for values, _ in right]]
    torch.testing.assert_close([ours, tops], expected, atol=0, rtol=0, equal_nan=True)


@isolated
def test_a_captured_step_draws_anew_and_follows_the_seed():
    weight = torch.ones(64, 1000, device="cuda", requires_grad=True)
    optimiser = torch.optim.AdamW([weight], lr=0.0, capturable=True, foreach=True)

    def step():
        optimiser.zero_grad()
        F.dropout(weight, 0.25).sum().backward()
        optimiser.step()
        return weight.grad

    with flagreg.activate("sm90-bare", strict=True), torch.cuda.stream(torch.cuda.Stream()):
        eager = [step().cpu() for _ in range(5)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            grad = step()
        replayed = []
        for seed in (1, None, 1):
            seed and torch.manual_seed(seed)
            graph.replay()
            replayed.append(grad.cpu())
    assert replayed[0].equal(replayed[2])
    assert len({each.numpy().tobytes() for each in (*eager, *replayed)}) == 7
    assert all(0.74 < (each != 0).float().mean() < 0.76 for each in (*eager, *replayed))


@isolated
def test_more_than_2_31_elements_stay_on_triton():
    x = torch.randn(4096, dtype=torch.bfloat16, device="cuda").repeat(2**19 + 3, 1)
    x[-1] += 1
    rows = torch.tensor([0, len(x) - 1], device="cuda")

    def ends():
        large = (lambda: x + x, lambda: x.softmax(1), lambda: x @ x[:64].T, lambda: x.var(1))
        return [x[rows], x.sum(0), *(call()[-2:].clone() for call in large)]

    right = ends()
    with flagreg.activate("sm90-bare", record=True, strict=True) as act:
        ours = ends()
    torch.testing.assert_close(ours, right, atol=1e-2, rtol=2e-2)
    assert {call["via"] for call in act.usage()["calls"]} <= {"provider", "vendored"}


@isolated
def test_a_padded_average_pool_has_the_cpus_gradient_in_channels_last():
    x = torch.randn(2, 8, 12, 12).to(memory_format=torch.channels_last)
    grad = torch.randn(2, 8, 6, 6)

    def gradient(device):
        leaf = x.to(device).requires_grad_()
        return torch.autograd.grad(F.avg_pool2d(leaf, 3, 2, 1), leaf, grad.to(device))[0].cpu()

    with flagreg.activate("sm90"):
        found = gradient("cuda")
    torch.testing.assert_close(found, gradient("cpu"))
