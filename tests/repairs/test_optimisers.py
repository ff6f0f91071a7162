"""The fused optimisers and `GradScaler`, on the device."""

from functools import partial

import pytest
import torch
from torch import optim

CASES = {
    "Adam": partial(optim.Adam, lr=0.1, weight_decay=0.3, betas=(0.0, 0.9999)),
    "AdamW": partial(optim.AdamW, lr=0.1, amsgrad=True, maximize=True),
    "SGD": partial(optim.SGD, lr=0.1, weight_decay=0.3),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2),
    "Nesterov": partial(optim.SGD, lr=torch.tensor(0.1), momentum=0.9, nesterov=True),
}


def weights():
    """The first two share a launch, and the others are odd, transposed and empty."""
    return [*map(torch.randn, (32, (4, 16), 7)), torch.randn(3, 5).T, torch.randn(0)]


@pytest.mark.parametrize("name", CASES)
def test_a_scaled_step_is_skipped_after_an_overflow(agree, name):
    def train(*given):
        optimiser = CASES[name](list(given), fused=True)
        scaler = torch.amp.GradScaler(given[0].device.type, 4.0, growth_interval=2)
        scales = []
        for factor in (1, torch.inf, -2, 0.5):
            for x in given:
                x.grad = scaler.scale(x * 1) if x.numel() else torch.zeros_like(x)
            given[2].grad[3] *= factor
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 2, 2, 4]
        return given, [x.grad for x in given], optimiser.state_dict()["state"]

    agree(train, *weights())


def test_unscaling_finds_an_overflow_in_any_dtype_or_layout(agree):
    def unscale(*grads):
        grads = [grads[0].half(), grads[1][:, ::2], *grads[2:]]
        found = grads[0].new_zeros(1, dtype=torch.float32)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, found + 0.25)
        return grads, found

    for at, value in ((0, 1e5), (1, torch.nan), (3, -torch.inf), (2, 3e38)):
        grads = weights()
        grads[at][0] = value
        agree(unscale, *grads)


def test_half_precision_and_adagrad(agree):
    def step(*given):
        adam = optim.AdamW([x.bfloat16() for x in given], 0.1, fused=True)
        for x in (halves := adam.param_groups[0]["params"]):
            x.grad = x * 3
        adam.step()
        sums, counts = [x * x for x in given], [x.new_full((), 3) for x in given]
        options = {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.2, "eps": 1e-8, "maximize": False}
        torch._fused_adagrad_(given, [x + 1 for x in given], sums, counts, **options)
        return halves, given, sums

    agree(step, *weights()[:3])
