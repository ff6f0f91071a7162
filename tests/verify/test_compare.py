"""The comparison, with kernels planted on the CPU."""

import contextlib
import math

import pytest
import torch

from flagreg.compat import ops
from flagreg.compat.registration import Registrations
from flagreg.testing.calls import Call
from flagreg.testing.comparison import distributions, equivalence
from flagreg.testing.comparison.compare import compare
from flagreg.testing.comparison.exact import exact
from flagreg.testing.comparison.outcome import Placed, observe, same_bits
from flagreg.testing.comparison.tolerance import Tolerance
from flagreg.testing.samples import tiling
from flagreg.tools.verify.worker.trials import _check_promotion, _varies

CPU = torch.device("cpu")
X = torch.linspace(-4, 4, 24).view(4, 6)
PICTURES = X.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
TIED = torch.tensor([[1.0, 5.0, 5.0, 1.0]])


def planted(key, kernel):
    """A context in which `kernel(native, *args)` serves the op."""

    @contextlib.contextmanager
    def during():
        op, registrations = ops.op(key), Registrations()
        previous = op.previous("CPU")

        def route(keyset, *args, **kwargs):
            return kernel(ops.as_kernel(previous, keyset), *args, **kwargs)

        registrations.add(op, "CPU", route, with_keyset=True)
        with contextlib.closing(registrations):
            yield

    return during


def verdict(key, kernel, **arguments):
    call = Call(key, arguments)
    ours, native = observe(call, CPU, planted(key, kernel)), observe(call, CPU)
    mismatch = compare(call, ours, native, exact(call))
    assert compare(call, ours, native, None) or not mismatch, "it is stricter with no float64"
    return mismatch and mismatch.text


def spoil_input(native, x):
    result = native(x)
    x.add_(1)
    return result


def write_densely(native, x):
    native(x.as_strided((x.numel() * 2,), (1,)))
    return x


@pytest.mark.parametrize(
    ("key", "kernel", "x", "expected"),
    [
        ("sin.default", lambda f, x: f(x) * 1.001, X, "result is wrong in 24 of 24 elements"),
        ("sin.default", lambda f, x: f(x).flatten(), X, "result has shape (24,), not (4, 6)"),
        ("sin.default", lambda f, x: f(x).double(), X, "result is float64, not float32"),
        ("sin.default", lambda f, x: f(x.float()).double(), X.double() / 3, "result is wrong"),
        ("sin.default", spoil_input, X, "`self` changed"),
        ("neg_.default", write_densely, X[:, ::2], "memory around `self` changed"),
        ("ceil.default", lambda f, x: x, X.round(), "result shares memory with `self`"),
        ("relu.default", lambda f, x: f(x).nan_to_num(), X.log(), "such as 0 for nan"),
        ("exp.default", lambda f, x: f(x).clamp(max=1e30), X * 30, "result is wrong"),
        ("argmax.default", lambda f, x: f(x) - 1, X, "result is wrong"),
        ("argmax.default", lambda f, x: f(x) + 1, X, "out of range"),
        ("sort.default", lambda f, x: (f(x)[0], torch.tensor([[0, 0, 1, 1]])), TIED, "repeated"),
        ("sin.default", lambda f, x: f(x).mT.contiguous().mT, X, "result is not contiguous"),
        ("sin.default", lambda f, x: f(x).contiguous(), PICTURES, "result is not channels-last"),
        ("sin.default", lambda f, x: f(x).conj().clone(), X * (1 + 1j), "result is wrong"),
        ("expm1.default", lambda f, x: x.exp() - 1, X * 2**-16, "result is wrong"),
    ],
)
def test_a_wrong_kernel_is_caught(key, kernel, x, expected):
    assert expected in verdict(key, kernel, self=x)


@pytest.mark.parametrize("stride", [0, 1, 2])
def test_bits_are_compared_whatever_the_stride_of_one_element(stride):
    zero, negative = (torch.tensor([value]).as_strided((1,), (stride,)) for value in (0.0, -0.0))
    assert (same_bits(zero, zero), same_bits(zero, negative)) == (True, False)


def reversed_unique(native, x, *options):
    values, inverse, counts = native(x, *options)
    return values.flip(0), len(values) - 1 - inverse, counts.flip(0)


def test_legitimate_differences_are_not_findings():
    assert verdict("sin.default", lambda f, x: f(x).contiguous(), self=X.mT) is None
    assert verdict("argmax.default", lambda f, x: f(x) + 1, self=TIED) is None
    swapped = torch.tensor([[3, 0, 2, 1]])
    assert verdict("sort.default", lambda f, x: (f(x)[0], swapped), self=TIED) is None
    flags = {"return_inverse": True, "return_counts": True}
    assert verdict("_unique2.default", reversed_unique, self=TIED, sorted=False, **flags) is None
    assert verdict("_unique2.default", reversed_unique, self=TIED, sorted=True, **flags)


def test_a_stable_sort_must_keep_its_order():
    swapped = torch.tensor([[3, 0, 2, 1]])
    assert verdict("sort.stable", lambda f, x, **k: (f(x, **k)[0], swapped), self=TIED, stable=True)


def test_tolerance_follows_the_dtype_and_the_conditioning():
    def off_by_a_rounding(native, x):
        return native(x).nextafter(torch.tensor(9, dtype=x.dtype))

    assert verdict("sin.default", off_by_a_rounding, self=X.bfloat16()) is None
    cancelling = torch.tensor([1e4, 0.1, -1e4])
    assert (
        verdict(
            "dot.default", lambda f, x, y: f(x, y) + 1e-3, self=cancelling, tensor=torch.ones(3)
        )
        is None
    )
    assert verdict(
        "dot.default", lambda f, x, y: f(x, y) + 1e-3, self=cancelling / 1e4, tensor=torch.ones(3)
    )


def test_a_jump_earns_no_tolerance():
    multiples, three = torch.arange(1.0, 9.0) * 3, torch.tensor(3.0)
    assert verdict("remainder.Tensor", lambda f, x, y: f(x, y) + y, self=multiples, other=three)


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("scatter.src", lambda at: {"dim": 0, "index": at, "src": X[0, :2]}),
        ("index_copy.default", lambda at: {"dim": 0, "index": at, "source": X[0, :2]}),
        ("put_.default", lambda at: {"index": at, "source": X[0, :2]}),
        (
            "max_unpool2d.default",
            lambda at: {"self": X[None, :1, :2], "indices": at[None, None], "output_size": [2, 2]},
        ),
    ],
)
def test_a_call_with_no_one_answer_is_not_judged(key, others):
    assert exact(Call(key, {"self": torch.zeros(3)} | others(torch.tensor([2, 1]))))["result"].any()
    with pytest.raises(ValueError, match="no defined order"):
        exact(Call(key, {"self": torch.zeros(3)} | others(torch.tensor([1, 1]))))


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda x: x, None),
        (lambda x: x * 1.1, "the distribution is off"),
        (lambda x: x.sort().values, "neighbouring draws are related"),
        (lambda x: x.clamp(-2.6, 2.6), "of the reference's draws lie above"),
        (lambda x: x.index_fill(0, torch.arange(40), 7.0), "40 draws lie above"),
        (lambda x: x.index_fill(0, torch.tensor(5), math.inf), "1 of 65536 draws are not finite"),
    ],
)
def test_distributions(spoil, expected):
    ours, native, truth = torch.randn(3, 2**16, generator=torch.Generator().manual_seed(0))
    found = distributions.difference(spoil(ours), native, truth)
    assert found is None if expected is None else expected in found


def test_only_a_heavy_tail_may_overflow_float16():
    draws = torch.tensor([1, math.inf, -math.inf, math.nan]).half()
    for key, finite in (("cauchy_.default", 3), ("normal_.default", 1)):
        assert distributions.saturated(Call(key, {"self": draws}), draws).isfinite().sum() == finite


def test_a_shared_value_may_be_rounded_another_way_but_a_bound_is_exact():
    draws = torch.rand(2**16, generator=torch.Generator().manual_seed(0))
    kept = draws > 0.1
    ours, native = (kept * torch.tensor(value).bfloat16() for value in (0.32422, 0.32227))
    assert distributions.difference(ours, native, kept * 0.32335) is None
    below_one = draws.bfloat16().clamp(max=0.996)
    assert "above" in distributions.difference(draws.bfloat16(), below_one, draws)


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ((1e-4, 1e-4), None),
        ((0, 1e-4), "below"),
        ((1e-4, 0), "above"),
        ((2**-11, 1e-4), "below 1 too often"),  # as from a uniform draw in float16
        ((1e-4, 1e-5), "above 1 too seldom"),
    ],
)
def test_a_rare_first_or_last_class_is_counted(chances, expected):
    uniform = torch.rand(3, 2**20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ours, native, truth = (
        (draws >= first).long() + (draws >= 1 - last).long()
        for draws, (first, last) in zip(uniform, [chances, (1e-4, 1e-4), (1e-4, 1e-4)], strict=True)
    )
    found = distributions.difference(ours, native, truth)
    assert found is None if expected is None else expected in found


def test_a_comparison_is_not_excused_by_its_result_in_float64():
    call = Call("eq.Scalar", {"self": torch.tensor([0.1]).half(), "other": 0.1})
    unrounded = planted(call.key, lambda native, x, number: native(x.double(), number))
    ours, native = observe(call, CPU, unrounded), observe(call, CPU)
    assert "False for True" in compare(call, ours, native, exact(call)).text


def test_one_impossible_draw_is_enough():
    call = Call("multinomial.default", {"self": torch.tensor([0.5, 0, 0.5]), "replacement": True})
    assert distributions.impossible(call, torch.tensor([0, 2, 2])) is None
    assert "probability 0" in distributions.impossible(call, torch.tensor([0, 1, 2]))
    assert distributions.impossible(Call("rand.default", {}), torch.tensor([0.5, 1.0]))


def test_offsets_past_the_limit_are_tested_by_tiling(monkeypatch):
    monkeypatch.setattr(tiling, "ELEMENTS", 1000)
    assert tiling.find_tiling(Call("cumsum.default", {"self": X, "dim": 0})) is None
    call = Call("cumsum.default", {"self": X, "dim": 1})
    tiled, native = tiling.find_tiling(call), observe(call, CPU)

    def overflows(native, x, dim):
        return native(x, dim).flatten().index_fill(0, torch.arange(1000, x.numel()), 0).view_as(x)

    first, last = tiled.observe(call, native, CPU, planted(call.key, overflows))
    assert compare(call, first, native, exact(call)) is None
    assert "result is wrong" in compare(call, last, native, exact(call)).text


@pytest.mark.parametrize(
    ("dtype", "error", "is_wrong"),
    [(torch.float32, 1e-7, False), (torch.float32, 1e-3, True), (torch.float64, 1e-7, True)],
)
def test_a_wider_out_is_held_to_the_precision_of_the_inputs(dtype, error, is_wrong):
    call = Call("add.out", {"self": X.to(dtype), "other": X.to(dtype), "out": X.double()})
    during = planted("add.out", lambda native, *args, out: native(*args, out=out).mul_(1 + error))
    found = compare(call, observe(call, CPU, during), observe(call, CPU), exact(call))
    assert bool(found) == is_wrong


def test_a_call_is_no_sample_if_pytorchs_kernels_promote_it_differently():
    call = Call(
        "silu_backward.default", {"grad_output": torch.ones(3).half(), "self": torch.arange(3)}
    )
    _check_promotion(call, {"result": torch.ones(3).half()})
    with pytest.raises(ValueError, match="disagree on the result's dtype"):
        _check_promotion(call, {"result": torch.ones(3)})


def test_integers_into_a_wider_out_are_held_to_the_dtype_that_they_are_computed_in():
    x, out = torch.tensor([2**24 + 1]), torch.ones(1, dtype=torch.float64)
    rounded, exact = (
        Call("sinh.out", {"self": x, "out": out}),
        Call("neg.out", {"self": x, "out": out}),
    )
    wrong = [Tolerance(c, "result", out).exceeded(out + 1e-7, out, None) for c in (rounded, exact)]
    assert list(map(bool, wrong)) == [False, True]


@pytest.mark.parametrize(("weight", "count"), [(torch.ones(6), 3), (None, 1)])
def test_batch_norm_has_gradients_only_for_a_weight_that_it_has(weight, count):
    given = {"grad_out": X, "input": X, "weight": weight, "output_mask": [True] * 3}
    results = {f"result[{index}]": X for index in range(3)}
    found = equivalence.defined(Call("native_batch_norm_backward.default", given), results)
    assert list(found) == list(results)[:count]


@pytest.mark.parametrize(
    ("saved", "wrong"),
    [
        ((torch.empty(0), torch.empty(0)), None),
        ((X[0], torch.full((6,), 0.5)), None),
        ((X[1], torch.full((6,), 0.5)), "result[1]"),
        ((X[0], torch.zeros(6)), "result[2]"),
    ],
)
def test_a_frozen_batch_norm_saves_the_running_statistics_or_nothing(saved, wrong):
    given = {"input": X, "weight": None, "bias": None, "training": False, "momentum": 0.1}
    given |= {"running_mean": X[0], "running_var": torch.full((6,), 3.0), "eps": 1.0}
    call = Call("native_batch_norm.default", given)
    kernel = planted(call.key, lambda native, *args: (native(*args)[0], *map(torch.clone, saved)))
    found = compare(call, observe(call, CPU, kernel), observe(call, CPU), exact(call))
    assert (found and found.text.split()[0]) == wrong


def test_a_dense_write_to_an_expanded_output_stays_in_guarded_memory():
    scores = torch.randn(20, 30)
    given = {"self": scores, "dim": 1, "half_to_float": False, "out": X[0, :1].expand(20, 30)}
    out = Placed(Call("_softmax.out", given), CPU).call.value("out")
    assert out.untyped_storage().nbytes() >= (out.storage_offset() + out.numel()) * out.itemsize


def test_a_float16_loss_that_overflows_in_some_order_is_not_judged():
    def loss(size):
        scores = torch.tensor([size, size, -size, -size]).half().view(4, 1, 1, 1)
        given = {"self": scores, "target": torch.zeros(4, 1, 1).long(), "weight": None}
        outs = {name: torch.zeros(()).half() for name in ("output", "total_weight")}
        how = {"reduction": 2, "ignore_index": -100}
        return exact(Call("nll_loss2d_forward.output", given | how | outs))["result[0]"]

    assert loss(10_000) == 0
    with pytest.raises(ValueError, match="no defined order"):
        loss(40_000)


@pytest.mark.parametrize("segments", [{"lengths": [1, 2]}, {"offsets": [0, 1, 3]}])
def test_segments_that_end_past_the_data_are_not_judged(segments):
    def sums(size):
        given = {name: torch.tensor(values) for name, values in segments.items()}
        how = {"data": torch.ones(size), "reduce": "sum", "unsafe": True}
        return exact(Call("segment_reduce.default", given | how))["result"].tolist()

    assert sums(3) == [1, 2]
    with pytest.raises(ValueError, match="past the data"):
        sums(2)


def test_a_wrong_float8_result_is_reported():
    def doubled(native, x, *rest):
        return (native(x, *rest).float() * 2).to(x.dtype)

    assert "is wrong in" in verdict("t_copy.default", doubled, self=X.to(torch.float8_e4m3fn))


def test_a_memory_format_that_is_asked_for_must_be_given():
    asked = {"self": X.T, "memory_format": torch.contiguous_format}
    assert verdict("clone.default", lambda native, x, **how: native(x, **how), **asked) is None
    assert "is not contiguous" in verdict(
        "clone.default", lambda native, x, **_: native(x), **asked
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_a_pooling_window_of_only_padding_is_held_to_the_references_index(shift):
    def kernel(native, *args):
        values, indices = native(*args)
        return values, indices + shift

    window = {"kernel_size": [3, 2], "stride": [2, 1], "padding": [1, 1], "dilation": [1, 2]}
    found = verdict(
        "max_pool2d_with_indices.default", kernel, self=torch.ones(1, 2, 1, 1), **window
    )
    assert bool(found) == bool(shift)


def test_a_reference_that_varies_is_told_from_one_that_does_not():
    call, errors = Call("neg.default", {"self": X}), iter([0, 0, 0, 1])
    native, truth = observe(call, CPU), exact(call)
    assert not _varies(call, CPU, native, truth)
    with planted("neg.default", lambda native, x: native(x) + next(errors))():
        assert _varies(call, CPU, native, truth)


@pytest.mark.parametrize(("first", "is_wrong"), [(math.inf, False), (1.0, True)])
def test_either_part_of_an_infinite_bin_may_be_nan(first, is_wrong):
    def kernel(native, *args):
        return torch.complex(native(*args).real, torch.tensor(math.nan))

    given = {"self": torch.tensor([first, 2.0]), "dim": [0], "normalization": 0, "onesided": True}
    assert bool(verdict("_fft_r2c.default", kernel, **given)) == is_wrong


def test_least_squares_of_a_deficient_matrix_is_judged_unless_its_driver_is_unstable():
    given = {"self": torch.ones(3, 2), "b": torch.ones(3, 1)}
    assert exact(Call("linalg_lstsq.default", given | {"driver": "gelsd"}))["result[2]"] == 1
    with pytest.raises(ValueError, match="another rank"):
        exact(Call("linalg_lstsq.default", given))
