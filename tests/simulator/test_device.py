"""The simulated device behaves like a device."""

import copy
import io
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import forked
from torch import nn

import flagreg


def test_it_has_two_devices(simulator):
    assert torch.zeros(1, device="flagos:1").device.index == 1
    with simulator.device(1):
        assert torch.empty(1, device="flagos").device.index == 1
    with pytest.raises(RuntimeError, match="there are 2 devices"):
        torch.empty(1, device="flagos:2")


def test_views_share_memory(activate):
    activate()
    x = torch.arange(6.0).to("flagos")
    x.view(2, 3).T[1].mul_(10)
    x[5:] = 7
    assert x.tolist() == [0, 10, 2, 3, 40, 7]
    assert "flagos:0" in repr(x)


def test_lazy_conjugates_and_negations(simulator):
    z = torch.tensor([1 + 2j]).to("flagos").conj()
    assert (z.clone().item(), z.imag.clone().item()) == (1 - 2j, -2)


def test_its_host_counts_integers_into_bins_as_a_gpu_does(simulator):
    counts = torch.histc(torch.tensor([0, 3, 3, 1, 9], dtype=torch.int32).to("flagos"), 4, 0, 3)
    assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], torch.int32)


def test_its_host_fills_an_out_whose_batches_are_permuted(simulator):
    x = torch.randn(2, 3, 4, 10, 5)
    out = torch.empty(x.shape, device="flagos", memory_format=torch.channels_last_3d)
    assert torch.tril(x.to("flagos"), out=out) is out
    assert torch.equal(out.cpu(), x.tril())


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("clone", [copy.deepcopy, saved, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_device_values_and_sharing(activate, clone):
    activate()
    x = torch.arange(3.0).to("flagos:1")
    whole, tail, empty = clone([x, x[1:], torch.empty(0, device="flagos")])
    whole.add_(1)
    assert (whole.device, whole.tolist(), x.tolist()) == (x.device, [1, 2, 3], [0, 1, 2])
    assert (tail.shape, empty.shape) == ((2,), (0,))
    if clone in (copy.deepcopy, saved):
        assert tail.tolist() == [2, 3]


def test_a_module_can_be_copied_and_trained(convolution, activate):
    activate()
    models = [nn.Sequential(nn.ConvTranspose2d(1, 2, 2), nn.Flatten(), nn.Linear(18, 1))]
    models.append(copy.deepcopy(copy.deepcopy(models[0]).to("flagos:1")))
    x = torch.randn(3, 1, 2, 2)
    for model, device in zip(models, ("cpu", "flagos:1"), strict=True):
        optimizer = torch.optim.Adam(model.parameters())
        model(x.to(device)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(*(m.state_dict() for m in models), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(activate, dtype):
    act, x = activate('[provider]\non-error = "raise"'), torch.randn(8, 16).to(dtype)
    for function in (lambda x: x * x + x, lambda x: x @ x.T, F.gelu, lambda x: x.softmax(1)):
        torch.testing.assert_close(
            function(x.to("flagos")).cpu(), function(x), atol=2e-2, rtol=2e-2
        )
    assert act.stats()["mm.default"]["kernel"] == 1


@pytest.mark.long
@pytest.mark.parametrize(("name", "mm"), [("sm90", "hopper"), ("gfx950", "flag_gems")])
@forked
def test_other_vendors_kernels_run_and_leave_no_cache(tmp_path, name, mm):
    os.environ |= {"HOME": str(tmp_path), "FLAGGEMS_CACHE_DIR": f"{tmp_path}/cache", "PATH": ""}
    os.environ["FLAGGEMS_DB_URL"] = f"sqlite:///{tmp_path}/tuning.db"
    act = flagreg.activate(name, simulate=True, record=True, strict=True)
    torch.manual_seed(0)
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 5e-2)):
        model = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.LayerNorm(8), nn.Softmax(0)).to(dtype)
        twin, x = copy.deepcopy(model).to("flagos"), torch.randn(8, 16, dtype=dtype)
        model(x).square().sum().backward()
        twin(x.to("flagos")).square().sum().backward()
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=tolerance, rtol=tolerance)
    assert not any("fallback" in calls for calls in act.stats().values())
    assert f"kernel {mm}.ops.mm:mm" in act.report()
    assert "simulator" in act.report()
    assert list(Path(tmp_path).iterdir()) == []


def test_a_process_has_one_vendor(simulator):
    with pytest.raises(flagreg.ActivationError, match="use another process"):
        flagreg.activate("sm90", simulate=True, strict=True)


@forked
def test_it_explains_a_taken_backend():
    torch.utils.rename_privateuse1_backend("npu")
    with pytest.raises(flagreg.ActivationError, match="belongs to `npu`"):
        flagreg.activate("gcu300", simulate=True, strict=True)
