"""Models on a device from a runtime library: through the CPU at first, and then on Triton."""

import copy
import json

import pytest
import torch
from support import flagreg, left_the_device, places
from targets import SIMULATED
from targets import on as on_simulated_gpu
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import ACME, FULL, LEAST, READABLE, manifest, on


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.recurrent = nn.Embedding(11, 8), nn.LSTM(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.head = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ELU(), nn.Flatten())

    def forward(self, tokens):
        return self.head(self.layer(self.recurrent(self.table(tokens))[0]))


def trained(model, tokens, steps=2):
    optimiser, losses = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), []
    for _ in range(steps):
        optimiser.zero_grad()
        losses.append(nn.functional.cross_entropy(model(tokens), tokens[:, 0]))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return [each.detach().cpu() for each in (*losses, *model.parameters())]


def trains_as_on_the_cpu(device):
    model, tokens = Model(), torch.randint(11, (4, 3))
    ours = trained(copy.deepcopy(model).to(device), tokens.to(device))
    torch.testing.assert_close(ours, trained(model, tokens), atol=1e-4, rtol=1e-4)


@on(FULL, LEAST)
def test_a_model_trains_with_no_compiler_and_each_call_is_counted(toy):
    with toy.activate(record=True) as act:
        trains_as_on_the_cpu("toy:1")
    assert {"convolution.default", "addmm.out", "copy_.default"} <= left_the_device(act)
    assert {call[1:] for call in places(act) if call[0] != "zero_.default"} == {
        ("cpu", "no-compiler")
    }
    assert (("zero_.default", "native", "no-compiler") in places(act)) == (toy.build == FULL)
    assert "since Triton has no driver for toy" in act.report()


@on(READABLE, ACME)
def test_with_a_compiler_it_stays_on_the_device(toy):
    with toy.activate(record=True) as act:
        trains_as_on_the_cpu(toy.name)
        assert (left_the_device(act), {call[1] for call in places(act)}) == (set(), {"vendored"})
        x = torch.ones(2, 2, dtype=torch.complex64)
        torch.testing.assert_close(x.to(toy.name).t().contiguous().cosh().cpu(), x.cosh())
    assert left_the_device(act) == {"cosh.default"}


@on(READABLE, ACME)
def test_calls_are_replayed_and_a_bad_index_raises(toy):
    with toy.activate() as act:
        x, table = torch.arange(4).to(toy.name), torch.randn(4, 3)
        for _ in range(4):
            assert torch.equal(table.to(toy.name)[x].neg().cpu(), -table)
        assert act._installation.replay_cache.compiled.replays
        with pytest.raises(IndexError, match="index 4 is out of range"):
            table.to(toy.name)[x + 1].cpu()


@on(READABLE, ACME)
def test_triton_launches_on_the_current_stream(toy):
    import triton

    with toy.activate(), toy.host.Stream() as side:
        handle = getattr(side, f"{toy.name}_stream")
        assert triton.runtime.driver.active.get_current_stream(0) == handle != 0


@on(FULL, ACME)
def test_autocast_a_gradient_scaler_and_checkpointing(toy):
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.LayerNorm(6)).to(toy.name)
    x, scaler, found = torch.randn(5, 6).to(toy.name), torch.amp.GradScaler(toy.name, 8.0), []
    with toy.activate():
        for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
            torch.manual_seed(0)
            with torch.autocast(toy.name, torch.bfloat16):
                y = run(x)
                assert (model[0](x).dtype, y.dtype) == (torch.bfloat16, torch.float32)
            model.zero_grad()
            scaler.scale(y[:, 0].sum()).backward()
            found.append(model[0].weight.grad.cpu())
        scaler.step(torch.optim.SGD(model.parameters(), 0.1))
    assert torch.equal(*found)
    assert torch.equal(model[0].weight.grad.cpu() * 8, found[0])


def test_an_unmodified_program_runs_with_neither_triton_nor_flaggems(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys; sys.modules.update(triton=None, flag_gems=None)\n"
        "import torch\n"
        "x = torch.ones(3, device=torch.accelerator.current_accelerator(), requires_grad=True)\n"
        "loader = torch.utils.data.DataLoader([2.0] * 3, 3, num_workers=1, pin_memory=True)\n"
        "(x * next(iter(loader)).to(x.device, non_blocking=True)).sum().backward()\n"
        "print(x.grad)\n"
    )
    options = "--report", "--usage", "usage.json", "--", "python", "train.py"
    ran = flagreg("run", manifest(tmp_path, LEAST), *options, cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, "tensor([2., 2., 2.], device='toy:0')\n"), ran.stderr
    assert "install a Triton driver for the device" in ran.stderr
    calls = json.loads((tmp_path / "usage.json").read_text())["calls"]
    assert {call["where"] for call in calls} == {"host"}


@on_simulated_gpu(SIMULATED)
def test_recurrent_layers_run_where_the_simulator_stands_for_a_gpu(target):
    x, layers = torch.randn(3, 2, 4), nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4)])
    expected = [layer(x)[0] for layer in layers]
    with target.activate():
        found = [layer(*target.put(x))[0] for layer in layers.to(target.device)]
        sum(found).sum().backward()
    torch.testing.assert_close([each.cpu() for each in found], expected)
