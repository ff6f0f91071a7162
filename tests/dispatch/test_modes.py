"""Routed, diverted and fallen-back calls are right under PyTorch's modes and transforms."""

import pytest
import torch
from support import drop, exclude
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore::flagreg.FlagregWarning")

X = torch.linspace(0.5, 2, 6).view(2, 3)
KEYS = ("true_divide.Scalar", "true_divide.Tensor", "mul.Tensor", "add.Tensor", "tile", "mm")


def model(x):
    """Has composite and plain ops, with Python numbers and without."""
    y = torch.true_divide(x, 2) + x
    return ((y * 3 + 1).tile(1, 2) @ y.t().tile(2, 1)).sin().sum()


def gradient(function, x):
    return torch.autograd.grad(function(x := x.detach().requires_grad_()), x)[0]


class Logging(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def under(mode):
    def run(x):
        with mode():
            return model(x), gradient(model, x)

    return run


def what_a_mode_sees(x):
    with Logging() as mode:
        model(x)
    return torch.tensor([hash(name) for name in mode.seen])


def flops(x):
    with FlopCounterMode(display=False) as counter:
        result = gradient(model, x)
    return result, torch.tensor(counter.get_total_flops())


def checkpointed(**options):
    def wrapped(x):
        return checkpoint.checkpoint(model, x, use_reentrant=False, **options)

    return lambda x: gradient(wrapped, x)


def selective():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def subclass(x):
    result = gradient(model, TwoTensor(x, x / 2))
    return result.a, result.b


def double_backward(x):
    (first,) = torch.autograd.grad(model(x := x.detach().requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def inference(x):
    with torch.inference_mode():
        return model(x), model(x.clone())


def compiled(x):
    torch.compiler.reset()
    return gradient(torch.compile(model, backend="aot_eager", fullgraph=True), x)


USES = {
    "dispatch mode": under(Logging),
    "function mode": under(lambda: torch.device("cpu")),
    "what a mode sees": what_a_mode_sees,
    "FlopCounterMode": flops,
    "checkpoint": checkpointed(),
    "selective checkpoint": checkpointed(context_fn=selective),
    "subclass": subclass,
    "grad": torch.func.grad(model),
    "vmap": lambda x: torch.vmap(model)(torch.stack([x, x / 2])),
    "vmap of grad": lambda x: torch.vmap(torch.func.grad(model))(torch.stack([x, x / 2])),
    "jvp": lambda x: torch.func.jvp(model, (x,), (x,)),
    "functionalize": torch.func.functionalize(model),
    "double backward": double_backward,
    "inference mode": inference,
    "compile": compiled,
}


def refuses(*args, **kwargs):
    raise ValueError("unsupported")


@pytest.mark.parametrize("outcome", ["kernel", "diverted", "fallback"])
def test_each_outcome_gives_the_cpus_result(activate, plant, outcome, subtests):
    body = drop("zero-stride")
    if outcome == "diverted":
        body += exclude(*KEYS, when='dtypes = ["float32"]')
    for key in KEYS if outcome == "fallback" else ():
        plant(key, refuses)
    act = activate(body)

    def count():
        return act.stats().get("mul.Tensor", {}).get(outcome, 0)

    for name, use in USES.items():
        with subtests.test(name):
            before, result = count(), use(X.to("flagos"))
            torch.testing.assert_close(result, use(X), check_device=False, atol=1e-3, rtol=1e-3)
            assert count() > before


def test_a_number_keeps_its_gradient_under_a_mode(activate):
    activate()
    x = torch.ones(3).to("flagos").requires_grad_()
    with Logging() as mode:
        y = torch.true_divide(x, 2) + x
    y.backward(torch.ones(3).to("flagos"))
    assert (x.grad.tolist(), mode.seen) == ([1.5] * 3, ["aten.div.Tensor", "aten.add.Tensor"])


def test_an_in_place_op_with_a_number_falls_back(activate, plant):
    def kernel(x):
        x.to("cpu") // 2, torch.true_divide(x, 2), x % 2
        raise ValueError("unsupported")

    plant("abs_", kernel)
    activate()
    assert torch.tensor([-2.0]).to("flagos").abs_().item() == 2


@pytest.mark.parametrize("key", ["Conjugate", "Autograd"])
def test_a_further_dispatch_key_leaves_calls_to_modes_and_subclasses(activate, plant, key):
    reached = []
    plant("sin", lambda x: reached.append(type(x)) or x.cpu().sin().to(x.device), None, (key,))
    activate()
    z = torch.tensor([1 + 2j])
    with Logging() as mode:
        result = z.to("flagos").conj().sin()
    assert "aten.sin.default" in mode.seen
    pair = TwoTensor(z.to("flagos"), z.to("flagos")).conj().sin()
    torch.testing.assert_close([result.cpu(), pair.a.cpu()], [z.conj().sin()] * 2)
    assert set(reached) == {torch.Tensor}


def test_a_further_key_above_autograd_keeps_the_gradient(activate, plant):
    plant("sin", lambda x: x.detach().cpu().sin().to(x.device), None, ("AutogradPrivateUse1",))
    activate()
    torch.testing.assert_close(gradient(lambda x: x.sin().sum(), X.to("flagos")).cpu(), X.cos())
