"""What mixed-precision training asks of a device, and the less common dtypes."""

import copy

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import exclude

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_has_cudas_policy(simulator, low):
    wide = torch.rand(4, 4).to("flagos")
    half, double = wide.to(low), wide.double()
    with torch.autocast("flagos", low):
        lowered = [wide @ wide, F.linear(wide, half), half.addcmul(half, half), half.relu()]
        lowered += [torch.einsum("ij,jk", wide, wide), half.softmax(0, dtype=low)]
        raised = [half.softmax(0), half.sum(), half**2, 2**half, F.layer_norm(half, [4])]
        raised += [half.addcmul(half, wide), F.mse_loss(half, half), wide.cpu() @ wide.cpu()]
        assert ((double @ double).dtype, wide.int().sum().dtype) == (torch.float64, torch.int64)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(wide, wide)
    assert [each.dtype for each in lowered] == [low] * len(lowered)
    assert [each.dtype for each in raised] == [torch.float32] * len(raised)


def test_a_scaler_skips_a_step_that_overflows(simulator):
    weight = torch.ones(2, 2).to("flagos").requires_grad_()
    optimiser, scaler = torch.optim.SGD([weight], lr=0.25), torch.GradScaler("flagos", 2.0**14)
    for expected in (1, 0):
        optimiser.zero_grad()
        with torch.autocast("flagos", torch.float16):
            loss = (torch.full((2, 2), 2.0, device="flagos") @ weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([[expected] * 2] * 2, 2**13)


@pytest.mark.long
def test_bert_trains_in_mixed_precision(activate):
    transformers = pytest.importorskip("transformers")
    act = activate(exclude("native_layer_norm_backward"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=32, num_hidden_layers=1, max_position_embeddings=8, **sizes
    )
    model, ids = transformers.BertForMaskedLM(config).eval(), torch.randint(32, (2, 4))
    twin = copy.deepcopy(model).to("flagos")
    twin.tie_weights()
    model(ids, labels=ids).loss.backward()
    with torch.autocast("flagos", torch.bfloat16):
        output = twin(ids.to("flagos"), labels=ids.to("flagos"))
    output.loss.backward()
    assert (output.logits.dtype, output.loss.dtype) == (torch.bfloat16, torch.float32)
    ours, exact = (torch.cat([p.grad.cpu().ravel() for p in m.parameters()]) for m in (twin, model))
    assert 0 < (ours - exact).norm() < 0.03 * exact.norm()
    assert act.stats()["mm.default"]["kernel"]


def test_pinned_memory(simulator):
    x = torch.arange(6.0).view(2, 3).T
    loader = torch.utils.data.DataLoader(x, batch_size=3, pin_memory=True)
    pinned = [x.pin_memory(), *loader, torch.tensor(x.tolist(), pin_memory=True)]
    pinned.append(x.pin_memory().to("flagos", non_blocking=True).to("cpu", non_blocking=True))
    assert all(each.is_pinned() and torch.equal(each, x) for each in pinned)
    assert pinned[0].pin_memory() is pinned[0]
    assert torch.empty(2, pin_memory=True)[1:].is_pinned()
    assert torch.zeros(2, pin_memory=True).is_pinned()
    assert not any(each.is_pinned() for each in (x, pinned[0].clone(), x.to("flagos")))


def test_a_tensor_subclass_can_still_be_built_on_the_cpu(simulator):
    class Own(torch.Tensor):
        pass

    made = [Own(2), Own([1, 2]), Own(torch.ones(2))]
    assert [(type(each), len(each)) for each in made] == [(Own, 2)] * 3


def test_torch_accelerator(activate):
    activate()
    accelerator = torch.accelerator
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("flagos", 2)
    accelerator.set_device_index(1)
    with accelerator.device_index(0):
        assert accelerator.current_device_index() == 0
    assert torch.empty(1, device="flagos").device.index == 1
    with pytest.raises(RuntimeError, match="2 devices"):
        accelerator.set_device_index(2)
    default, side = accelerator.current_stream(), torch.flagos.Stream()
    accelerator.set_stream(side)
    assert torch.flagos.current_stream() is side
    accelerator.set_stream(default)
    with side:
        assert accelerator.current_stream() is side
    assert accelerator.current_stream() is default
    default.synchronize()
    accelerator.synchronize()
    accelerator.empty_cache()
    graph = torch.flagos.graph(torch.flagos.CUDAGraph())
    with pytest.raises(RuntimeError, match="not permitted"), graph:
        accelerator.synchronize()


@pytest.mark.parametrize(
    "dtype", [torch.complex64, torch.complex128, torch.int8, torch.uint8, torch.int16, *FLOAT8]
)
def test_a_dtype_is_allocated_copied_and_falls_back(simulator, dtype):
    x = torch.arange(6.0).view(2, 3).to(dtype)
    y = torch.empty(3, 2, dtype=dtype, device="flagos").copy_(x.to("flagos").T)
    result = torch.cat([y, y]).to(torch.complex128)
    assert result.tolist() == [[0, 3], [1, 4], [2, 5]] * 2


@triton.jit
def _convert(source, target, N: tl.constexpr, ROUNDING: tl.constexpr = None):
    lanes = tl.arange(0, N)
    tl.store(target + lanes, tl.load(source + lanes).to(target.dtype.element_ty, ROUNDING))


def converted(x, dtype, rounding=None):
    out = torch.empty(len(x), dtype=dtype, device="flagos")
    _convert[(1,)](x.to("flagos"), out, len(x), rounding)
    return out.cpu().float()


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_conversions_round_to_even_and_saturate(simulator, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    same = {"rtol": 0, "atol": 0, "equal_nan": True}
    for wide in (torch.float32, torch.bfloat16):
        torch.testing.assert_close(converted(every, wide), every.float(), **same)
    ordered = every.float().nan_to_num(0, 0, 0).sort().values
    ties = (ordered + ordered.roll(1)) / 2
    torch.testing.assert_close(converted(ties, dtype), ties.to(dtype).float(), **same)
    most = torch.finfo(dtype).max
    assert converted(torch.tensor([1e9, -1e9]), dtype).tolist() == [most, -most]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_rounding_towards_zero(simulator, dtype):
    below = 2 - torch.finfo(dtype).eps
    x = torch.tensor([1.99999, -1.99999, 1, 0])
    assert converted(x, dtype, "rtz").tolist() == [below, -below, 1, 0]
