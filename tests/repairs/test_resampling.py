"""Average pooling, interpolation and padding give the CPU's results and gradients."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import left_the_device
from templating import DEFECTS, DEVICE, PORTABLE, both, on_both, strided, with_gradients


def average(rng, rank):
    taps, strides = (rng.choices([1, 2, 3], k=rank) for _ in range(2))
    options = [rng.randrange(n // 2 + 1) for n in taps], rng.random() < 0.5, rng.random() < 0.5
    divisor = [rng.choice([None, None, 3])] * (rank > 1)
    return lambda x: getattr(F, f"avg_pool{rank}d")(x, taps, strides, *options, *divisor)


def adaptive(rng, rank):
    sizes = rng.choices([2, 3, 5, 9], k=rank)
    return partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=sizes)


def interpolation(rng, rank):
    modes = ["nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1]]
    options = {"mode": rng.choice(modes + ["bicubic"] * 2 * (rank == 2))}
    if "nearest" not in options["mode"]:
        options["align_corners"] = rng.random() < 0.5
    if rng.random() < 0.5:
        return partial(F.interpolate, size=rng.choices([1, 2, 5, 11], k=rank), **options)
    return partial(F.interpolate, scale_factor=rng.choice([0.6, 1.5, 2.0]), **options)


def padding(rng, rank):
    widths, mode = rng.choices([-1, 0, 1, 3], k=2 * rank), rng.choice(["reflect", "replicate"])
    return partial(F.pad, pad=widths, mode=mode)


@pytest.mark.parametrize("draw", [average, adaptive, interpolation, padding])
def test_any_geometry_and_layout(repair, draw):
    act, rng = repair(PORTABLE, defects=DEFECTS), random.Random(0)
    for rank in (1, 2, 2, 2, 3) * 2:
        function, x = draw(rng, rank), strided(rng, 2, 3, *[7, 5, 4][:rank])
        grad = strided(rng, *function(x[0]).shape)
        exact = [(each.contiguous(), ours) for each, ours in (grad, x)]
        both(with_gradients(function), *exact, atol=1e-5, rtol=1e-4)
    assert not left_the_device(act)


def test_channels_last_is_read_and_written_in_place(repair, launched):
    repair(PORTABLE)
    x = torch.randn(2, 24, 5, 6).to(memory_format=torch.channels_last).to(DEVICE)
    for function in (partial(F.avg_pool2d, kernel_size=2), partial(F.interpolate, scale_factor=2)):
        launched.clear()
        result, (launch,) = function(x), launched
        assert (launch["x"].data_ptr(), launch["out"].data_ptr()) == (
            x.data_ptr(),
            result.data_ptr(),
        )
        assert result.is_contiguous(memory_format=torch.channels_last)


def test_padding_moves_every_bit(repair):
    repair(PORTABLE, defects=DEFECTS)
    for x in (torch.tensor([[-0.0, torch.nan, torch.inf]]), torch.tensor([[2**40, -1, 3]])):
        ours = both(partial(F.pad, pad=(2, 1), mode="reflect"), *on_both(x))
        assert ours.cpu().signbit().equal(F.pad(x, (2, 1), mode="reflect").signbit())
