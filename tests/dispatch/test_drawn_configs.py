"""Autotuners draw a configuration by seed, for verify, and their trials leave no trace."""

import pytest
import torch
import triton
import triton.language as tl

from flagreg.rules.check import check
from flagreg.sim import Simulator

FAST = '[[patch]]\nname = "fast-launch"\nreason = "It keeps launches too."\n'


@triton.jit
def _report(out, n, BLOCK: tl.constexpr):
    if BLOCK == 64:
        refuse()
    tl.store(out, BLOCK)
    tl.store(out + 1, tl.load(out + 1) + 1)


@triton.constexpr_function
def refuse():
    raise triton.OutOfResources(2, 1, "shared memory")


def tuned(kind):
    from flag_gems.utils import libentry, libtuner

    configs = [triton.Config({"BLOCK": 2**n}) for n in range(8)]
    prune = {"early_config_prune": lambda configs, *args, **kwargs: configs[1:]}
    tuner = (libtuner if kind == "flag_gems" else triton.autotune)(configs, ["n"], prune)
    return libentry()(tuner(_report))


@pytest.fixture
def draw(simulator):
    accelerator = Simulator(check("gcu300").manifest)
    yield accelerator.draw_configs
    accelerator.draw_configs(None)


@pytest.mark.parametrize("kind", ["triton", "flag_gems"])
def test_a_seed_chooses_among_the_usable_configurations(activate, draw, kind):
    activate()
    kernel = tuned(kind)

    def run(seed, n=2):
        draw(seed)
        out = torch.zeros(2).to("flagos")
        kernel[(1,)](out, n)
        return out.tolist()

    blocks = [run(seed)[0] for seed in range(40)]
    assert set(blocks) == {2, 4, 8, 16, 32, 128}
    # A new key gets one trial launch, and the same configuration.
    assert [run(5), run(5), run(5, n=3)] == [[blocks[5], 2], [blocks[5], 1], [blocks[5], 2]]
    assert run(None) == [2, 1]  # what the simulator's timings choose


def test_a_new_seed_drops_replays(activate, plant, draw):
    kernel = tuned("flag_gems")

    def planted(x):
        kernel[(1,)](out := torch.empty_like(x), 2)
        return out

    plant("abs", planted)
    activate(FAST)
    x, blocks = torch.zeros(2).to("flagos"), set()
    for seed in range(6):
        draw(seed)
        blocks.add([x.abs() for _ in range(4)][-1].tolist()[0])
    assert len(blocks) > 1


@triton.jit
def _double(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def test_trials_do_not_change_an_input_that_is_also_the_output(activate, draw):
    activate()
    draw(0)
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (4, 8)], ["n"])(_double)
    x = torch.tensor([1.0, 2.0, 3.0]).to("flagos")
    kernel[(1,)](x, x.view(3), 3)
    assert x.tolist() == [2, 4, 6]
