"""A provider's kernel neither tunes nor synchronises under graph capture."""

import pytest
import torch
import triton
import triton.language as tl
from support import drop

from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer
from flagreg.sim.faults import DeviceFault

RAISE = '[provider]\non-error = "raise"\n'
FAST = '[[patch]]\nname = "fast-launch"\nreason = "It must not keep a guess."\n'
RANDOM = drop("philox-state") + drop("philox-state-dropout") + drop("factories")
POLICIES = [RAISE, RAISE + FAST, '[provider]\non-error = "fall-back"\n' + FAST]


def captured(step):
    graph = torch.flagos.CUDAGraph()
    with torch.flagos.graph(graph):
        result = step()
    return graph, result


@triton.jit
def _report(out, n, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


def tuned(kind):
    """Writes its configuration. The first is 64, and the simulator's timings choose 1."""
    from flag_gems.utils import libentry, libtuner

    configs = [triton.Config({"BLOCK": size}) for size in (64, 1)]
    kernel = libentry()(
        (libtuner if kind == "flag_gems" else triton.autotune)(configs, ["n"])(_report)
    )

    def run(x):
        kernel[(1,)](out := torch.empty_like(x), len(x))
        return out

    return run


def test_the_simulator_loses_a_capture_to_an_autotuner(activate):
    activate()
    kernel, x = tuned("triton"), torch.zeros(1).to("flagos")

    def step():
        with pytest.raises(DeviceFault, match="synchronising is not permitted"):
            kernel(x)

    with pytest.raises(DeviceFault, match="earlier error"):
        captured(step)


@pytest.mark.parametrize("policy", range(len(POLICIES)))
@pytest.mark.parametrize("kind", ["triton", "flag_gems"])
def test_a_new_signature_takes_a_guess_that_no_cache_keeps(activate, plant, kind, policy):
    plant("abs", tuned(kind))
    act, x = activate(POLICIES[policy]), torch.zeros(1 + policy).to("flagos")
    graph, guessed = captured(lambda: [x.abs() for _ in range(4)][-1])
    graph.replay()
    assert (guessed.tolist()[0], x.abs().tolist()[0]) == (64, 1)
    graph, known = captured(x.abs)
    graph.replay()
    assert known.tolist()[0] == 1
    assert act.stats()["abs.default"] == {"kernel": 6, "diverted": 0}


WAYS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: torch.where(x),
    "mask": lambda x: x[x.bool()],
    "list": lambda x: x[[0, 1]],
    "to": lambda x: torch.ones(2).to(x.device),
    "copy": lambda x: torch.empty_like(x).copy_(torch.ones(2)),
    "tensor": lambda x: torch.tensor(2.0, device=x.device),
    "new_tensor": lambda x: x.new_tensor([2.0]),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_simulator_refuses_what_synchronises(simulator, way):
    x = torch.ones(2).to("flagos")
    with pytest.raises(DeviceFault, match="not permitted"):
        captured(lambda: WAYS[way](x))


def test_the_simulator_captures_ops_whose_operands_are_not_computed_yet(simulator):
    counts, mean = torch.zeros(2, dtype=torch.int64).to("flagos"), torch.zeros(1).to("flagos")

    def step():
        rows = torch.repeat_interleave(counts + 1, output_size=3)
        data = rows.float()[rows][:, None]
        return rows, torch.native_batch_norm(data, None, None, mean, mean + 1, True, 1, 1)[0]

    graph, (rows, normalised) = captured(step)
    counts.copy_(torch.tensor([0, 1]))
    graph.replay()
    assert (rows.tolist(), normalised.shape) == ([0, 1, 1], (3, 1))
    assert mean.item() == pytest.approx(2 / 3)


def test_a_kernel_that_would_synchronise_gives_way(activate, plant):
    ways = []
    plant("abs_", lambda x: (ways[-1](x), x.zero_())[1])
    act, x = activate(RAISE + FAST), torch.zeros(2).to("flagos")
    for name, way in WAYS.items():
        ways.append(way)
        graph, _ = captured(x.abs_)
        x.copy_(torch.tensor([-1.0, 2.0]))
        graph.replay()
        assert x.tolist() == [1, 2], name
    assert act.stats()["abs_.default"]["fallback"] == len(WAYS)
    assert "would synchronise under capture" in act.report()


def test_work_on_the_host_alone_is_no_reason_to_give_way(activate, plant):
    plant("abs", lambda x: x * torch.tensor([1.0, -2.0]).sum().item())
    activate(RAISE)
    graph, y = captured(torch.ones(2).to("flagos").abs)
    graph.replay()
    assert y.tolist() == [-1, -1]


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: _report[(1,)](x, 1, 1)])
def test_it_is_too_late_to_give_way_after_a_write(activate, plant, write):
    plant("abs_", lambda x: (write(x), x.cpu()))
    activate(RAISE)
    with pytest.raises(RuntimeError, match=r"abs_.default cannot be captured.*capturing = true"):
        captured(torch.ones(2).to("flagos").abs_)


def test_the_guard_stays_for_an_observer_that_sees_errors(activate, monkeypatch, no_envelopes):
    class Strict(Observer):
        sees_errors = True

        def wrap(self, target, rule, step):
            return step

    monkeypatch.setattr(Installation, "find_observer", lambda installation: Strict())
    act, a = activate(), torch.zeros(23, 23).to("flagos")
    graph, product = captured(lambda: a @ a)
    a.copy_(2 * torch.eye(23))
    graph.replay()
    assert torch.equal(product.cpu(), 4 * torch.eye(23))
    assert act.stats()["mm.default"] == {"kernel": 1, "diverted": 0}


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(),
        lambda x: x.exponential_(),
        lambda x: torch.rand_like(x),
        lambda x: torch.native_dropout(x, 0.5, None)[0],
    ],
)
def test_each_replay_draws_new_numbers_with_no_exclusion(activate, plant, draw):
    def seeded_at_launch(x, *others, **options):
        return x.fill_(torch.rand(()).item())

    for key in ("uniform_", "exponential_", "rand_like"):
        plant(key, seeded_at_launch)
    plant("native_dropout", lambda x, *others: (seeded_at_launch(x), x.bool()))
    act, x = activate(RAISE + FAST + RANDOM), torch.ones(64).to("flagos")
    graph, result = captured(lambda: draw(x))
    first, second = ((graph.replay(), result.tolist()) for _ in range(2))
    assert first != second
    assert "its seed would be captured" in act.report()


def test_a_random_op_that_draws_nothing_keeps_its_kernel(activate, plant):
    plant("native_dropout", lambda x, *others: (x + 1, x.bool()))
    activate(RAISE + RANDOM)
    x = torch.ones(2).to("flagos")
    graph, (result, _) = captured(lambda: torch.native_dropout(x, 0.5, False))
    graph.replay()
    assert result.tolist() == [2, 2]


def test_a_tensor_that_grows_in_a_graph_keeps_its_values(simulator):
    x, graph = torch.zeros(3).to("flagos"), torch.flagos.CUDAGraph()
    with torch.flagos.graph(graph):
        grown = x.clone().resize_(8)
    x.copy_(torch.tensor([1.0, 2.0, 3.0]))
    graph.replay()
    assert grown[:3].tolist() == [1, 2, 3]
