"""Each remedy, on simulated gcu300, against kernels that are planted to need it."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import exclude, left_the_device, places

import flagreg
from flagreg import FlagregWarning
from flagreg.aten.names import family
from flagreg.compat import ops
from flagreg.dispatch import traits
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.prediction import Declined, predict

DEVICE = "flagos"


def entry(*names, instead, when=None, name="mine"):
    return exclude(*names, when=when, more=f'id = "{name}"\ninstead = [{instead}]')


def same(ours, right, **options):
    torch.testing.assert_close(ours, right, check_device=False, check_stride=True, **options)


@pytest.fixture
def spy(plant):
    """Plants a kernel that computes on the CPU, and keeps the operands that it was given."""

    def spy(key, function):
        seen = []

        def kernel(*args, **kwargs):
            seen.append([*args, *kwargs.values()])
            on_cpu = (each.cpu() if torch.is_tensor(each) else each for each in args)
            result = function(*on_cpu).contiguous().to(DEVICE)
            target = kwargs.get("out", args[0] if key.split(".")[0].endswith("_") else None)
            return result if target is None else target.copy_(result)

        plant(key, kernel)
        return seen

    return spy


def test_normalise_copies_only_the_operand_at_fault_and_restores_the_layout(repair, spy):
    seen = spy("hypot", torch.hypot)
    act = repair(drop_bans() + entry("hypot", when="contiguous = false", instead='"normalise"'))
    x, y = torch.rand(3, 4), torch.rand(3, 4)
    ours = x.T.contiguous().to(DEVICE).T, y.to(DEVICE)
    same(torch.hypot(*ours), torch.hypot(x.T.contiguous().T, y))
    assert seen[0][0].is_contiguous()
    assert seen[0][1] is ours[1]
    assert places(act) == {("hypot.default", "provider", "mine"): 1}


def drop_bans():
    return '[[drop]]\nid = "nan-dropped"\nreason = "A kernel is planted in its place."\n'


def test_normalise_writes_back_in_place_and_resizes_out(repair, spy):
    spy("tan_", torch.tan), spy("hypot.out", torch.hypot)
    body = entry("tan", when="contiguous = false", instead='"normalise"')
    body += entry("hypot", when="mixed-shapes = true", instead='"normalise"', name="other")
    act = repair(drop_bans() + body)
    x = torch.rand(4, 6)
    ours, out = x.to(DEVICE), torch.empty(0, device=DEVICE)
    view = ours[:, ::2]
    assert view.tan_() is view
    x[:, ::2].tan_()
    same(ours, x)
    assert torch.hypot(ours, ours[0], out=out) is out
    same(out, torch.hypot(x, x[0]))
    assert not left_the_device(act)


@pytest.mark.parametrize(
    ("when", "make", "is_plain"),
    [
        ("mixed-dtypes = true", lambda x: (x.half(), x.int()), lambda a, b: a.dtype == b.dtype),
        ("broadcasting = true", lambda x: (x, x[0, 0].double()), lambda a, b: a.shape == b.shape),
        ("mixed-devices = true", lambda x: (x, torch.tensor(2.5)), lambda a, b: not b.is_cpu),
        ("scalar = true", lambda x: (x.half() / 999, 1e5), lambda a, b: torch.is_tensor(b)),
        ("rank = 0", lambda x: (x[0, 0], x[1, 1]), lambda a, b: a.ndim == b.ndim == 1),
        ("aligned = false", lambda x: (x[0, 1:], x[0, 1:]), lambda a, b: not a.data_ptr() % 16),
        ('dtypes = ["bfloat16"]', lambda x: [x.bfloat16()] * 2, lambda a, b: a.itemsize == 4),
    ],
)
def test_normalise_ends_each_kind_of_condition(repair, spy, when, make, is_plain):
    seen = spy("mul.Tensor", torch.mul)
    x = torch.rand(3, 4) * 9
    act = repair(entry("mul.Tensor", when=when, instead='"normalise"'))
    left, right = make(x.to(DEVICE))
    seen.clear()
    on_cpu = (each.cpu() if torch.is_tensor(each) else each for each in (left, right))
    same(left * right, torch.mul(*on_cpu))
    assert is_plain(*seen[0])
    assert not left_the_device(act)


def test_normalise_answers_an_empty_call_and_never_returns_an_input(repair, plant):
    plant("flip", lambda x, dims: x if x.numel() else 1 / 0)
    repair(entry("flip", instead='"normalise"'))
    x = torch.ones(1, 3).to(DEVICE)
    assert x[:0].flip(0).shape == (0, 3)
    x.flip(0).zero_()
    assert x.cpu().all()


def test_a_normalised_call_is_held_to_the_other_exclusions(repair, spy):
    seen = spy("tan", torch.tan)
    body = entry("tan", when="contiguous = false", instead='"normalise"')
    act = repair(body + exclude("tan", when="contiguous = true"))
    x = torch.rand(3, 4)
    same(x.to(DEVICE).T.tan(), x.T.tan())
    assert (seen, left_the_device(act)) == ([], {"tan.default"})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.int().clamp_(0.5),
        lambda x: x[0].clamp_min_(x),
        lambda x: x[:1].expand(3, 4).relu_(),
        lambda x: x.view(-1)[1:].clamp_min_(x.view(-1)[:-1]),
        lambda x: x.bool().relu(),
        lambda x: torch.cat([x, x.T]),
        lambda x: x.amax(2),
        lambda x: x.gather(1, torch.tensor([[4]]).to(x.device)),
        lambda x: x[torch.tensor([-4]).to(x.device)],
        lambda x: x.half().fill_(1e9),
    ],
)
def test_a_repair_raises_what_pytorch_raises_and_writes_nothing(repair, call):
    repair()
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.full((3, 4), -1.0))
    x = torch.full((3, 4), -1.0).to(DEVICE)
    with pytest.raises(expected.type):
        call(x).cpu()  # a bad index is raised at the next wait
    assert x.cpu().eq(-1).all()


def test_decompose_counts_as_its_parts_and_rounds_once(repair):
    act = repair(entry("silu", instead='"decompose"'))
    x = torch.randn(50).bfloat16()
    same(F.silu(x.to(DEVICE)), F.silu(x.float()).bfloat16(), atol=0, rtol=0)
    assert {op for op, *_ in places(act)} == {"sigmoid.default", "mul.Tensor"}
    assert not left_the_device(act)


def test_a_decomposition_that_leads_back_to_its_op_goes_on(repair):
    act = repair(entry("erf", instead='"decompose"'))
    x = torch.randn(5)
    same(x.to(DEVICE).erf(), x.erf())
    assert places(act) == {("erf.default", "cpu", "mine"): 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool])
@pytest.mark.parametrize("rows", [3, 1])
def test_no_remedy_takes_a_dropout_mask_that_is_not_bool(repair, dtype, rows):
    act, backward = repair(), torch.ops.aten.native_dropout_backward
    grad, mask = torch.arange(12).view(4, 3).to(dtype), torch.arange(rows * 4.0).view(rows, 4)
    ours = backward(grad.to(DEVICE).T, mask.double().to(DEVICE), 1.25)
    same(ours, backward(grad.T, mask.double(), 1.25))
    assert left_the_device(act) == {"native_dropout_backward.default"}


def test_a_cast_comes_before_portable_arithmetic_and_only_on_request(repair):
    x = torch.tensor([3, -4])
    act = repair()
    same(x.to(DEVICE).abs(), x.abs())
    assert places(act) == {("abs.default", "vendored", "portable-arithmetic"): 1}
    act = repair(entry("abs", when='dtypes = ["int64"]', instead='{ cast.int64 = "int32" }'))
    same(x.to(DEVICE).abs(), x.abs())
    same(x.to(DEVICE).abs_(), x.abs())
    assert {via for _, via, _ in places(act)} == {"provider"}


def test_a_kernel_serves_every_form_inside_its_envelope(repair, tmp_path):
    (folder := tmp_path / "vendor" / "mine").mkdir(parents=True)
    (folder / "fix.py").write_text("def erf(x): return x.new_empty(x.shape).copy_(x.cpu() + 7)")
    table = '[aten-kernel.fix]\nentry = "mine.fix:erf"\nenvelope.numel.max = 4\n'
    with pytest.warns(FlagregWarning, match="provenance"):
        act = repair(table + entry("erf", instead='{ kernel = "fix" }'))
    x = torch.zeros(5).to(DEVICE)
    assert x[:2].erf().tolist() == torch.erf(x[:2], out=x.new_empty(0)).tolist() == [7, 7]
    x[1:3].erf_()
    assert x.tolist() == [0, 7, 7, 0, 0]
    assert x.erf().tolist() == [0, 1, 1, 0, 0]
    assert [via for _, via, _ in places(act)] == ["cpu", *["vendored"] * 3]


@pytest.mark.parametrize("body", ['[provider]\nrepairs = "never"', exclude("relu", "cat.default")])
def test_an_overlay_can_send_repaired_ops_to_the_previous_kernel(repair, body):
    act = repair(body)
    x = torch.randn(3).to(DEVICE)
    torch.cat([x, x]).relu_()
    assert left_the_device(act) == {"cat.default", "relu_.default"}


def test_a_kernel_that_raises_is_repaired_before_it_leaves_the_device(repair, plant):
    plant("sqrt", lambda x: 1 / 0), plant("_softmax", lambda *args: 1 / 0)
    act, x = repair(), torch.rand(2, 5)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always", FlagregWarning)
        same(x.to(DEVICE).sqrt().softmax(-1), x.sqrt().softmax(-1))
    assert sum("fell back" in str(warning.message) for warning in shown) == 2
    assert act.stats()["sqrt.default"]["fallback"] == 1
    assert places(act)["sqrt.default", "vendored", "portable-core"] == 1
    assert not left_the_device(act)


@pytest.mark.parametrize(
    ("provider", "via"),
    [
        ("", "native"),
        ('repairs = "always"', "native"),
        ('repairs = "always"\nexisting-kernels = "override"', "vendored"),
    ],
)
def test_the_hosts_own_kernel_is_kept_unless_the_manifest_says_twice(repair, provider, via):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("asin", lambda x: x.cpu().asin().to(DEVICE), "PrivateUse1")
        with repair(f"[provider]\n{provider}") as act:
            torch.zeros(2).to(DEVICE).asin()
    assert [place[:2] for place in places(act)] == [("asin.default", via)]
    assert ("1 on the device's own kernels" in act.report()) == (via == "native")


def test_the_bare_host_has_no_convolution(repair):
    repair('[provider]\nrepairs = "never"')
    with pytest.raises(NotImplementedError, match="overrideable"):
        F.conv1d(torch.ones(1, 1, 3).to(DEVICE), torch.ones(1, 1, 2).to(DEVICE))


def test_a_power_of_bools_is_declined_since_the_meta_kernel_has_its_dtype_wrong():
    power, flags = ops.op("pow.Tensor_Scalar"), torch.tensor([True, False])
    assert predict(power, {"self": flags, "exponent": 2})[0].dtype == flags.pow(2).dtype
    with pytest.raises(Declined, match="refuse"):
        predict(power, {"self": flags, "exponent": True})


def test_each_op_that_has_a_trait_exists():
    known = {name for op in ops.everything() for name in (op.key, family(op.key))}
    for trait, names in traits.OPS.items():
        lacking = set(names) - known
        # That list pairs each forward with a backward, of which some are composites.
        assert not lacking or trait is traits.Trait.KEEPS_CHANNELS_LAST, lacking


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.nn.functional.pad(x.half(), (1, 1), value=65536),
        lambda x: x.index_add(0, x.new_zeros(2, dtype=torch.long), x[0, :2]),
        lambda x: x.index_add(1, x.new_zeros(2, dtype=torch.long), x[:1, :2]),
        lambda x: torch.normal(0.0, x.view(-1)[1:], out=x.view(-1)[:-1]),
    ],
)
def test_a_call_that_only_a_real_kernel_refuses_is_refused(simulator, call):
    with flagreg.activate("gcu300", simulate=True, strict=True) as act:
        for device in ("cpu", act.device):
            with pytest.raises(RuntimeError):
                call(torch.ones(3, 4, device=device))


def test_an_empty_call_of_a_decomposed_op_is_answered(repair):
    repair()
    x = torch.empty(3, 0)
    same(x.to(DEVICE).round(decimals=2), x.round(decimals=2))


def test_a_cross_product_with_int64_is_not_promoted(repair):
    repair()
    x = torch.rand(5, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        torch.linalg.cross(x, x.long())


@pytest.mark.parametrize("key", ["gt.Scalar", "le.Scalar", "eq.Scalar", "pow.Tensor_Scalar"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_normalise_rounds_a_number_before_it_widens_the_data(repair, spy, key, dtype):
    function, when = getattr(torch, family(key)), 'dtypes = ["float16", "bfloat16"]'
    seen = spy(key, function)
    repair(entry(key, when=when, instead='"normalise"'))
    x = torch.tensor([0.1, 0.3, 0.5, 7], dtype=dtype)
    for number in (0.1, 0.3):
        same(function(x.to(DEVICE), number), function(x, number), rtol=0, atol=0)
    assert [call[0].dtype for call in seen] == [torch.float32] * 2


@pytest.mark.parametrize(("shape", "count"), [((2,), 0), ((3, 2), 0), ((0, 5), 9)])
def test_an_impossible_draw_is_declined_though_its_result_would_be_empty(shape, count):
    with pytest.raises(RuntimeError, match="cannot sample"):
        torch.ones(shape).multinomial(count)
    with pytest.raises(Declined):
        predict(ops.op("multinomial.default"), {"self": torch.ones(shape), "num_samples": count})


@pytest.mark.parametrize("key", ["full.default", "new_full.default"])
def test_a_fill_that_overflows_is_declined_so_that_no_wider_dtype_takes_it(key):
    given = {"self": torch.ones(1)} if key.startswith("new") else {}
    given |= {"size": [3], "dtype": torch.float16}
    assert predict(ops.op(key), given | {"fill_value": 65504})[0].dtype == torch.float16
    with pytest.raises(Declined):
        predict(ops.op(key), given | {"fill_value": 65536})


def test_an_operand_is_not_copied_for_an_op_that_returns_it():
    call = Call(ops.op("lift.default"), {"self": torch.ones(1).expand(3)}, nullcontext)
    with pytest.raises(Declined, match="share its operand's memory"):
        call.rewritten(lambda _, value: value.contiguous(), torch.ops.aten.lift)
