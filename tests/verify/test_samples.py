import math

import torch
from support import isolated

from flagreg.verify.facts import facts
from flagreg.verify.samples import bases, recipes


def calls(key, seed=0):
    """The op's samples that can be built, by recipe."""
    cookbook = recipes.Cookbook(key, bases.collect(key, seed), seed, recipes.SIMULATOR)
    built = {}
    for recipe in cookbook.recipes(1):
        try:
            built[recipe] = cookbook.build(recipe)
        except Exception:
            continue
    return built


def every_kind_is_what_it_says():
    built = calls("add.out")
    assert {recipe.dtype for recipe in built if not recipe.steps} == set(recipes.DTYPES)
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
        "several-blocks": "numel = { min = 1025 }",
    }
    single = {
        r: call for r, call in built.items() if (r.dtype, r.base, len(r.steps)) == ("float32", 0, 1)
    }
    ordinary = facts(built[recipes.Recipe("float32")])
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
        return calls("mul.Tensor", seed)[recipes.Recipe("float32")].arguments["self"]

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


@isolated
def test_samples():
    """In one process of its own: importing OpInfo is slow, and changes torch's global flags."""
    every_kind_is_what_it_says()
    ops_with_no_entry_get_samples()
    the_seed_decides_the_samples()
    no_sample_is_enormous()
