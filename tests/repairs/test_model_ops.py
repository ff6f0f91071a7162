"""The ops of speech, vision, retrieval and sampling, with their gradients."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss(agree, zero_infinity):
    """The targets repeat a label, are empty, are short, and cannot be aligned."""
    targets, counts = torch.tensor([[1, 1, 2], [0, 0, 0], [3, 9, 9], [2, 2, 2]]), [3, 0, 1, 3]
    options = {"reduction": "none", "zero_infinity": zero_infinity}

    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, [6, 3, 2, 4], counts, **options)

    joined = torch.cat([row[:count] for row, count in zip(targets, counts, strict=True)])
    agree(loss, torch.randn(6, 4, 5), targets if zero_infinity else joined, gradients=True)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(agree, mode):
    x, grid = torch.randn(2, 3, 4, 6), torch.randn(2, 5, 3, 2) * 1.5
    for padding, aligned in zip(
        ("zeros", "border", "reflection"), (False, True, mode != "nearest"), strict=True
    ):
        sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
        agree(sample, x, grid, gradients=True, **LOOSE)


def test_grid_sample_of_a_volume(agree):
    sample = partial(F.grid_sample, padding_mode="reflection", align_corners=False)
    agree(sample, torch.randn(2, 2, 3, 1, 5), torch.randn(2, 2, 3, 2, 3), gradients=True)


def test_adaptive_and_fractional_max_pooling(agree):
    x, draws = torch.randn(2, 3, 7, 11), torch.rand(2, 3, 2)
    agree(partial(F.adaptive_max_pool2d, output_size=(9, 4)), x, gradients=True)
    agree(partial(F.adaptive_max_pool3d, output_size=(2, 5, 1), return_indices=True), x)

    def pool(x):
        return F.fractional_max_pool2d(x, (2, 3), (3, 5), _random_samples=draws.to(x.device))

    agree(pool, x, gradients=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_interpolation(agree, mode):
    resize = partial(F.interpolate, size=(3, 8), mode=mode, antialias=True)
    agree(resize, torch.randn(1, 2, 7, 5), gradients=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(agree, mode):
    """One bag is empty, and one has only padding."""
    indices, offsets = torch.tensor([4, 1, 4, 2, 2, 0, 5, 2]), torch.tensor([0, 3, 3, 5, 8])
    options = {"mode": mode, "padding_idx": 2, "include_last_offset": mode == "mean"}

    def bag(indices, offsets, table, weights=None):
        return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)

    weights = [torch.randn(8)] * (mode == "sum")
    agree(bag, indices, offsets, torch.randn(6, 5), *weights, gradients=True)
    agree(partial(F.embedding_bag, mode=mode, max_norm=1.5), indices.view(2, 4), torch.randn(6, 5))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, torch.inf])
def test_distances(agree, p):
    x, y = torch.randn(2, 1, 4, 3), torch.randn(2, 5, 3)
    y[0, 0] = x[0, 0, 0]
    agree(partial(torch.cdist, p=p), x, y, gradients=True, **LOOSE)
    agree(partial(F.pdist, p=p), y[0], gradients=True, **LOOSE)


def test_triangular_systems_read_only_their_triangle(agree):
    a, b = torch.randn(2, 70, 70) / 20 + torch.eye(70), torch.randn(70, 3)
    for upper, left in itertools.product((False, True), repeat=2):
        options = {"upper": upper, "left": left, "unitriangular": upper == left}
        is_unused = torch.ones(70, 70, dtype=torch.bool).tril(-(upper != left))
        given = a.masked_fill(is_unused if upper else is_unused.T, torch.nan), b if left else b.T
        agree(partial(torch.linalg.solve_triangular, **options), *given, **LOOSE)
    agree(partial(torch.linalg.solve_triangular, upper=False), a[:, :5, :5], b[:5], gradients=True)


def test_medians_and_modes(agree):
    x, whole = torch.randn(5, 6), torch.randint(4, (3, 9)) << 33
    agree(
        lambda x: x.median(1).values + x.kthvalue(2, 0).values[:5] + x.median(), x, gradients=True
    )
    x[1, 2] = x[3] = torch.nan
    agree(lambda x: (x.median(), x.nanmedian(), x.median(1).values, x.nanmedian(1).values), x)
    agree(lambda x: (x.mode().values, x.median(0).values, x[0, 0].kthvalue(1).values), whole)


def test_unique(agree):
    x, asked = torch.randint(2, (9, 3)) * 2**33 - 1, {"return_inverse": True, "return_counts": True}
    for function, dim in itertools.product((torch.unique, torch.unique_consecutive), (None, 0, 1)):
        agree(partial(function, dim=dim, **asked), x)
    agree(lambda x: (x.float().unique(), x[:0].unique(), (x > 0).unique(**asked)), x)
    assert x.to("flagos").unique_consecutive(dim=1).is_contiguous()  # as on CUDA


def test_margin_losses(agree):
    x, labels = torch.randn(3, 4), torch.tensor([[3, 0, -1, 1], [-1, 0, 0, 0], [2, 2, 1, -1]])
    agree(partial(F.multi_margin_loss, p=2, reduction="none"), x, labels[:, 1], gradients=True)
    agree(F.multilabel_margin_loss, x, labels, gradients=True)
    met = 9 * torch.eye(2), torch.arange(2), torch.tensor([torch.nan, 1])
    agree(lambda x, labels, weight: F.multi_margin_loss(x, labels, weight=weight), *met)


def test_rarer_scans_and_scatters(agree):
    x, index = torch.randn(3, 7), torch.tensor([2, 0, 2])
    agree(lambda x: F.softshrink(x.logcumsumexp(1)) + F.hardshrink(x), x, gradients=True)
    agree(lambda x, i: (x.index_reduce(0, i, x, "amax"), x.put(i - 1, x[0, :3], True)), x, index)
    agree(
        lambda x: (
            torch.nonzero_static(x > 0, size=19),
            torch.triu_indices(3, 4, 1, device=x.device),
        ),
        x,
    )


def test_digamma_with_its_poles(agree):
    ends = torch.tensor([0.0, -0.0, -3, -2.5, 1e-30, 1e30, -1e9, torch.inf, -torch.inf, torch.nan])
    agree(torch.digamma, torch.cat([ends, torch.linspace(-20.01, 20, 999)]), **LOOSE)
    agree(torch.lgamma, torch.rand(9) * 9, gradients=True)


@pytest.mark.parametrize("shape", [(), (4,), (1, 4)])
def test_an_unreduced_margin_loss_has_the_batchs_shape(agree, shape):
    labels = torch.tensor([0, 2, -1, 1])[: shape[-1] if shape else 1].view(shape)
    loss = lambda x, labels: F.multilabel_margin_loss(x, labels, reduction="none")  # noqa: E731
    agree(loss, torch.randn(shape), labels, gradients=True)
    loss = lambda x, label: F.multi_margin_loss(x, label, reduction="none")  # noqa: E731
    for label in (torch.tensor(0), torch.tensor([0])):
        agree(loss, torch.randn(shape), label, gradients=True)


def test_fractional_pooling_takes_more_draws_than_it_needs(agree):
    pool = lambda x, draws: torch.ops.aten.fractional_max_pool2d(x, [3, 3], [4, 3], draws)  # noqa: E731
    agree(pool, torch.randn(2, 3, 10, 9), torch.rand(4, 3, 2))


@pytest.mark.parametrize("order", [1, 1.5, 2])
def test_a_norm_over_a_last_dimension_of_size_1(agree, order):
    x = torch.randn(2, 3, 1)
    agree(lambda x: (torch.linalg.vector_norm(x, order, -1), x.norm(order, -1)), x)
    agree(lambda x: torch.cdist(x, x, order), x)


def test_a_point_outside_a_volume_has_no_gradient_even_from_a_nan(agree):
    def of_grid(grad, x, grid):
        return torch.ops.aten.grid_sampler_3d_backward(grad, x, grid, 0, 0, False, [True, True])

    grid = torch.tensor([[5.0, 0, 0], [0.1, 0.2, 0.3]]).view(1, 1, 1, 2, 3)
    grad = torch.tensor([torch.nan, 1]).view(1, 1, 1, 1, 2)
    agree(of_grid, grad, torch.randn(1, 1, 3, 3, 3), grid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_under_deterministic_algorithms_no_element_is_written_twice(agree, launched, dtype):
    """The interpreter writes in order, so only the launches show that a GPU would not race."""

    def last_wins(x, at, values):  # the CPU's `put` refuses to run in this mode
        return x.flatten().index_copy(0, at, values).view_as(x)

    def writes(x, at, values):
        return (
            x.index_copy(0, at, values),
            x.index_put((at,), values),
            x.scatter(0, at[:, None].expand_as(values), values),
            x.put(at, values[:, 0]) if not x.is_cpu else last_wins(x, at, values[:, 0]),
        )

    operands = torch.zeros(4, 3, dtype=dtype), torch.tensor([2, 0, 2, 2, 0]), torch.randn(5, 3) * 9
    torch.use_deterministic_algorithms(True)
    try:
        agree(lambda x, at, values: writes(x, at, values.to(dtype)), *operands)
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum(launch["name"] == "sort_blocks" for launch in launched) >= 4


def test_a_copy_of_nothing_may_have_any_strides(repair):
    device = repair('[provider]\nrepairs = "always"').device
    out = torch.empty_strided((6, 7, 0), (2**29, 1, 1), device=device)
    assert out.copy_(torch.empty(6, 7, 0, device=device)).shape == (6, 7, 0)
    assert (out + 1).shape == (6, 7, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("columns", [3, 6, 301])
def test_unique_rows_take_few_launches_however_long(agree, launched, columns, dtype):
    rows = torch.randint(-1, 2, (1, columns)).repeat(9, 1)
    rows[torch.arange(6), torch.tensor([0, -1, 1, -2, columns // 2, 0])] += torch.arange(-3, 3)
    asked = {"dim": 0, "return_inverse": True, "return_counts": True}
    agree(lambda x: x.unique(**asked), rows[torch.randperm(9)].to(dtype))
    assert len(launched) < 301
