"""Seeded calls in many layouts give the CPU's results on the portable templates alone."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import left_the_device
from templating import DEFECTS, DEVICE, PORTABLE, both, on_both, strided, with_gradients

SMALL_TILES = """
[device.tiles]
product = [{ block = [16, 16, 16] }]
rows = [{ block = [32] }]
"""


def test_pointwise_copies_and_sums_of_any_rank_and_layout(repair):
    act, rng = repair(PORTABLE, defects=DEFECTS), random.Random(0)
    for _ in range(16):
        shape = [rng.choice([1, 2, 3, 16]) for _ in range(rng.randrange(4))]
        shape += [2] * rng.choice([0, 4])
        x, y = strided(rng, *shape), strided(rng, *shape[rng.randrange(2) :])
        dims = [dim for dim in range(len(shape)) if rng.random() < 0.5]
        both(
            lambda x, y, dims=dims: (x.add(y, alpha=3), x.contiguous(), x.mean(dims)),
            *(x, y),
            atol=1e-5,
            rtol=1e-5,
        )
    assert not left_the_device(act)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_products_in_any_layout(repair, dtype):
    act, rng = repair(PORTABLE + SMALL_TILES, defects=DEFECTS), random.Random(1)
    for _ in range(10):
        batch, (m, k, n) = rng.choice([1, 2]), rng.choices([1, 5, 16, 24], k=3)
        shapes = (batch, m, n)[rng.randrange(4) :], (batch, m, k), (batch, k, n)
        bias, left, right = (strided(rng, *shape, dtype=dtype) for shape in shapes)
        factors = {"beta": rng.choice([1, 0, 0.5]), "alpha": rng.choice([1, 1, -2])}
        exact = torch.baddbmm(*(x[0].double() for x in (bias, left, right)), **factors)
        ours = torch.baddbmm(bias[1], left[1], right[1], **factors)
        torch.testing.assert_close(ours.cpu(), exact.to(dtype))
    assert not left_the_device(act)


def test_a_product_is_one_launch_into_its_result(repair, launched):
    repair(PORTABLE)
    x, weight, bias = (torch.randn(s).bfloat16().to(DEVICE) for s in ((40, 24), (48, 24), (48,)))
    result = F.linear(x, weight, bias)
    (launch,) = launched
    pointers = [launch[name].data_ptr() for name in ("out", "left", "right", "bias")]
    assert pointers == [each.data_ptr() for each in (result, x, weight, bias)]


def test_few_rows_divide_a_long_depth_and_add_the_bias_once(repair, launched):
    repair(PORTABLE + SMALL_TILES)
    operands = on_both(torch.randn(7), torch.randn(3, 700), torch.randn(700, 7))
    both(lambda *x: torch.addmm(*x, beta=2, alpha=0.5), *operands, atol=1e-4, rtol=1e-4)
    assert launched[0]["parts"] > 1


def test_odd_rows_of_a_large_product_are_read_with_wide_loads(repair, launched):
    repair(PORTABLE)
    left, right = torch.randn(257, 35).bfloat16(), torch.randn(259, 35).bfloat16()
    ours = left.to(DEVICE) @ right.to(DEVICE).T
    torch.testing.assert_close(ours.cpu(), (left.double() @ right.double().T).bfloat16())
    assert (launched[-1]["LEFT_DEPTH_RUN"], launched[-1]["RIGHT_DEPTH_RUN"]) == (8, 8)


def test_a_factor_of_zero_hides_nan_and_other_dtypes_are_exact(repair):
    repair(PORTABLE)
    nan, x = torch.full((3, 3), torch.nan), torch.randn(3, 3)
    both(lambda nan, x: torch.addmm(nan, x, x, beta=0), *on_both(nan, x))
    assert torch.addmm(x.to(DEVICE), nan.to(DEVICE), x.to(DEVICE), alpha=0).cpu().equal(x)
    both(lambda x: torch.addmm(x, x, x, alpha=3), *on_both((x * 9).int()))
    both(lambda x: (x[0] @ x[1], x @ x[0], x[:, :0] @ x[:0]), *on_both(x))


def test_a_product_follows_the_tf32_setting(repair, launched):
    repair(PORTABLE)
    x = torch.randn(4, 4).to(DEVICE)
    try:
        for precision in ("highest", "high", "highest") * 2:
            torch.set_float32_matmul_precision(precision)
            x @ x
            assert launched[-1]["TF32"] == (precision == "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_half_operands_can_give_a_float32_result(repair):
    act, x = repair(), torch.randn(2, 9, 9).half() * 200
    exact, ours, out = x.float() @ x.float(), x.to(DEVICE), torch.empty(0, device=DEVICE)
    torch.mm(ours[0], ours[0], out_dtype=torch.float32, out=out)
    added = torch.baddbmm(ours, ours, ours, out_dtype=torch.float32, beta=2)
    torch.testing.assert_close(
        [out.cpu(), added.cpu()], [exact[0], exact + 2 * x], atol=0.1, rtol=0
    )
    assert not left_the_device(act)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_grouped_products_and_their_gradients(repair, launched, dtype):
    act = repair(SMALL_TILES, defects=DEFECTS)
    ends = torch.tensor([3, 3, 36, 40], dtype=torch.int32)

    def step(rows, experts, ends, grad):
        rows, experts = rows.clone().requires_grad_(), experts.clone().requires_grad_()
        result = torch._grouped_mm(rows, experts.mT, ends)
        turned = torch._grouped_mm(experts.detach(), rows.detach().T, ends)
        return result, turned, torch.autograd.grad(result, (rows, experts), grad)

    rows, experts, grad = (torch.randn(s).to(dtype) for s in ((40, 24), (4, 8, 24), (40, 8)))
    both(step, *on_both(rows, experts, ends, grad), atol=2e-2, rtol=2e-2)
    ragged = [each["RAGGED"] for each in launched if each["name"] == "product"]
    assert sorted(ragged) == ["depth", "rows", "rows", "rows"]
    assert not left_the_device(act)


def test_grouped_products_stay_inside_their_operands_whatever_the_offsets(repair, portable):
    repair(SMALL_TILES)
    rows, experts = torch.ones(16, 8).to(DEVICE), torch.ones(2, 8, 8).to(DEVICE)
    for ends, sums in {(4, 10): [8] * 10 + [0] * 6, (-5, 2**30): [8] * 16}.items():
        offsets = torch.tensor(ends, dtype=torch.int32).to(DEVICE)
        found = portable(".products", "grouped")(rows, experts, offsets, None, None)
        assert found.cpu()[:, 0].tolist() == sums


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_over_several_blocks(repair, softmax):
    act, x = repair(PORTABLE + SMALL_TILES, defects=DEFECTS), torch.randn(4, 70) * 9 + 500
    x[0, :40], x[1], x[2, 50] = -torch.inf, -torch.inf, torch.nan
    for dim in (1, 0):
        both(with_gradients(lambda x, d=dim: softmax(x, d)), *on_both(torch.randn(4, 70), x))
    assert not left_the_device(act)


def test_layer_norm_keeps_its_digits_under_a_large_mean(repair):
    act = repair(PORTABLE + SMALL_TILES, defects=DEFECTS)
    grad, x, weight, bias = *torch.randn(2, 5, 3, 25), *torch.randn(2, 3, 25)
    step = with_gradients(lambda x, *affine: F.layer_norm(x, (3, 25), *affine))
    for operands in ((grad, x + 1000, weight, bias), (grad, x.mT.contiguous().mT)):
        exact, ours = step(*(x.double() for x in operands)), step(*(x.to(DEVICE) for x in operands))
        torch.testing.assert_close(
            ours, exact, atol=2e-3, rtol=0, check_device=False, check_dtype=False
        )
    assert not left_the_device(act)


def test_activations_and_their_gradients(repair):
    act = repair(PORTABLE, defects=DEFECTS)
    operands = on_both(torch.randn(200), torch.linspace(-30, 30, 200))
    for activation in (F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")):
        both(with_gradients(activation), *operands)
    assert not left_the_device(act)


def test_a_row_that_many_indices_name_is_added_in_chunks(repair):
    act = repair(PORTABLE, defects=DEFECTS)
    index = torch.cat([torch.full((150,), 2), torch.randint(6, (50,))])[torch.randperm(200)]
    for shape in ((7,), (7, 5), (7, 2, 3)):
        table, values = (
            torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
            torch.randn(200, *shape[1:]),
        )
        both(
            lambda t, i, v: t.index_add(0, i, v), *on_both(table, index, values), atol=1e-4, rtol=0
        )
    assert not left_the_device(act)


def test_an_optimiser_takes_all_its_aligned_tensors_in_one_launch(repair, launched):
    act = repair(defects=DEFECTS)
    shapes = [(4, 8)] * 9 + [(3,), (), (2, 3, 4, 5)]

    def train(*tensors):
        weights, grads = [x.clone().requires_grad_() for x in tensors[::2]], tensors[1::2]
        optimiser = torch.optim.AdamW(weights, lr=0.1, foreach=True)
        for _ in range(2):
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.clone()
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimiser.step()
        return weights, norm

    both(train, *on_both(*(torch.randn(shape) for shape in shapes for _ in range(2))))
    assert [each["name"] for each in launched].count("each_lerp") == 2
    assert not left_the_device(act)


def test_lists_whose_tensors_depend_on_each_other_are_updated_in_turn(repair):
    repair()

    def add(x, y):
        x, y = x.clone(), y.clone()
        torch._foreach_add_([x, y, x], [y, x, y])
        return x, y

    def add_the_tail_of_the_first(x):
        x = x.clone()
        torch._foreach_add_([x[:4096], x[-2048:]], [x[4096:8192], x[2048:4096]])
        return x

    both(add, *on_both(torch.randn(3), torch.randn(3)))
    both(add_the_tail_of_the_first, *on_both(torch.randn(10240)))
    x = torch.ones(8).to(DEVICE)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch._foreach_add_([x[:6]], [x[2:]])


def test_a_range_starts_at_its_start_whatever_its_step(repair):
    repair(PORTABLE)
    assert torch.arange(1, 3, 1e39, device=DEVICE).tolist() == [1]


def test_a_tile_that_its_template_cannot_take_is_named(repair):
    repair(PORTABLE + "[device.tiles]\nproduct = [{ block = [16, 16] }]")
    x = torch.ones(2, 2).to(DEVICE)
    with pytest.raises(ValueError, match=r"`device.tiles.product`, a `block` has 3 sizes"):
        x @ x


def test_a_last_wave_of_few_tiles_becomes_a_product_of_its_own(
    repair, launched, monkeypatch, portable
):
    repair(PORTABLE + SMALL_TILES)
    monkeypatch.setitem(portable(".templates", "matmul").__globals__, "cores", lambda device: 4)
    operands = on_both(torch.randn(75, 9), torch.randn(75, 1500), torch.randn(1500, 9))
    both(torch.addmm, *operands, atol=2e-4, rtol=1e-4)
    rows = [each["rows"] for each in launched if each["name"] == "product"]
    assert rows == [64, 11]


@pytest.mark.parametrize("seed", range(3))
def test_convolutions_of_any_geometry_and_their_gradients(repair, seed):
    act, rng = repair(PORTABLE, defects=DEFECTS), random.Random(seed)
    for groups, channels, filters in ((1, 3, 5), (2, 2, 3), (4, 1, 1), (3, 1, 2)):
        rank, transposed = rng.choice([1, 2, 3]), rng.random() < 0.4
        dtype = rng.choice([torch.float32, torch.bfloat16])
        taps, strides, gaps = (rng.choices([1, 2, 3][: 5 - rank], k=rank) for _ in range(3))
        padding = [rng.randrange(min(n, 2)) for n in taps]
        extra = [rng.randrange(n) * transposed for n in strides]
        shape = (groups * channels, filters) if transposed else (groups * filters, channels)
        shapes = (2, groups * channels, *[8, 7, 5][:rank]), (*shape, *taps), (groups * filters,)
        operands = [strided(rng, *each, dtype=dtype) for each in shapes]
        options = strides, padding, gaps, transposed, extra, groups
        step = with_gradients(lambda *x, options=options: torch.convolution(*x, *options))
        exact = [x.double() for x, _ in operands]
        grad = torch.randn(torch.convolution(*exact, *options).shape).to(dtype)
        torch.testing.assert_close(
            step(grad.to(DEVICE), *(x for _, x in operands)),
            step(grad.double(), *exact),
            atol=1e-4,
            rtol=torch.finfo(dtype).eps + 1e-5,
            check_device=False,
            check_dtype=False,
        )
    assert not left_the_device(act)


def test_weight_norm_in_half_precision(repair):
    act = repair(PORTABLE, defects=DEFECTS)
    grad, v, gain = (torch.randn(shape).bfloat16() for shape in ((4, 3, 5), (4, 3, 5), (1, 1, 5)))
    step = with_gradients(lambda v, gain: torch._weight_norm(v, gain, 2))
    both(step, *on_both(grad, v, gain), atol=0.02, rtol=0.02)
    assert not left_the_device(act)


def test_group_norm_in_either_format(repair):
    act = repair(PORTABLE, defects=DEFECTS)
    grad, x, weight, bias = *torch.randn(2, 2, 6, 3, 5), *torch.randn(2, 6)
    step = with_gradients(lambda x, *affine: F.group_norm(x, 2, *affine))
    for operands in ((x + 9, weight, bias), (x.to(memory_format=torch.channels_last),)):
        both(step, *on_both(grad, *operands), atol=1e-4, rtol=1e-4)
    assert not left_the_device(act)


@pytest.mark.parametrize("seed", range(2))
def test_batch_norm_in_any_layout_updates_its_statistics(repair, seed):
    act, rng = repair(PORTABLE, defects=DEFECTS), random.Random(seed)

    def step(grad, x, weight, bias, *running):
        running, affine = [each.clone() for each in running], (weight, bias)[: 2 * seed]
        norm = with_gradients(lambda x, *own: F.batch_norm(x, *running, *own, training=True))
        return norm(grad, x + 20, *affine), running

    for shape in ((6, 3), (2, 3, 5), (2, 3, 4, 2), (2, 3, 2, 3, 2)):
        operands = strided(rng, *shape), strided(rng, *shape), *on_both(*torch.rand(4, 3))
        both(step, *operands, atol=1e-3, rtol=1e-3)
    assert not left_the_device(act)


@pytest.mark.parametrize("seed", range(3))
def test_max_pooling_of_any_geometry_and_its_gradient(repair, seed):
    act, rng = repair(defects=DEFECTS), random.Random(seed)
    for pool, rank in ((F.max_pool1d, 1), (F.max_pool2d, 2), (F.max_pool2d, 2), (F.max_pool3d, 3)):
        taps, strides, gaps = (rng.choices([1, 2, 3][: 5 - rank], k=rank) for _ in range(3))
        options = taps, strides, [rng.randrange(n // 2 + 1) for n in taps], gaps, rng.random() < 0.5
        x = torch.randn(2, *[9, 8, 5][:rank], 3).round().movedim(-1, 1)  # with ties
        x[x == 2], x[x < 0] = torch.nan, -torch.inf
        x = rng.choice([x, x.contiguous(), x[0]])
        step = with_gradients(lambda x, pool=pool, options=options: pool(x, *options))
        # In three dimensions, the CPU's channels-last kernel misplaces a maximum of -inf.
        both(step, *on_both(torch.randn(pool(x, *options).shape)), (x.contiguous(), x.to(DEVICE)))
    assert not left_the_device(act)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_labels_of_a_narrow_signed_dtype_are_refused(repair, dtype):
    repair()
    scores, labels = torch.ones(2, 3).to(DEVICE), torch.ones(2, dtype=dtype).to(DEVICE)
    with pytest.raises(RuntimeError, match="Long"):
        F.nll_loss(scores, labels)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("groups", "taps", "stride", "kernels"),
    [
        (1, 1, 1, {"product"}),
        (1, 3, 1, {"convolve", "correlate"}),
        (8, 7, 1, {"depthwise", "depthwise_weight"}),
        (8, 3, 2, {"depthwise", "depthwise_weight"}),
    ],
)
def test_a_convolution_writes_its_own_format(
    repair, launched, format, groups, taps, stride, kernels
):
    act = repair(PORTABLE, defects=DEFECTS)
    x, weight = (
        torch.randn(2, 8, 11, 4).to(memory_format=format),
        torch.randn(8, 8 // groups, taps, taps),
    )
    step = with_gradients(lambda x, w: F.conv2d(x, w, None, stride, taps // 2, 1, groups))
    grad = torch.randn_like(F.conv2d(x, weight, None, stride, taps // 2, 1, groups))
    result, (of_x, _) = both(step, *on_both(grad, x, weight), atol=1e-4, rtol=1e-4)
    assert result.is_contiguous(memory_format=format)
    assert of_x.is_contiguous(memory_format=format)
    assert kernels <= {each["name"] for each in launched}
    copied = {each["x0"].data_ptr() for each in launched if each["name"] == "gather"}
    assert copied.isdisjoint({result.data_ptr(), of_x.data_ptr()})
    assert not left_the_device(act)


def test_an_infinity_reaches_only_the_depthwise_taps_that_read_it(repair):
    repair(PORTABLE)
    x, weight, grad = torch.ones(1, 2, 13, 2), torch.ones(2, 1, 3, 1), torch.ones(1, 2, 11, 2)
    x[:, :, -1] = torch.inf
    step = with_gradients(lambda x, w: F.conv2d(x, w, groups=2))
    both(step, *on_both(grad, x, weight))


def test_a_long_depthwise_filter_is_not_unrolled(repair, launched):
    repair(PORTABLE)
    x, weight = torch.randn(1, 40, 2).mT, torch.randn(2, 1, 33)
    step = with_gradients(lambda x, w: torch.convolution(x, w, None, [1], [0], [1], False, [0], 2))
    both(step, *on_both(torch.randn(1, 2, 8), x, weight), atol=1e-4, rtol=1e-4)
    assert {each["TAPS0"] for each in launched if each["name"].startswith("depthwise")} == {1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_is_one_launch_and_has_its_gradients(repair, launched, dtype):
    act = repair(SMALL_TILES, defects=DEFECTS)
    grad, x, weight = (torch.randn(s).to(dtype) for s in ((5, 3, 25), (5, 3, 25), (3, 25)))
    step = with_gradients(lambda x, *weight: F.rms_norm(x, (3, 25), *weight))
    for operands in ((grad, x, weight), (grad, x.mT.contiguous().mT)):
        both(step, *on_both(*operands), atol=4 * torch.finfo(dtype).eps + 1e-5, rtol=0.02)
    names = [each["name"] for each in launched]
    assert names[:2] == ["layer_norm", "layer_norm_backward"]
    assert not left_the_device(act)


def test_an_rms_norm_that_the_kernel_declines_still_has_its_gradients(repair):
    repair()
    step = with_gradients(lambda x, weight: F.rms_norm(x, [4], weight))
    for x in (torch.randn(3, 4).double(), torch.randn(0, 4), torch.randn(3, 4, dtype=torch.cfloat)):
        both(step, *on_both(x, x, torch.randn(4, dtype=x.dtype)))


def test_a_frozen_batch_norm_and_its_gradients(repair, launched):
    act = repair(PORTABLE, defects=DEFECTS)

    def step(grad, x, weight, bias, *running):
        return with_gradients(lambda x, *own: F.batch_norm(x, *running, *own))(
            grad, x, weight, bias
        )

    both(step, *on_both(*torch.randn(2, 2, 3, 5), *torch.rand(4, 3)), atol=1e-4, rtol=1e-4)
    assert "pointwise_normalise" in [each["name"] for each in launched]
    assert not left_the_device(act)


@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
def test_a_variance_takes_one_pass_and_keeps_its_digits(repair, launched, dims):
    repair(PORTABLE + "[device.tiles]\nstatistics = [{ block = [64] }]")
    x = torch.randn(301, 70) + 3000
    ours = torch.var_mean(on_device := x.to(DEVICE), dims)
    right = torch.var_mean(x.double(), dims)
    torch.testing.assert_close(
        ours, right, atol=0, rtol=3e-4, check_device=False, check_dtype=False
    )
    assert sum(each.get("source") is on_device for each in launched) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_scatters_use_atomics_only_where_the_chip_and_the_program_allow(repair, launched, dtype):
    repair(PORTABLE + '[device]\natomics = ["float32", "int32"]')
    index = torch.randint(2, (3, 700))
    for is_deterministic in (False, True):
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            launched.clear()
            x, ones = (torch.ones(3, n, dtype=dtype).to(DEVICE) for n in (2, 700))
            found = x.scatter_add(1, index.to(DEVICE), ones).cpu()
        finally:
            torch.use_deterministic_algorithms(False)
        counts = torch.stack([(index == n).sum(1) for n in range(2)], 1)
        assert found.equal((counts + 1).to(dtype))  # bfloat16 would stop counting at 256
        assert ("scatter_add" in [each["name"] for each in launched]) != is_deterministic


def test_convolution_rounds_to_tf32_only_if_products_may(repair, launched):
    repair(PORTABLE)
    x = torch.randn(1, 2, 5).to(DEVICE)
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            torch.convolution(x, x, None, [1], [0], [1], False, [0], 1)
            assert launched[-1]["TF32"] == (precision == "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("bad", [None, 5, -1, 2**32])
def test_many_indices_are_read_again_only_if_one_strayed(
    repair, launched, portable, monkeypatch, bad
):
    repair(PORTABLE)
    monkeypatch.setitem(portable(".templates", "gather").__globals__, "_WORTH_REPORTING", 4)
    x, index = torch.arange(5.0).to(DEVICE), torch.tensor([0, 4, 2, bad or 1]).to(DEVICE)
    found, check = x.gather(0, index), launched[-1]
    with pytest.raises(IndexError, match=f"index {bad} is") if bad else nullcontext():
        assert found.tolist() == [0, 4, 2, 1]
    assert (check["name"], check["copy"], check["flag"].item()) == ("check_range", None, bool(bad))


def test_a_whole_training_step_can_be_captured(repair):
    act = repair(PORTABLE, defects=DEFECTS)

    def loss(x, weight):
        x = F.interpolate(
            F.conv2d(F.pad(x, [1] * 4, "reflect"), weight), scale_factor=2.0, mode="bilinear"
        )
        x = F.adaptive_avg_pool2d(F.max_pool2d(F.group_norm(x, 1), 2), 3)
        return x.flatten(1).topk(4).values.square().mean()

    def step(x, weight, state):
        (grad,) = torch.autograd.grad(loss(x, weight), weight)
        torch._foreach_lerp_([state], [grad], 0.1)

    x, weight, state = torch.randn(2, 2, 4, 4), torch.randn(3, 2, 3, 3), torch.zeros(3, 2, 3, 3)
    ours = [torch.zeros_like(x).to(DEVICE), weight.to(DEVICE).requires_grad_(), state.to(DEVICE)]
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.flagos.graph(graph := torch.flagos.CUDAGraph()),
    ):
        step(*ours)
    ours[0].copy_(x)
    for _ in range(2):
        graph.replay()
        step(x, weight.requires_grad_(), state)
    torch.testing.assert_close(ours[2].cpu(), state, atol=1e-5, rtol=1e-4)
    assert not left_the_device(act)
