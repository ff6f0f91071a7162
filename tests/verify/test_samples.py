import math
from dataclasses import replace

import torch
from support import forked

from flagreg.testing.calls import Call
from flagreg.testing.proposals import facts as finding
from flagreg.testing.samples import bases, generator
from flagreg.testing.samples.variations import KINDS


def facts(call):
    return {clause.toml() for clause in finding.facts(call)}


def calls(key, seed=0, scale=generator.SIMULATOR):
    """The op's samples that can be built, by spec."""
    samples = generator.SampleGenerator(key, bases.collect(key, seed), seed, scale)
    built = {}
    for spec in samples.specs(1):
        try:
            built[spec] = samples.build(spec)
        except Exception:
            continue
    return built


def every_kind_is_what_it_says():
    built = calls("add.out")
    added = {dtype for dtype in generator.DTYPES if not dtype.startswith("float8")}
    assert {spec.dtype for spec in built if not spec.steps} == added
    promises = {
        "transposed": "contiguous = false",
        "sliced": "contiguous = false",
        "expanded": "expanded = true",
        "misaligned": "aligned = false",
        "broadcasting": "broadcasting = true",
        "0-dim": "rank = 0",
        "empty": "empty = true",
        "mixed-dtypes": "mixed-dtypes = true",
        "cpu-scalar": "mixed-devices = true",
        "out-shape": "mixed-shapes = true",
        "narrowed": "contiguous = false",
        "negative-view": "lazy-bits = true",
        "overlapping": "overlapping = true",
        "several-blocks": "numel = { min = 1025 }",
    }
    single = {
        r: call for r, call in built.items() if (r.dtype, r.base, len(r.steps)) == ("float32", 0, 1)
    }
    ordinary = facts(built[generator.SampleSpec("float32")])
    for kind, fact in promises.items():
        assert fact not in ordinary
        assert any(fact in facts(call) for r, call in single.items() if r.kinds == (kind,)), kind
    values = {r.kinds[0]: call.arguments for r, call in single.items()}
    assert values["nan"]["self"].isnan().any()
    assert values["infinity"]["self"].isinf().any()
    assert values["large"]["self"].abs().max() > 255  # its square overflows float16
    assert not (values["exact-multiples"]["self"] % values["exact-multiples"]["other"]).any()
    assert any("scalar = true" in facts(call) for call in single.values())


def ops_with_no_entry_get_samples():
    for key in ("gelu_backward.default", "_index_put_impl_.default", "native_dropout.default"):
        assert len(calls(key)) > 10, key
    assert any(call.value("weight") is None for call in calls("rms_norm.default").values())


def the_seed_decides_the_samples():
    def first(seed):
        return calls("mul.Tensor", seed)[generator.SampleSpec("float32")].arguments["self"]

    assert torch.equal(first(0), first(0))
    assert not torch.equal(first(0), first(1))
    assert calls("mul.Tensor", 0).keys() != calls("mul.Tensor", 1).keys()


def no_sample_is_enormous():
    for key in ("rand.default", "eye.default", "bincount.default", "one_hot.default"):
        for call in calls(key).values():
            assert math.prod(call.value("size", [call.value("n", 1)] * 2)) < 2**22, call
            assert all(
                not t.numel() or t.double().nan_to_num(0, 0).max() < 2**20
                for t in call.inputs.values()
            ), call
    for call in bases.error_inputs("arange.default"):
        assert not 2**22 <= call.value("end") < math.inf, call
    for call in calls("mm.default").values():
        assert math.prod(call.value("self").shape[:1] + call.value("mat2").shape[1:]) <= 2**22, call


def every_size_goes_past_each_grid_limit():
    scale = replace(generator.SIMULATOR, grid_limits=(65_535, 255, 255))
    long = [call for spec, call in calls("bmm.default", 0, scale).items() if "long" in spec.kinds]
    for dim in range(3):
        sizes = {call.value("self").size(dim) for call in long}
        assert any(255 < size < 300 for size in sizes), dim
        assert any(65_535 < size < 66_000 for size in sizes), dim


def a_number_is_also_a_bool():
    found = {call.dtype for call in calls("div.Tensor").values() if call.value("other") is True}
    assert found == {"float32", "int32", "bool"}


def foreach_lists_are_short_and_agree():
    for call in bases.collect("_foreach_add.ScalarList", 0)[torch.float64]:
        assert 0 < len(call.value("self")) == len(call.value("scalars")) <= 3


@forked
def test_samples():
    """In one process of its own: importing OpInfo is slow, and changes torch's global flags."""
    every_kind_is_what_it_says()
    ops_with_no_entry_get_samples()
    the_seed_decides_the_samples()
    no_sample_is_enormous()
    every_size_goes_past_each_grid_limit()
    a_number_is_also_a_bool()
    foreach_lists_are_short_and_agree()


def test_nan_reaches_what_a_pointwise_backward_saved():
    grad, saved = torch.ones(2, 6)
    call = Call("threshold_backward.default", {"grad_output": grad, "self": saved, "threshold": 0})
    grad, saved = KINDS["nan"].apply(call, "").data.values()
    assert (saved.isnan() & ~grad.isnan()).any()
