"""A call that meets a condition goes to the previous kernel, and gets exactly its answer."""

import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import exclude

from flagreg.compat import ops
from flagreg.dispatch import evaluator
from flagreg.manifest.conditions import When
from flagreg.rules import inventory
from flagreg.rules.applicability import contradiction, obstacle
from flagreg.rules.conditions import Condition


def t(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to("flagos")


half = torch.float16
# The condition, the op, a call that meets it, and a call that does not.
CASES = [
    ('dtypes = ["float16"]', "add.Tensor", lambda: t(2) + t(2, dtype=half), lambda: t(2) + t(2)),
    ('dtypes = ["integer"]', "abs.default", lambda: abs(t(2).int()), lambda: abs(t(2))),
    (
        'all-dtypes = ["float16"]',
        "add.Tensor",
        lambda: t(2, dtype=half) + 1,
        lambda: t(2) + t(2, dtype=half),
    ),
    ("mixed-dtypes = true", "add.Tensor", lambda: t(2) + t(2, dtype=half), lambda: t(2) + 1),
    ("mixed-devices = true", "add.Tensor", lambda: t(2) + torch.tensor(1.0), lambda: t(2) + t()),
    ("contiguous = false", "abs.default", lambda: abs(t(2, 3).T), lambda: abs(t(2, 3))),
    ("expanded = true", "abs.default", lambda: abs(t(1).expand(3)), lambda: abs(t(2, 3).T)),
    ("aligned = false", "abs.default", lambda: abs(t(8)[1:]), lambda: abs(t(8)[4:])),
    (
        "mixed-shapes = true",
        "exp.out",
        lambda: torch.exp(t(2), out=t(0)),
        lambda: torch.exp(t(2), out=t(2)),
    ),
    ("empty = true", "abs.default", lambda: abs(t(0, 2)), lambda: abs(t())),
    ("broadcasting = true", "add.Tensor", lambda: t(2, 1) + t(2), lambda: t(2) + t(2)),
    ("scalar = true", "add.Tensor", lambda: t(2) + 1, lambda: t(2) + t()),
    ("rank = 0", "abs.default", lambda: abs(t()), lambda: abs(t(1))),
    ("numel = { max = 4 }", "add.Tensor", lambda: t(4) + t(1), lambda: t(5) + t(1)),
    (
        'args = { approximate = "none" }',
        "gelu.default",
        lambda: F.gelu(t(2)),
        lambda: F.gelu(t(2), approximate="tanh"),
    ),
    (
        "args = { alpha = [2, { min = 5 }] }",
        "add.Tensor",
        lambda: t(2).add(t(2), alpha=7),
        lambda: t(2).add(t(2), alpha=3),
    ),
    ("args = { dim = [[1]] }", "mean.dim", lambda: t(2, 2).mean(1), lambda: t(2, 2).mean(0)),
    (
        'args = { dtype = "float16" }',
        "sum.default",
        lambda: t(2).sum(dtype=half),
        lambda: t(2).sum(),
    ),
    (
        'absent = ["weight"]',
        "native_layer_norm.default",
        lambda: F.layer_norm(t(2, 4), (4,)),
        lambda: F.layer_norm(t(2, 4), (4,), t(4), t(4)),
    ),
    (
        "empty = true",
        "cat.default",
        lambda: torch.cat([t(2), t(0)]),
        lambda: torch.cat([t(2), t(2)]),
    ),
    (
        "contiguous = false",
        "mm.out",
        lambda: torch.mm(t(2, 2), t(2, 2), out=t(2, 2).T),
        lambda: torch.mm(t(2, 2), t(2, 2), out=t(2, 2)),
    ),
    (
        "rank = 1, scalar = true",
        "add.Tensor",
        lambda: t(2) + 1,
        lambda: t(2, 2) + 1,
    ),
    ("bool-scalar = true", "add.Tensor", lambda: t(2) + True, lambda: t(2) + 1),
    ("bool-scalar = true", "eq.Scalar", lambda: t(2) == True, lambda: t(2) == 1),  # noqa: E712
    ("wide-scalar = true", "add.Tensor", lambda: t(2).half() + 65536, lambda: t(2) + 65536),
    ("wide-scalar = true", "add.Tensor", lambda: t(2).half() + 2049, lambda: t(2).half() + 0.1),
    ("wide-scalar = true", "eq.Scalar", lambda: t(2).char() == 128, lambda: t(2).char() == -128),
    ("wide-scalar = true", "eq.Scalar", lambda: t(2) == 1e39, lambda: t(2) == torch.inf),
    (
        "inexact-scalar = true",
        "eq.Scalar",
        lambda: t(2).half() == 2**-25,
        lambda: t(2).half() == 2**-24,
    ),
    ("inexact-scalar = true", "eq.Scalar", lambda: t(2).int() == 2.0, lambda: t(2).int() == 2),
    ("complex-scalar = true", "add.Tensor", lambda: t(2) + 1j, lambda: t(2) + 1.0),
    (
        "lazy-bits = true",
        "resolve_neg.default",
        lambda: torch._neg_view(t(2)).resolve_neg(),
        lambda: t(2).resolve_neg(),
    ),
    ("dense = false", "abs.default", lambda: abs(t(2, 4)[:, :3]), lambda: abs(t(2, 3).T)),
    ("aligned-strides = false", "abs.default", lambda: abs(t(4, 3).T), lambda: abs(t(3, 4).T)),
    ("span = { min = 5 }", "abs.default", lambda: abs(t(6)[::5]), lambda: abs(t(6)[:4])),
    ("shape.other.0 = 2", "add.Tensor", lambda: t(1) + t(2), lambda: t(2) + t()),
    ("shape.self.-1 = { min = 3 }", "abs.default", lambda: abs(t(2, 3)), lambda: abs(t(3, 2))),
    ("shape.other.numel = 4", "add.Tensor", lambda: t(1) + t(2, 2), lambda: t(4) + t(1)),
    (
        'given = ["weight"]',
        "native_layer_norm.default",
        lambda: F.layer_norm(t(2, 4), (4,), t(4), t(4)),
        lambda: F.layer_norm(t(2, 4), (4,)),
    ),
]


@pytest.mark.parametrize(("when", "key", "meets", "misses"), CASES, ids=[c[0] for c in CASES])
def test_condition(activate, no_envelopes, when, key, meets, misses):
    act = activate(exclude(key, when=when))
    meets()
    assert act.stats()[key] == {"kernel": 0, "diverted": 1}
    misses()
    assert act.stats()[key] == {"kernel": 1, "diverted": 1}


def shifted(x):
    return x[1:].add_(x[:-1])


@pytest.mark.parametrize(
    ("when", "meets", "error", "misses"),
    [
        (
            "overlapping",
            lambda: shifted(t(4)),
            "single memory location",
            lambda: (x := t(4)).add_(x),
        ),
        ("overlapping", lambda: t(1).expand(3).add_(1), "single memory", lambda: t(3).add_(t(1))),
        ("unsafe-cast", lambda: t(2).int().add_(0.5), "can't be cast", lambda: t(2).add_(1)),
        ("refused", lambda: t(2).add_(t(3)), "must match", lambda: t(2).add_(t(1))),
    ],
)
def test_a_call_that_pytorch_refuses_gets_its_error(activate, when, meets, error, misses):
    act = activate(exclude("add_.Tensor", when=f"{when} = true"))
    with pytest.raises(RuntimeError, match=error):
        meets()
    misses()
    assert act.stats()["add_.Tensor"]["kernel"] == 1


@pytest.mark.parametrize(
    ("asked", "holds"),
    [
        ({"dtype": torch.half, "device": torch.device("cpu"), "layout": torch.strided}, False),
        ({"memory_format": torch.preserve_format, "pin_memory": False}, False),
        ({"memory_format": torch.contiguous_format}, True),
        ({"device": torch.device("meta")}, True),
        ({"layout": torch.sparse_coo}, True),
        ({"pin_memory": True}, True),
    ],
)
def test_tensor_options(asked, holds):
    condition = Condition.parse("tensor-options = true")
    test = evaluator.any_of([condition], ops.op("zeros_like.default"), None)
    assert bool(test((torch.ones(2),), asked)) == holds


def test_capturing(activate, monkeypatch):
    capturing = [False]
    monkeypatch.setattr(torch.flagos, "is_current_stream_capturing", lambda: capturing[0])
    act = activate(exclude("abs", when="capturing = true"))
    abs(t(2))
    capturing[0] = True
    abs(t(2))
    assert act.stats()["abs.default"] == {"kernel": 1, "diverted": 1}


OPERATORS = {
    "add": (operator.add, operator.iadd),
    "sub": (operator.sub, operator.isub),
    "mul": (operator.mul, operator.imul),
    "div": (operator.truediv, operator.itruediv),
    "remainder": (operator.mod, operator.imod),
    "floor_divide": (operator.floordiv, operator.ifloordiv),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_python_scalars_keep_their_promotion_and_rounding(activate, name):
    act = activate(
        '[[drop]]\nid = "float-modulo"\nreason = "To divert it instead."\n'
        + exclude(name, when="rank = 1")
    )
    plain, in_place = OPERATORS[name]
    for dtype, number in ((half, 0.1), (torch.bfloat16, 3), (torch.int32, 2.5), (torch.int8, 3)):
        x = (torch.randn(64) * 50).to(dtype)
        result, expected = plain(x.to("flagos"), number).cpu(), plain(x, number)
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
    x = torch.randn(64, dtype=half)
    y = x.to("flagos")
    assert in_place(y, 0.1) is y
    assert torch.equal(y.cpu(), in_place(x, 0.1))
    assert sum(calls["diverted"] for calls in act.stats().values()) >= 5
    assert not any(calls["kernel"] for key, calls in act.stats().items() if key.startswith(name))


def test_a_diverted_out_call_resizes_and_returns_out(activate):
    act = activate(exclude("mm", when="rank = 2"))
    a, out = t(3, 3), t(0)
    assert torch.mm(a, a, out=out) is out
    torch.testing.assert_close(out.cpu(), a.cpu() @ a.cpu())
    assert act.stats()["mm.out"] == {"kernel": 0, "diverted": 1}


def test_a_diverted_call_has_its_gradient(activate):
    activate(exclude("mul", when="rank = 1"))
    x = t(3).requires_grad_()
    (x * x * 2).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), 4 * x.detach().cpu())


def test_text_from_a_manifest_is_never_run(activate):
    act = activate(exclude("gelu", when="""args = { approximate = "') or 1 / 0 or ('" }"""))
    F.gelu(t(2))
    assert act.stats()["gelu.default"]["kernel"] == 1


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=2))
    dtype = draw(st.sampled_from([torch.float32, half, torch.int32]))
    layouts = [lambda x: x, torch.Tensor.t, lambda x: x.new_zeros(()).expand(shape)]
    device = draw(st.sampled_from(["cpu", "cpu", "meta"]))
    return draw(st.sampled_from(layouts))(torch.zeros(shape, dtype=dtype, device=device))


def stretched(x):
    return x.numel() > 1 and 0 in [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1]


# Each condition as its documentation words it, given a value, the inputs and all the operands.
MEANINGS = {
    "dtypes": lambda v, ins, ops: any(str(x.dtype)[6:] in v for x in ops),
    "all-dtypes": lambda v, ins, ops: all(str(x.dtype)[6:] in v for x in ins),
    "mixed-dtypes": lambda v, ins, ops: v == (len({x.dtype for x in ops}) > 1),
    "mixed-devices": lambda v, ins, ops: v == (len({x.device for x in ops}) > 1),
    "contiguous": lambda v, ins, ops: v == all(x.is_contiguous() for x in ops),
    "expanded": lambda v, ins, ops: v == any(map(stretched, ops)),
    "empty": lambda v, ins, ops: v == any(x.numel() == 0 for x in ins),
    "broadcasting": lambda v, ins, ops: v == (len({x.shape for x in ins}) > 1),
    "rank": lambda v, ins, ops: any(v["min"] <= x.ndim <= v["max"] for x in ins),
    "numel": lambda v, ins, ops: v["min"] <= max(x.numel() for x in ins) <= v["max"],
}
ranges = st.fixed_dictionaries({"min": st.integers(0, 2), "max": st.integers(0, 6)})
dtypes = st.lists(st.sampled_from(["float32", "float16", "int32"]), min_size=1)
VALUES = {"dtypes": dtypes, "all-dtypes": dtypes, "rank": ranges, "numel": ranges}
conditions = st.lists(st.sampled_from(list(MEANINGS)), min_size=1, max_size=2).flatmap(
    lambda names: st.fixed_dictionaries({name: VALUES.get(name, st.booleans()) for name in names})
)


@given(conditions, conditions, tensors(), tensors(), tensors())
def test_conditions_mean_what_they_say(condition, wider, a, b, out):
    when, other = (Condition.of(When.model_validate(each)) for each in (condition, wider))
    assert Condition.parse(when.toml) == when
    calls = [
        ("abs.default", (a,), {}, [a]),
        ("add.Tensor", (a, 2), {}, [a]),
        ("add.Tensor", (2, a), {}, [a]),
        ("add.out", (a, b), {"out": out}, [a, b]),
        ("clamp.Tensor", (a, None, b), {}, [a, b]),
        ("cat.out", ([a, b],), {"out": out}, [a, b]),
    ]
    for key, args, kwargs, inputs in calls:
        op, operands = ops.op(key), [*inputs, *kwargs.values()]
        expected = all(MEANINGS[name](value, inputs, operands) for name, value in condition.items())
        assert bool(evaluator.any_of([when], op, None)(args, kwargs)) == expected
        if expected:  # what `check` concludes without a call must agree
            assert not contradiction(when)
            assert not obstacle(when, op.arguments)
            if other.covers(when):
                assert evaluator.any_of([other], op, None)(args, kwargs)


def test_torch_the_inventory_and_the_reader_of_older_inventories_agree_on_arguments():
    bundled = inventory.load()
    older = bundled.model_copy(update={"arguments": {}})
    live = [key for key, text in ops.schemas().items() if bundled.aten.get(key) == text]
    assert (len(live) > 2500, bundled.arguments.keys()) == (True, bundled.aten.keys())
    for key in live:
        assert ops.arguments(key) == bundled.arguments_of(key) == older.arguments_of(key)
