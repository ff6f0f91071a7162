"""The portable kernels give the CPU's results on the device, under every model of a defect."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, left_the_device

from flagreg.compat import triton_hooks, triton_ir
from flagreg.rules.check import check
from flagreg.sim.simulator import DEFECTS

DEVICE = "flagos"
NAN = float("nan")
ROWS = torch.tensor([2, 0, -1, 2])


def with_nan(x):
    return x.masked_fill(x.detach() > 1.5, NAN)


def pictures(x):
    return x.view(2, 2, 3, 5).contiguous(memory_format=torch.channels_last)


CASES = {
    "NaN is kept": lambda x: torch.stack([with_nan(x).relu(), with_nan(x).clamp(-1, 1)]).amax(-1),
    "exact multiples": lambda x: (
        (x.detach() * 9).round() * 0.75 % 0.75 + x.fmod(0.3) + x.detach() // 0.4
    ),
    "expanded": lambda x: torch.cat([x[:1].expand(3, 4, 5), x.half()]).asinh(),
    "extremes": lambda x: x.max(1).values.cumsum(-1) + x.argmin(1) + x.transpose(0, 2).var(1).T,
    "sort": lambda x: x.round().sort(dim=0, stable=True).indices * x.topk(4, 1).values,
    "index": lambda x: x[:, ROWS.to(x.device)].index_put((ROWS.to(x.device),), x[0], True),
    "mask": lambda x: x[x.detach() > 0],
    "embedding": lambda x: F.embedding(torch.tensor([[1, 1, 2]]).to(x.device), x[0], padding_idx=2),
    "loss": lambda x: F.cross_entropy(x[0], torch.tensor([1, -100, 4, 0]).to(x.device)),
    "convolution": lambda x: F.conv2d(
        pictures(x), x.view(-1)[:36].view(6, 1, 2, 3), x.view(-1)[:6], (2, 1), 1, (1, 2), 2
    ),
    "transposed": lambda x: F.conv_transpose1d(x, x.view(4, 3, 5), None, 3, 1, 2),
    "pooling": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True),
    "resampling": lambda x: F.adaptive_avg_pool2d(
        F.interpolate(F.pad(pictures(x), (2, 1, 0, 1), "reflect"), (5, 7), mode="bicubic"), 3
    ),
    "counts": lambda x: x.sum() * torch.histc(x.detach().mul(2).round(), 5, -2, 2),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore")
def test_a_call_and_its_gradient_stay_on_the_device(repair, name):
    def run(device):
        x = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(1))
        x = x.to(device).requires_grad_()
        result = CASES[name](x)
        result.backward(torch.ones(result.shape).to(device))
        return result, x.grad

    act = repair(defects=DEFECTS)
    ours, right = run(DEVICE), run("cpu")
    torch.testing.assert_close(
        ours, right, check_device=False, equal_nan=True, atol=1e-4, rtol=1e-3
    )
    host = [call for call in act.usage()["calls"] if call["where"] == "host"]
    assert host == []


@pytest.mark.filterwarnings("ignore")
def test_the_variance_of_nothing_is_nan_under_any_correction(repair):
    act = repair()
    for correction in (-1, 0, 1):
        assert torch.empty(2, 0).to(DEVICE).var(1, correction=correction).cpu().isnan().all()
    assert not left_the_device(act)


def test_relus_gradient_passes_at_nan_and_is_promoted(repair):
    act = repair()
    grad, x = torch.full((3,), 2.0).half(), torch.tensor([-1.0, torch.nan, 1.0])
    found = torch.ops.aten.threshold_backward(grad.to(DEVICE), x.to(DEVICE), 0)
    assert (found.tolist(), found.dtype) == ([0, 2, 2], torch.float32)
    assert not left_the_device(act)


def test_the_indices_of_a_mask_are_laid_out_as_the_cpus(repair):
    repair(
        '[[exclude]]\nops = ["nonzero"]\ninstead = [{ kernel = "portable" }]\nreason = "A test."'
    )
    mask = torch.rand(3, 5) > 0.3
    found = mask.to(DEVICE).nonzero()
    assert found.stride() == mask.nonzero().stride()
    assert torch.equal(found.cpu(), mask.nonzero())


def test_a_pooling_window_of_only_padding_has_the_cpus_index(repair):
    repair()
    x, options = torch.randn(1, 2, 3, 1, 5), ((3, 2, 3), 2, 1, (1, 2, 1))
    ours = F.max_pool3d(x.to(DEVICE), *options, return_indices=True)
    expected = F.max_pool3d(x, *options, return_indices=True)
    torch.testing.assert_close(ours, expected, check_device=False)
    x, options = torch.ones(1, 2, 1, 1), ((3, 2), (2, 1), 1, (1, 2), True, True)
    ours, expected = F.max_pool2d(x.to(DEVICE), *options), F.max_pool2d(x, *options)
    torch.testing.assert_close(ours, expected, check_device=False)


def test_integers_are_counted_into_bins_on_the_device(repair):
    act = repair(defects=DEFECTS)
    for dtype in (torch.int32, torch.int64):
        counts = torch.histc(torch.tensor([0, 3, 3, 1, 9], dtype=dtype).to(DEVICE), 4, 0, 3)
        assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], dtype)
    assert not left_the_device(act)


def test_a_grid_keeps_to_the_manifests_limit(repair):
    act = repair("[device]\ngrid-limits = [2, 1, 1]")
    x = torch.randn(5, 20_000)
    torch.testing.assert_close(x.to(DEVICE).relu().amax(0).cpu(), x.relu().amax(0))
    assert not left_the_device(act)


def test_random_draws_follow_the_seed_and_advance_the_generator(repair):
    act = repair(defects=DEFECTS)
    torch.manual_seed(3)
    first, second = (torch.randn(4000, device=DEVICE).cpu() for _ in range(2))
    torch.manual_seed(3)
    assert first.equal(torch.randn(4000, device=DEVICE).cpu())
    assert abs(torch.corrcoef(torch.stack([first, second]))[0, 1]) < 0.06
    assert abs(first.mean()) < 0.06 > abs(first.std() - 1)
    assert not left_the_device(act)


@pytest.mark.parametrize("p", [0.3, 0.99999])  # the second's scale does not fit in float16
def test_dropout_scales_in_float32(repair, p):
    act, x = repair(), torch.rand(500).div(4).half()
    result, mask = (each.cpu() for each in torch.native_dropout(x.to(DEVICE), p, True))
    assert abs(mask.float().mean() - (1 - p)) < 0.1
    assert result.equal((x.float() * mask * (1 / (1 - p))).half())
    assert not left_the_device(act)


@pytest.mark.filterwarnings("error")
def test_addmv_with_no_rows_is_the_cpus(repair):
    repair()
    operands = torch.ones(1), torch.ones(0, 3), torch.ones(3)
    ours = torch.addmv(*(each.to(DEVICE) for each in operands))
    assert ours.shape == torch.addmv(*operands).shape


def test_the_manifest_lists_the_overloads_that_the_package_has(portable):
    kernels = check(ROOT / "configs" / "gcu300.toml").manifest.aten_kernels
    assert len(kernels) > 1
    for text in {kernel.spec.entry for kernel in kernels}:
        entry = portable(*text.removeprefix("portable").split(":"))
        listed = [op for kernel in kernels if kernel.spec.entry == text for op in kernel.spec.ops]
        assert len(listed) == 1 if callable(entry) else sorted(listed) == sorted(entry)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(5, 3),
        lambda: torch.nn.GRU(5, 3, bias=False),
        lambda: torch.nn.BatchNorm1d(4).eval(),
    ],
)
def test_a_layers_gradients_are_the_cpus(repair, layer):
    act, model, x = repair(), layer(), torch.randn(2, 4, 5)

    def gradients(model, x):
        return torch.autograd.grad(model(x)[0].square().sum(), [x, *model.parameters()])

    right = gradients(model, x.clone().requires_grad_())
    ours = gradients(model.to(DEVICE), x.to(DEVICE).requires_grad_())
    torch.testing.assert_close(ours, right, check_device=False)
    assert not left_the_device(act)


def test_norms_train_in_bfloat16(repair):
    act, nn = repair(), torch.nn
    norms = nn.BatchNorm1d(4), nn.LayerNorm(5), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)
    x, grad = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).bfloat16()
    for norm in norms:
        wide, ours = x.float().requires_grad_(), x.to(DEVICE).requires_grad_()
        (right,) = torch.autograd.grad(norm(wide), wide, grad.float())
        norm.bfloat16().to(DEVICE)(ours).backward(grad.to(DEVICE))
        torch.testing.assert_close(ours.grad.cpu().float(), right, atol=0.05, rtol=0.02)
    assert not left_the_device(act)


def test_the_halves_of_an_int64_are_not_taken_for_neighbours(repair, portable):
    """The compiler would store four low halves side by side. The interpreter cannot show that."""
    launches = []
    repair()
    with triton_hooks.before_each_launch(lambda m: launches.append(m.get())):
        portable(".templates", "copy")(torch.empty(1024, dtype=torch.int64, device=DEVICE), 7)
    (launch,) = launches
    ptx = triton_ir.compile_for("sm90", launch["function"], launch["arguments"], {}).asm["ptx"]
    assert set(re.findall(r"st\.global[\w.]*", ptx)) == {"st.global.b32"}


def test_an_out_whose_size_depends_on_values_is_resized(repair):
    repair()
    x, mask = torch.randn(5, 3), torch.tensor([True, False, True, False, False])
    out = torch.empty(26, 2, device=DEVICE)
    torch.ops.aten.index.Tensor_out(x.to(DEVICE), [mask.to(DEVICE)], out=out)
    assert torch.equal(out.cpu(), x[mask])


def test_a_resized_out_of_indices_is_contiguous(repair):
    repair()
    out = torch.empty(0, dtype=torch.int64, device=DEVICE)
    assert torch.nonzero_static(torch.ones(5, 5).to(DEVICE), size=10, out=out).stride() == (2, 1)


def test_a_copy_between_views_of_one_storage_stays_on_the_device(agree):
    def shifted(x):
        x[:, :2] = x[:, 3:]
        return x

    for _ in range(3):  # the later ones are replayed
        agree(shifted, torch.randn(4, 5))
        agree(lambda x: F.pad(x, (2, 1, 1, 3), "circular"), torch.randn(2, 3, 4), gradients=True)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_of_no_rows_has_zero_gradients_on_the_device(agree, norm):
    agree(lambda x, weight: norm(x, [5], weight), torch.randn(0, 5), torch.randn(5), gradients=True)
