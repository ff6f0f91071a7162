"""A backend kernel on a CompositeImplicitAutograd op must not cost the op its gradient."""

import pytest
import torch
import torch.nn.functional as F
from support import drop, exclude
from torch.autograd import forward_ad

COMPOSITES = {
    "square.default": torch.square,
    "log_sigmoid.default": F.logsigmoid,
    "hstack.default": lambda x: torch.hstack([x, x]),
    "tile.default": lambda x: x.tile(2, 1),
    "kron.default": lambda x: torch.kron(x, x),
    "pad.default": lambda x: F.pad(x, (1, 1)),
    "rms_norm.default": lambda x: F.rms_norm(x, (3,), x[0]),
    "true_divide.Tensor": lambda x: torch.true_divide(x, x.exp()),
    "diag.default": lambda x: torch.diag(x[0]),
    "conv1d.default": lambda x: F.conv1d(x[None], x[None]),
}


@pytest.mark.parametrize("key", COMPOSITES)
def test_gradient(convolution, activate, key):
    act = activate(drop("zero-stride"))
    x = torch.randn(2, 3, requires_grad=True)
    y = x.detach().to("flagos").requires_grad_()
    for leaf in (x, y):
        COMPOSITES[key](leaf).sin().sum().backward()
    torch.testing.assert_close(y.grad.cpu(), x.grad)
    assert key in act.stats()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_kernel_runs_when_no_gradient_is_needed(activate, mode):
    act, x = activate(), torch.randn(2, 3)
    with mode():
        torch.testing.assert_close(x.to("flagos").tile(2, 1).cpu(), x.tile(2, 1))
    assert act.stats()["tile.default"] == {"kernel": 1, "diverted": 0}


def test_a_conditional_composite_keeps_its_gradient(activate):
    activate(exclude("tile", when="rank = 1"))
    x = torch.ones(3).to("flagos").requires_grad_()
    x.tile(2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_forward_mode(activate):
    activate()
    x = torch.ones(2).to("flagos")
    with forward_ad.dual_level():
        result = forward_ad.make_dual(x, x * 5).tile(2)
        assert forward_ad.unpack_dual(result).tangent.tolist() == [5] * 4


def test_autograd_notices_an_in_place_composite(activate):
    act = activate()
    weight, saved = torch.ones(2).to("flagos").requires_grad_(), torch.ones(2).to("flagos")
    loss = (weight * saved).sum()
    saved.true_divide_(saved + 1)
    assert act.stats()["true_divide_.Tensor"]["kernel"] == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
