"""The simulated device's module has all that PyTorch reads from one, as `torch.cuda` does."""

import io
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import forked
from targets import BOTH, on
from torch.utils.checkpoint import checkpoint

import flagreg
from flagreg.compat import torch_runtime
from flagreg.compat.changes import Changes

_MODULE = (
    r"(?:\b(?:_?device_handle|(?:custom_)?device_mod(?:ule)?)"
    r"|get_device_module\([^()]*\)|getattr\(torch, [\w.]*(?:device|backend)[\w.]*\))"
)
READ = re.compile(rf'{_MODULE}\.(\w+)|attr\(\s*{_MODULE},\s*"(\w+)"|_custom_mod_func\("(\w+)"')
NOT_MODELLED = {
    "_utils": "serialization works out the index itself without it",
    "sparse": "the simulator has no sparse tensors",
    "memory_summary": "it has no allocator's statistics",
}


def test_it_has_each_name_of_torch_cuda_that_pytorch_reads_from_any_device(simulator):
    root, read = Path(torch.__file__).parent, set()
    for path in root.rglob("*.py"):
        if root / "testing" not in path.parents and "device" in (text := path.read_text("utf-8")):
            lines = (line for line in text.splitlines() if re.search("_mod|_handle|attr", line))
            read.update("".join(found) for found in READ.findall("\n".join(lines)))
    assert {"_initialized", "get_rng_state", "is_initialized", "current_stream"} <= read
    lacking = {name for name in read if hasattr(torch.cuda, name) and not hasattr(simulator, name)}
    assert lacking <= set(NOT_MODELLED)


def recomputes_the_same_mask(device):
    def dropped(x):
        return F.dropout(x, 0.5) * x * torch.rand_like(x).add(1)

    for reentrant in (False, True):
        x = torch.ones(8, 8).to(device).requires_grad_()
        y = checkpoint(dropped, x, use_reentrant=reentrant)
        state = torch.get_device_module(device).get_rng_state(x.device)
        y.backward(torch.ones(8, 8).to(device))
        torch.testing.assert_close(x.grad.cpu(), 2 * y.detach().cpu())
        assert 0 < y.cpu().count_nonzero() < 64
        assert torch.equal(torch.get_device_module(device).get_rng_state(x.device), state)


@on(*BOTH)
def test_checkpointing_recomputes_the_same_mask(target):
    with target.activate():
        recomputes_the_same_mask(target.device)


@pytest.mark.parametrize("device", ["flagos:0", "flagos:1"])
def test_checkpointing_with_a_mersenne_twister(simulator, device):
    with flagreg.activate("gcu300", simulate=True, strict=True):
        recomputes_the_same_mask(device)


@pytest.mark.long
@pytest.mark.parametrize("name", ["sm90", "sm90-bare", "torch-gcu"])
@forked
def test_checkpointing_under_the_other_manifests(name):
    with flagreg.activate(name, simulate=True, strict=True) as act:
        recomputes_the_same_mask(act.device)


def test_checkpointing_on_a_vendors_module_that_does_not_say_it_is_initialised(
    simulator, monkeypatch
):
    monkeypatch.delattr(simulator, "_initialized")
    with flagreg.activate("gcu300", simulate=True, strict=True):
        recomputes_the_same_mask("flagos")
    assert not hasattr(simulator, "_initialized")


def test_a_module_with_only_generators_gets_their_states():
    class Host:
        default_generators = torch.Generator(), torch.Generator().manual_seed(1)

        def current_device(self):
            return 1

    torch_runtime.let_checkpoints_save_generators(host := Host(), Changes())
    state, generator = host.get_rng_state(), host.default_generators[1]
    first = torch.rand(3, generator=generator)
    host.set_rng_state(state, "cuda:1")
    assert (host._initialized, torch.equal(torch.rand(3, generator=generator), first)) == (1, 1)


def test_seeds_and_forked_generators(simulator):
    def states():
        return torch.stack(simulator.get_rng_state_all())

    torch.manual_seed(3)
    seeded = states()
    with torch.random.fork_rng([0, 1], device_type="flagos"):
        torch.seed()
        assert not (states() == seeded).all(1).any()
    assert (torch.equal(states(), seeded), simulator.initial_seed()) == (True, 3)
    simulator.seed_all()
    simulator.set_rng_state_all(list(map(torch.clone, seeded)))
    assert torch.equal(states(), seeded)


def test_offloading_loading_and_the_accelerator_interface(activate):
    activate()
    x = torch.tensor([2.0]).to("flagos").requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="flagos"):
        y = x * x
    y.backward()
    torch.save(x.grad, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="flagos:1")
    assert (loaded.device.index, loaded.item()) == (1, 4)
    (batch,) = torch.utils.data.DataLoader(torch.ones(2), batch_size=2, pin_memory=True)
    assert batch.is_pinned()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_allocated() == 0
    with torch.flagos.stream(stream := torch.flagos.Stream()), torch.flagos.stream(None):
        assert torch.accelerator.current_stream() is stream is not torch.flagos.default_stream()
        stream.wait_event(stream.record_event())
