"""Recorded calls keep their layouts, and values that are valid, through a file."""

import json
import math

import pytest
import torch
from support import python

from flagreg.compat import ops
from flagreg.compat.torch_runtime import tree_leaves
from flagreg.testing.calls import Call, misalignment
from flagreg.testing.samples import call_file, call_summary, recorded

HEADER = '{"format": 1}\n'


@pytest.fixture
def redrawn(tmp_path):
    """Records one call, and builds it with several seeds."""
    torch.manual_seed(0)

    def redrawn(key, *args, on_cpu=(), **kwargs):
        call = Call(key, Call.bind(ops.op(key), args, kwargs).arguments, frozenset(on_cpu))
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        call_file.write(path, [call_summary.line_of(call)])
        return [recorded.calls([path], key, seed)[0] for seed in range(5)]

    return redrawn


def layout(t):
    return t.dtype, t.shape, t.stride(), misalignment(t), t.is_conj(), t.is_neg()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(2, 3, 5, 7).bfloat16().contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(9, 11)[1::2, 2:7].T,
        lambda: torch.randn(3, 1).expand(2, 3, 5),
        lambda: torch.randn(11).unfold(0, 4, 2),
        lambda: torch.randn(3, 5, dtype=torch.complex64).conj(),
        lambda: torch.randn(3, 5, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(3, 5).to(torch.float8_e4m3fn),
        lambda: torch.tensor([-(2**63), 2**63 - 1]),
        lambda: torch.tensor([-1e308, 1e-300, 5e307], dtype=torch.float64),
        lambda: torch.tensor([math.nan, math.inf]),
        lambda: torch.randint(256, (300, 301), dtype=torch.uint8),
        lambda: torch.tensor(False),
        lambda: torch.ones(3, 0),
    ],
)
def test_an_operand_keeps_its_layout(redrawn, make):
    call, *_ = redrawn("mul.Tensor", tensor := make(), torch.tensor(2.0), on_cpu=["other"])
    assert layout(call.value("self")) == layout(tensor)
    assert call.on_cpu == {"other"}


def test_other_arguments_are_kept_with_their_types(redrawn):
    for number in (1, 1.0, True, -math.inf, 2**63 - 1, 1e-45, 1 + 2j):
        kept = redrawn("mul.Tensor", torch.ones(1), number)[0].value("other")
        assert (type(kept), kept) == (type(number), number)
    options = {"dtype": torch.int8, "memory_format": torch.channels_last}
    call, *_ = redrawn(
        "_to_copy.default", torch.ones(1, 2, 3, 4), device=torch.device("meta"), **options
    )
    assert {**call.arguments, "self": None} == {
        "self": None,
        "device": torch.device("cpu"),
    } | options
    assert redrawn("index.Tensor", torch.ones(2, 2), [None, torch.tensor([1])])[0].run().ndim == 2


def test_values_are_typical_and_are_not_the_programs(redrawn, tmp_path):
    secret = torch.randn(400, 300) * 3 + 10
    first, second, *_ = (call.value("self") for call in redrawn("neg.default", secret))
    assert torch.std_mean(first) == pytest.approx((3, 10), rel=0.05)
    assert (first != second).float().mean() > 0.99 < (first != secret).float().mean()
    assert first.equal(redrawn("neg.default", secret)[0].value("self"))
    assert (tmp_path / "0.jsonl").stat().st_size < 200


def test_a_domain_is_kept(redrawn):
    for call in redrawn("rsqrt.default", torch.randn(500) ** 8):
        assert call.value("self").min() > 0
    for call in redrawn("logit.default", torch.linspace(1e-4, 0.9996, 500)):
        assert call.run().isfinite().all()


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_a_mask_stays_one_and_hides_no_whole_row(redrawn, masked):
    scores = torch.randn(6, 3, 3) + torch.full((3, 3), masked).triu(1)
    for call in redrawn("_softmax.default", scores, -1, False):
        hidden = call.value("self") == masked
        assert (int(hidden.sum()), bool(hidden.all(-1).any())) == (18, False)


def test_targets_masks_and_offsets_stay_valid(redrawn):
    targets = torch.tensor([3, -100, 0, 6, -100, 2])
    for call in redrawn("nll_loss_forward.default", torch.randn(6, 7), targets, None, 1, -100):
        assert call.run()[1] == 4
    mask = torch.rand(5, 7) < 0.4
    values = torch.randn(int(mask.sum()))
    for call in redrawn("index_put.default", torch.zeros(5, 7), [mask], values):
        assert call.run().count_nonzero() == len(values)
    offsets = torch.tensor([0, 0, 3, 4, 9])
    for call in redrawn("_embedding_bag.default", torch.randn(7, 3), torch.arange(11) % 7, offsets):
        drawn = call.value("offsets").tolist()
        assert (drawn[0], drawn[-1], drawn) == (0, 9, sorted(drawn))
    for call in redrawn("repeat_interleave.Tensor", torch.tensor([4, 0, 2, 1]), output_size=7):
        assert len(call.run()) == call.value("repeats").sum()


def test_no_cell_is_written_twice_unless_the_writes_add_up(redrawn):
    rows, columns = torch.tril_indices(4, 4)
    for call in redrawn("index_put.default", torch.zeros(4, 4), [rows, columns], torch.ones(10)):
        assert call.run().sum() == 10
    index, ones = torch.randint(5, (4, 3)), torch.ones(4, 3)
    for call in redrawn("scatter.src", torch.zeros(5, 3), 0, index, ones):
        assert call.run().sum() == 12
    order = torch.rand(5, 3).argsort(0)
    for call in redrawn("gather.default", torch.randn(5, 3), 0, order):
        assert call.value("index").sort(0).values.equal(order.sort(0).values)


def test_what_a_forward_op_saved_agrees_with_its_input():
    def bundled(key):
        return recorded.calls([recorded.BUNDLED], f"{key}.default", 0)

    for call in bundled("native_layer_norm_backward"):
        axes = list(range(-len(call.value("normalized_shape")), 0))
        mean = call.value("input").double().mean(axes, keepdim=True)
        torch.testing.assert_close(call.value("mean"), mean.to(call.value("mean").dtype))
    for call in bundled("max_pool2d_with_indices_backward"):
        window = map(call.value, ("self", "kernel_size", "stride", "padding", "dilation"))
        assert call.value("indices").equal(torch.ops.aten.max_pool2d_with_indices(*window)[1])


def test_calls_are_distinct_and_the_unlike_come_first(tmp_path):
    def line(tensor):
        return call_summary.line_of(Call("neg.default", {"self": tensor}))

    alike = [line(torch.randn(2, 3, n)) for n in (5, 5, 6, 7)]
    call_file.write(paths := tmp_path / "a.jsonl", alike)
    call_file.write(more := tmp_path / "b.jsonl", [*alike, line(torch.arange(6).view(2, 3).T)])
    found = recorded.calls([paths, more], "neg.default", 0)
    assert [call.value("self").ndim for call in found] == [3, 2, 3, 3]
    assert recorded.calls([paths], "abs.default", 0) == []


def test_every_bundled_call_runs_on_the_cpu_and_gives_no_nan():
    keys = call_file.keys(recorded.BUNDLED)
    keys.remove("max_pool2d_backward.default")  # the CPU has no kernel
    assert len(keys) > 250
    for key in keys:
        for call in recorded.calls([recorded.BUNDLED], key, 0):
            results = [r for r in tree_leaves(call.run()) if isinstance(r, torch.Tensor)]
            assert not any(result.isnan().any() for result in results), call


def test_the_bundled_calls_have_what_opinfo_lacks():
    def kinds(key, kind):
        return {kind(call.arguments) for call in recorded.calls([recorded.BUNDLED], key, 0)}

    found = kinds(
        "native_layer_norm_backward.default", lambda a: (a["input"].ndim, a["weight"] is None)
    )
    assert found >= {(3, True), (3, False)}
    for key, name in (("interface", "v"), ("interface_backward", "saved_v")):
        found = kinds(
            f"_weight_norm_{key}.default", lambda a, v=name: (a[v].dtype, not a.get("dim"))
        )
        assert len(found) == 4
    found = kinds(
        "native_group_norm.default", lambda a: (a["input"].ndim, a["input"].stride(1) == 1)
    )
    assert found >= {(4, True), (5, False)}


def tensor(**fields):
    operand = {"dtype": "int64", "shape": [3]} | fields
    return HEADER + json.dumps({"op": "neg.default", "args": {"self": operand}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "first line"),
        ("\x80\x04\x95", "first line"),
        ('{"format": 2}\n{"new": 1}', "format 2 is newer"),
        (HEADER + '\n{"op": "neg.def', ":3: not a recorded call: Invalid JSON"),
        (HEADER + "[" * 10_000, ":2: not a recorded call"),
        (HEADER + '{"op": "neg", "args": {}}', ":2: not a recorded call: op:"),
        (HEADER + '{"op": "a.b", "args": {"x": {"torch": "load"}}}', "args.x.torch"),
        (tensor(dtype="float31"), "dtype"),
        (tensor(shape=[-1]), "shape.0"),
        (tensor(strides=[1, 1]), "differ in length"),
        (tensor(range=[2, 1]), "ends before it starts"),
        (tensor(counts={"0": 4}), "more cells"),
        (tensor(range=[0, 1], distinct=[0]), "too few values"),
        (tensor(distinct=[1]), "axes of the tensor"),
        (tensor(values=[1, 2, 3]), "values: Extra"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "bad.jsonl").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=f"bad.jsonl.*{cause}"):
        call_file.keys(path)


@pytest.mark.parametrize(
    ("args", "cause"), [({"input": 1}, "no argument `input`"), ({}, "`self` is missing")]
)
def test_a_call_that_its_op_does_not_take_is_refused(tmp_path, args, cause):
    (path := tmp_path / "bad.jsonl").write_text(
        HEADER + json.dumps({"op": "neg.default", "args": args})
    )
    with pytest.raises(ValueError, match=f"bad.jsonl:2: .*{cause}"):
        recorded.calls([path], "neg.default", 0)


def test_a_file_is_validated_without_torch():
    source = """
        import pathlib, sys
        from flagreg.testing.samples import call_file
        print("mm.default" in call_file.keys(pathlib.Path(sys.argv[1])), "torch" in sys.modules)
    """
    assert python(source, recorded.BUNDLED).stdout == "True False\n"
