"""The simulated device's generators, outside a graph and in one."""

import copy

import pytest
import torch
from support import forked, write_overlay

import flagreg


def test_the_enflame_like_host_has_mersenne_generators(simulator):
    first, second = (torch.Generator("flagos:1").manual_seed(3) for _ in range(2))
    assert first.device == torch.device("flagos:1")
    assert first.get_state().shape == torch.Generator().get_state().shape
    draws = [torch.rand(4, device="flagos:1", generator=g).tolist() for g in (first, second, first)]
    assert draws[0] == draws[1] != draws[2]
    assert all(isinstance(g, torch.Generator) for g in (first, torch.default_generator))


@forked
def test_a_philox_generator_drives_kernels_and_the_cpu(tmp_path):
    flagreg.activate(write_overlay(tmp_path, "", "gfx950"), simulate=True, strict=True).close()
    from flag_gems.utils.random_utils import philox_backend_seed_offset

    generator, x = torch.Generator("flagos").manual_seed(2**63 + 5), torch.empty(8, device="flagos")
    twin, state = copy.deepcopy(generator), generator.get_state()
    draws = [x.normal_(generator=g).tolist() for g in (generator, twin, generator)]
    assert draws[0] == draws[1] != draws[2]
    assert x.normal_(generator=generator.set_state(state)).tolist() == draws[0]
    with pytest.raises(RuntimeError, match="16 bytes"):
        generator.set_state(torch.get_rng_state())

    seen = []

    def kernel(x, mean=0, std=1, *, generator=None):
        seen.append(philox_backend_seed_offset(8, generator))
        return x

    library = torch.library.Library("aten", "IMPL")
    library.impl("normal_", kernel, "PrivateUse1")
    x.normal_(generator=generator.manual_seed(7)).normal_(generator=generator)
    assert seen == [(7, 0), (7, 8)]

    import flag_gems

    graph = torch.flagos.CUDAGraph()
    with torch.flagos.graph(graph):
        on_cpu = torch.bernoulli(torch.rand(64, device="flagos", generator=generator))
        launched = flag_gems.rand([64], device=x.device)
    first, second = ((graph.replay(), on_cpu.tolist(), launched.tolist()) for _ in range(2))
    assert first[1] != second[1]
    assert first[2] == second[2]
