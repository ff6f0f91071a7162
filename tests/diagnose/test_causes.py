"""The condition that varying a failing call leads to, with kernels planted on the simulator."""

import functools

import pytest
import torch

from flagreg.dispatch.installation import Installation
from flagreg.testing.calls import Call, misalignment
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Failure, Record, Recorder
from flagreg.tools.diagnose.causes import layouts
from flagreg.tools.diagnose.causes.experiment import Experiment
from flagreg.tools.diagnose.causes.facts import trial_of
from flagreg.tools.diagnose.causes.worker import OneKernel, Runner
from flagreg.tools.diagnose.findings import Findings


class Variations:
    def __init__(self, runner, file):
        self.offers = functools.partial(runner.offers, file)
        self.prepare = functools.partial(runner.prepare, file)
        self.attempt = lambda trial: trial.model_copy(update=runner.attempt())


@pytest.fixture
def vary(activate, plant, tmp_path, monkeypatch):
    def vary(call, is_wrong, budget=120):
        """Varies a call to a kernel that is off by one when `is_wrong`, given its arguments."""

        def kernel(*args, **kwargs):
            given = Call.bind(call.op, args, kwargs)
            local = given.mapped(lambda t: t.to("cpu", copy=True))
            result = local.run()
            wrong = is_wrong(*(given.value(a.name) for a in call.op.arguments))
            first = result[0] if isinstance(result, tuple) else result
            if wrong:
                first.copy_(~first if first.dtype is torch.bool else first.nan_to_num() * 2 + 1)
            if "out" in kwargs:
                return kwargs["out"].resize_(result.shape).copy_(result)
            if isinstance(result, tuple):
                return tuple(None if t is None else t.to("flagos") for t in result)
            return result.to("flagos")

        plant(call.key.removesuffix(".default"), kernel)
        options = {"options": RunOptions(manifest=""), "recorder": Recorder(tmp_path)}
        find = functools.cache(lambda each: seen.append(OneKernel(each, **options)) or seen[-1])
        seen = []
        monkeypatch.setattr(Installation, "find_observer", find)
        activate(exclusions=False)
        torch.save(call, tmp_path / "call")
        return Experiment(
            Variations(Runner(seen[-1]), tmp_path / "call"), trial_of(call), budget
        ).run()

    return vary


def odd(*shape, dtype=torch.float16):
    """An operand with every peculiarity: transposed, misaligned, and in half precision."""
    values = torch.randn(torch.Size(shape).numel() + 1, generator=torch.Generator().manual_seed(0))
    return values.to(dtype)[1:].view(shape[::-1]).permute(*reversed(range(len(shape))))


PRODUCT = Call("mul.Tensor", {"self": odd(3, 5, 6, 4), "other": odd(5, 1, 4, dtype=torch.float32)})


@pytest.mark.parametrize(
    ("is_wrong", "when"),
    [
        (lambda a, b: a.ndim >= 3, "rank = { min = 3 }"),
        (lambda a, b: not a.is_contiguous(), "contiguous = false"),
        (lambda a, b: a.data_ptr() % 16, "aligned = false"),
        (lambda a, b: a.dtype != b.dtype, "mixed-dtypes = true"),
        (lambda a, b: a.shape != b.shape, "broadcasting = true"),
        (lambda a, b: a.dtype is torch.float16, 'dtypes = ["float16"]'),
        (
            lambda a, b: a.shape != b.shape and not a.is_contiguous(),
            "broadcasting = true, contiguous = false",
        ),
        (lambda a, b: True, ""),
    ],
)
def test_of_many_peculiarities_only_the_cause_is_named(vary, is_wrong, when):
    def on_tensors(a, b):
        return isinstance(b, torch.Tensor) and is_wrong(a, b)

    condition, cause = vary(PRODUCT, on_tensors)
    assert (condition.toml, cause.complete) == (when, True)
    assert sum(bool(each.symptom) for each in cause.inside) >= 5
    assert any(not each.symptom for each in cause.outside) == bool(when)


def test_a_layer_norms_gradient_is_wrong_by_rank_and_not_by_broadcasting(vary):
    x = torch.randn(4, 7, 64)
    _, mean, rstd = torch.native_layer_norm(x, [64], None, None, 1e-5)
    given = {"grad_out": torch.randn(4, 7, 64), "input": x, "normalized_shape": [64]}
    given |= {"mean": mean, "rstd": rstd, "weight": torch.randn(64), "bias": None}
    call = Call("native_layer_norm_backward.default", given | {"output_mask": [True, True, False]})
    condition, cause = vary(call, lambda grad, *rest: grad.ndim > 2)
    assert condition.toml == "rank = { min = 3 }"
    assert (cause.outside[0].steps[-1], cause.outside[0].symptom) == ("merged-dims", None)


@pytest.mark.parametrize(
    ("is_wrong", "when"),
    [
        (lambda x: 0 in x.stride() and x.numel() > 1, "expanded = true"),
        (lambda x: not x.is_contiguous(), "contiguous = false"),
    ],
)
def test_the_passing_side_tells_a_narrow_cause_from_a_wide_one(vary, is_wrong, when):
    call = Call("neg.default", {"self": torch.randn(6).expand(4, 6)})
    assert vary(call, is_wrong)[0].toml == when


@pytest.mark.parametrize(
    "is_wrong", [lambda x: x.numel() > 4096, lambda x: x.ndim and x.size(-1) > 4096]
)
def test_a_bound_on_size_covers_the_smallest_call_that_fails(vary, is_wrong):
    condition, _ = vary(Call("neg.default", {"self": torch.randn(20, 5000)}), is_wrong)
    assert condition.get("numel").min <= 4097
    assert len(condition) == 1


def test_a_dimension_is_no_cause_if_another_spelling_of_it_fails_too(vary):
    call = Call("cumsum.default", {"self": torch.randn(4, 6), "dim": 0})
    condition, cause = vary(call, lambda x, dim, dtype: x.ndim > 1 and dim in (0, -x.ndim))
    assert condition.get("args.dim") is None
    assert ("argument:dim=-2", "wrong-result") in [(v.steps[-1], v.symptom) for v in cause.inside]


def test_a_scalar_argument_can_be_the_cause(vary):
    call = Call("add.out", {"self": odd(4, 6), "other": odd(4, 6), "alpha": 3, "out": odd(4, 6)})
    assert vary(call, lambda a, b, alpha, out: alpha > 1)[0].toml == "args.alpha = { min = 2 }"


def test_negative_indices_exclude_the_op(vary):
    given = {"self": odd(4, 9, 16), "indices": [None, torch.tensor([0, -1, 3, -4])]}
    condition, cause = vary(Call("index.Tensor", given), lambda x, at: (at[-1].cpu() < 0).any())
    assert (condition.toml, cause.depends_on) == ("", "values")


def test_nan_excludes_the_dtypes_that_can_hold_it(vary):
    (x := odd(4, 6))[1, 2] = torch.nan
    is_wrong = lambda x: x.is_floating_point() and x.cpu().isnan().any()  # noqa: E731
    condition, cause = vary(Call("neg.default", {"self": x}), is_wrong)
    assert (condition.toml, cause.depends_on) == ('dtypes = ["floating"]', "values")


def test_a_call_that_passes_alone_excludes_the_op(vary):
    condition, cause = vary(PRODUCT, lambda a, b: False)
    assert (condition.toml, cause.depends_on) == ("", "program")


def test_another_fault_is_reported_and_does_not_blur_the_cause(vary):
    call = Call("neg.default", {"self": torch.randn(3, 4, 6)})
    condition, cause = vary(call, lambda x: x.ndim > 2 or x.data_ptr() % 16)
    assert condition.toml == "rank = { min = 3 }"
    assert [each.steps[-1] for each in cause.outside if each.symptom] == ["misaligned"]


@pytest.mark.parametrize("budget", [1, 8, 12])
def test_too_few_variations_widen_the_condition(vary, budget):
    halves = (torch.float16, torch.bfloat16)
    condition, cause = vary(PRODUCT, lambda a, b: a.dtype in halves, budget)
    assert (condition.get("dtypes"), cause.complete) == (None, False)


def test_a_tested_condition_takes_the_place_of_a_coincidence(vary):
    findings, trial = Findings(), trial_of(PRODUCT).model_copy(update={"verdict": "failed"})
    findings.on_record(Record(failure=Failure(trial=trial)))
    findings.learn()
    assert findings.diverted[PRODUCT.key][0].get("rank") is None
    assert findings.to_vary() == {PRODUCT.key: [trial]}
    findings.explain(PRODUCT.key, [vary(PRODUCT, lambda a, b: a.ndim >= 3)])
    findings.on_record(Record(failure=Failure(trial=trial)))
    findings.learn()
    assert [each.toml for each in findings.diverted[PRODUCT.key]] == ["rank = { min = 3 }"]
    assert findings.to_vary() == {}


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[..., ::2],
        lambda x: x[:, 1:, :3],
        lambda x: x[:, :1].expand(-1, 5, -1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float64])
def test_a_layout_survives_a_new_shape_and_dtype(view, dtype):
    def traits(t):
        order = sorted(range(t.ndim), key=t.stride)
        return order, t.is_contiguous(), 0 in t.stride(), bool(misalignment(t))

    model, values = view(torch.ones(3, 4, 6)), torch.full((7, 9, 5), 2, dtype=dtype)
    assert traits(copy := layouts.like(values, model)) == traits(model)
    assert torch.equal(copy, values)
