"""flagreg.attention: the default backend, the envelope, the custom op and both Gluon kernels."""

import itertools
import math
import re
import sys

import pytest
import sdpa
import torch
import torch.nn.functional as F
from attending import gluon, is_right, operands, reference, strided, vendored_module
from replaying import repairing
from support import ROOT, execute
from targets import BOTH, HARDWARE, SIMULATED, decibels, on

import flagreg
from flagreg.compat import triton_ir
from flagreg.dispatch import vendored

KERNEL = "[kernel.attention.gluon]\n"
ENVELOPE = "[kernel.attention.gluon.envelope]\n"


def configurations(module):
    for width, general in module.GENERAL.items():
        yield from ((width, c) for c in dict.fromkeys([*general, module.SHORT_CAUSAL[width]]))


# The default backend


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("Sq", "Skv"), [(5, 5), (3, 7), (1, 7)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_default_needs_no_manifest_and_aligns_bottom_right(causal, Sq, Skv, layout):
    tensors = operands(2, Sq, Skv, 4, 2, 6, torch.float32)
    tensors = [t.transpose(1, 2) if layout == "bhsd" else t for t in tensors]
    options = {"causal": causal, "scale": 0.3, "layout": layout}
    result = flagreg.attention(*tensors, **options)
    torch.testing.assert_close(result, reference(*tensors, **options).float())


def test_the_default_is_differentiable():
    q, k, v = (t.requires_grad_() for t in operands(1, 3, 4, 2, 1, 4, torch.float64))
    assert torch.autograd.gradcheck(lambda *qkv: flagreg.attention(*qkv, causal=True), (q, k, v))


def test_the_default_refuses_what_has_no_meaning():
    with pytest.raises(flagreg.EnvelopeError, match="Sq is 5 and Skv is 4"):
        flagreg.attention(*operands(Sq=5, Skv=4), causal=True)
    with pytest.raises(flagreg.EnvelopeError, match="4 axes"):
        flagreg.attention(*(t[0] for t in operands()))
    with pytest.raises(ValueError, match="layout"):
        flagreg.attention(*operands(), layout="sbhd")


def test_a_pin_with_no_manifest_does_not_fall_back():
    with pytest.raises(flagreg.EnvelopeError, match="no manifest is active"):
        gluon(*operands())


@on(*BOTH)
@pytest.mark.parametrize(("Sq", "Skv", "Hkv"), [(64, 64, 2), (24, 64, 1), (1, 64, 1)])
def test_gluon_is_never_chosen_unless_it_is_pinned(target, Sq, Skv, Hkv):
    tensors = operands(Sq=Sq, Skv=Skv, Hkv=Hkv)
    with target.activate():
        placed = target.put(*tensors)
        with target.launches() as launched:
            assert is_right(flagreg.attention(*placed, causal=True), *tensors, causal=True)
        assert not [name for name in launched if name.startswith("attention_")]
        with target.launches() as launched:
            gluon(*placed, causal=True)
        assert launched == ["attention_decode" if Sq == 1 else f"attention_{target.manifest}"]
        with pytest.raises(flagreg.EnvelopeError, match="did you mean `gluon`"):
            flagreg.attention(*placed, backend="glueon")


# Values


@on(*BOTH)
@pytest.mark.parametrize(
    ("sizes", "causal", "dtype"),
    [
        ((2, 70, 70, 2, 2, 128), True, "float16"),
        ((1, 131, 200, 4, 2, 128), True, "bfloat16"),
        ((1, 130, 67, 3, 1, 128), False, "float16"),
        ((1, 17, 601, 2, 1, 128), True, "float16"),
        ((2, 1, 1, 1, 1, 8), False, "float16"),
        ((1, 65, 129, 2, 1, 40), True, "float16"),
        ((1, 64, 128, 2, 2, 80), False, "float16"),
        ((1, 33, 97, 2, 1, 96), True, "bfloat16"),
        ((1, 50, 70, 2, 1, 192), True, "float16"),
        ((1, 40, 65, 1, 1, 256), False, "bfloat16"),
    ],
    ids=str,
)
def test_values(target, sizes, causal, dtype):
    tensors = operands(*sizes, getattr(torch, dtype))
    with target.activate():
        assert is_right(gluon(*target.put(*tensors), causal=causal), *tensors, causal=causal)


@pytest.mark.long
@on(*BOTH)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_every_configuration_is_right(target, width):
    # On hardware there are more tiles than multiprocessors, and an odd number to a head.
    sizes = (2, 70, 200, 2, 1) if target.simulated else (7, 600, 777, 12, 4)
    with target.activate():
        module, common = vendored_module(target.manifest), vendored_module("common")
        for causal in (True,) if target.simulated else (True, False):
            tensors = operands(*sizes, width)
            expected = reference(*tensors, causal=causal)
            for config in (c for w, c in configurations(module) if w == width):
                placed = target.put(*tensors, torch.full_like(tensors[0], math.nan))
                call = common.describe(*placed, causal=causal, scale=width**-0.5, layout="bshd")
                module.launch(call, config)
                assert decibels(placed[3], expected) > 60, config


@on(HARDWARE)
def test_random_shapes_are_right_and_repeatable(target):
    with target.activate():
        for _ in range(40):
            B, Hkv, group = torch.randint(1, 5, [3]).tolist()
            Sq, Skv = sorted(torch.randint(1, 900, [2]).tolist())
            causal = bool(torch.randint(2, []))
            tensors = operands(B, *((Sq, Skv) if causal else (Skv, Sq)), Hkv * group * 2, Hkv, 128)
            placed = target.put(*tensors)
            first, *again = (gluon(*placed, causal=causal).cpu() for _ in range(3))
            assert is_right(first, *tensors, causal=causal)
            assert all(torch.equal(first, other) for other in again)


@on(*BOTH)
def test_either_storage_serves_either_layout_with_no_copy(target):
    tensors = operands(2, 20, 35, 4, 2)
    expected = reference(*tensors, causal=True)
    bshd = target.put(*tensors)
    bhsd = [t.transpose(1, 2).contiguous().to(target.device).transpose(1, 2) for t in tensors]
    (packed,) = target.put(torch.cat([*tensors[1:], torch.full_like(tensors[1], math.nan)], 2))
    mixed = [bhsd[0], packed[:, :, :2], packed[:, :, 2:4]]
    with target.activate(record=True) as act, target.launches() as launched:
        results = [gluon(*stored, causal=True) for stored in (bshd, bhsd, mixed)]
        results += [
            gluon(*(t.transpose(1, 2) for t in stored), causal=True, layout="bhsd").transpose(1, 2)
            for stored in (bshd, bhsd)
        ]
    assert (len(launched), act.stats()) == (5, {})
    assert min(decibels(result, expected) for result in results) > 60


@on(*BOTH)
def test_what_lies_beside_an_operand_is_never_read(target):
    tensors = operands(2, 19, 45, 2, 1, 40)
    padded = [torch.nn.functional.pad(t, (0, 8, 0, 0, 0, 3), value=math.nan) for t in tensors]
    with target.activate():
        result = gluon(*(t[:, :-3, :, :40] for t in target.put(*padded)), causal=True)
    assert is_right(result, *tensors, causal=True)


@on(*BOTH)
def test_any_scale_and_large_scores(target):
    tensors = operands(Skv=300)  # several blocks, so that a row's maximum grows
    with target.activate():
        for scale in (0.0, -0.3, 1e-3, 40.0):
            result = gluon(*target.put(*tensors), causal=True, scale=scale)
            assert is_right(result, *tensors, causal=True, scale=scale), scale


@on(*BOTH)
def test_empty_operands(target):
    with target.activate():
        for sizes in ({"B": 0}, {"Sq": 0}, {"Skv": 0}):
            q, k, v = operands(**sizes)
            assert torch.equal(gluon(*target.put(q, k, v)).cpu(), torch.zeros_like(q))


@on(*BOTH)
@pytest.mark.parametrize("Sq", [5, 17])
def test_offsets_past_32_bits(target, Sq):
    q, k, v = tensors = operands(2, Sq, 1100, 2, 2, 8)
    far = [
        strided(target, q, (2**31 + 64, 16, 8, 1)),
        strided(target, k, (2**31, 8, 2**30, 1)),
        strided(target, v[:1], (0, 2**21, 8, 1)),
    ]
    with target.activate():
        assert is_right(gluon(far[0], far[1], *target.put(v), causal=True), *tensors, causal=True)
        one = [t[:1] for t in tensors]
        assert is_right(gluon(*target.put(*one[:2]), far[2], causal=True), *one, causal=True)


@on(HARDWARE)
def test_extra_memory_is_the_result_alone(target):
    with target.activate():
        for length in (1024, 4096, 16384):
            placed = target.put(*operands(1, length, length, 8, 2, 128))
            gluon(*placed, causal=True)  # tuning has a buffer to flush the cache with
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            gluon(*placed, causal=True)
            assert torch.cuda.max_memory_allocated() - before == placed[0].nbytes


# Compiled only


@pytest.mark.long
@on(SIMULATED)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_gfx950_configuration_compiles_with_no_spills(target, dtype):
    with target.activate():
        module, common = vendored_module("gfx950"), vendored_module("common")
    for width, config in configurations(module):
        q = torch.empty(1, 1, 1, width, dtype=getattr(torch, dtype))
        call = common.describe(q, q, q, q, causal=True, scale=1.0, layout="bshd")
        _, values, options = module.arguments(call, config)
        arguments = dict(zip(module.attention_gfx950.arg_names, values, strict=True))
        kernel = triton_ir.compile_for("gfx950", module.attention_gfx950, arguments, options)
        text = kernel.asm["amdgcn"]
        assert kernel.asm["hsaco"].startswith(b"\x7fELF")
        assert "v_mfma_f32_32x32x16" in text
        spills = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", text)
        assert spills == ["0"] * 3, (width, config)
        assert kernel.metadata.shared <= 160 * 1024


@on(SIMULATED)
def test_the_sm90_kernel_compiles_to_tma_and_wgmma(target):
    with target.activate():
        module, common = vendored_module("sm90"), vendored_module("common")
    q = torch.empty(1, 1, 1, 128, dtype=torch.float16)
    call = common.describe(q, q, q, q, causal=True, scale=1.0, layout="bshd")
    _, values = module.arguments(call, module.GENERAL[128][0], 132)
    arguments = dict(zip(module.attention_sm90.arg_names, values, strict=True))
    kernel = triton_ir.compile_for("sm90", module.attention_sm90, arguments, {})
    assert all(word in kernel.asm["ptx"] for word in ("wgmma.mma_async", "cp.async.bulk.tensor"))
    assert kernel.metadata.shared <= 227 * 1024
    # A warp skips the rescaling only if it has tested every factor that it would use.
    rescalings = [line for line in kernel.asm["ptx"].splitlines() if "vote.sync.any" in line]
    assert rescalings
    for line in rescalings:
        tested = set(re.findall(r"f32 p, (%\w+), 1.0", line))
        assert tested == set(re.findall(r"mul.f32 %\w+, %\w+, (%\w+);", line))


@on(SIMULATED)
@pytest.mark.parametrize(
    ("removed", "by"), [(r"s_barrier", "s_nop 0"), (r"s_waitcnt vmcnt\(\d+\)", "s_waitcnt")]
)
def test_the_emulator_shows_a_planted_race(target, removed, by):
    from flagreg.sim import wave64

    tensors, launch = operands(2, 128, 200, 2, 1), wave64.launch
    with target.activate(), pytest.MonkeyPatch.context() as patch:
        assert is_right(gluon(*target.put(*tensors)), *tensors)
        patch.setattr(wave64, "launch", lambda s, *a, **k: launch(re.sub(removed, by, s), *a, **k))
        assert not is_right(gluon(*target.put(*tensors)), *tensors)


# The envelope


def sides(target):
    """For each limit, makers of a call that is just inside it, and of one that is just outside."""

    def call(change=lambda *qkv: qkv, causal=False, **sizes):
        return lambda: (change(*target.put(*operands(**sizes))), causal)

    def stored(position, strides, offset=0, **sizes):
        def make():
            tensors = operands(**sizes)
            placed = target.put(*tensors)
            placed[position] = strided(target, tensors[position], strides, offset)
            return placed, False

        return make

    mixed = call(lambda q, k, v: (q, k, *target.put(v.cpu().bfloat16())))
    common = {
        "Hq is a multiple of Hkv": (call(Hq=6, Hkv=3), call(Hq=6, Hkv=4)),
        "every input is float16 or bfloat16": (call(dtype=torch.bfloat16), call(dtype=torch.float)),
        "the operands share one dtype": (call(), mixed),
        "every operand's rank is 4": (call(), call(lambda q, k, v: (q[0], k, v))),
        "D is at most 256": (call(D=256), call(D=264)),
        "D is a multiple of 8": (call(D=72), call(D=68)),
        "every operand is stored as bshd or bhsd": (
            stored(0, (4224, 64, 2112, 1), B=2),
            stored(0, (128, 256, 64, 1), B=2),
        ),
        "every address and outer stride is a multiple of 16 bytes": (
            stored(1, (2880, 72, 64, 1), offset=8),
            stored(1, (2880, 72, 64, 1), offset=4),
        ),
        "if causal is true, Sq is at most Skv": (
            call(Sq=40, causal=True),
            call(Sq=41, causal=True),
        ),
        "if a gradient is needed, D is at most 128": tuple(
            call(lambda q, k, v: (q, k.requires_grad_(), v), D=D) for D in (128, 136)
        ),
    }
    amd = {
        f"the stride along {dim} is at most 2,097,152": tuple(
            stored(position, (0, stride, 64, 1), Sq=130, Skv=130) for stride in (2**21, 2**21 + 8)
        )
        for position, dim in enumerate(("Sq", "Skv"))
    }
    return common | (amd if target.manifest == "gfx950" else {})


# Sizes just inside and just outside the limits that are too large for a dense reference.
VAST = {
    "Sq is at most 536,870,912": ({"Sq": 2**29}, {"Sq": 2**29 + 1}),
    "Skv is at most 536,870,912": ({"Skv": 2**29}, {"Skv": 2**29 + 1}),
    "the largest input has at most 8589934592 elements": (
        {"B": 2**10, "Sq": 2**17, "D": 64},
        {"B": 2**10, "Sq": 2**17 + 1, "D": 64},
    ),
    "B is at most 65,535": ({"B": 65535}, {"B": 65536}),
    "Hq is at most 8,192": ({"Hq": 8192}, {"Hq": 8193}),
}


# test_backward.py has both sides of this.
ANY_ORDER = "if a gradient is needed, deterministic algorithms are not required"


def limits():
    return {str(limit) for limit in vendored.active.kernels["attention"]["gluon"].limits}


def refusal(target, tensors, causal=False):
    with target.launches() as launched, pytest.raises(flagreg.EnvelopeError) as caught:
        gluon(*tensors, causal=causal)
    assert launched == []
    return caught.value


@on(*BOTH)
def test_both_sides_of_every_limit(target):
    with target.activate():
        assert limits() - {*VAST, ANY_ORDER} == sides(target).keys()
        for limit, (inside, outside) in sides(target).items():
            tensors, causal = inside()
            assert is_right(gluon(*tensors, causal=causal), *tensors, causal=causal), limit
            assert f"it requires that {limit}: " in str(refusal(target, *outside()))


def untouched(target, B=1, Sq=1, Skv=2, Hq=1, D=8):
    shapes = (B, Sq, Hq, D), (B, Skv, 1, D), (B, Skv, 1, D)
    return [torch.empty(shape, dtype=torch.float16, device=target.device) for shape in shapes]


@on(*BOTH)
def test_both_sides_of_the_vast_limits(target):
    with target.activate():
        check = vendored.active.kernels["attention"]["gluon"].check
        vast = sorted(limits() & VAST.keys())
        for limit in vast:
            inside, outside = VAST[limit]
            (broken,) = refusal(target, untouched(target, **outside)).broken
            assert broken.startswith(f"it requires that {limit}: ")
            assert check.objections((*untouched(target, **inside), False, 1.0, "bshd")) == ()
    for limit in () if target.simulated else vast:
        torch.cuda.empty_cache()
        # Only the first and the last key have any weight, so those two give the reference.
        q, k, v = untouched(target, **VAST[limit][0])
        q.uniform_(0.5, 1), k.fill_(-100), v.normal_()
        k[:, [0, -1]] = torch.randn_like(k[:, :2])
        graph = torch.cuda.CUDAGraph()
        with target.activate(), torch.cuda.graph(graph):  # under capture, nothing is tuned
            result = gluon(q, k, v)
        graph.replay()
        for end in (slice(2), slice(-2, None)):
            ends = q[end, end], k[end][:, [0, -1]], v[end][:, [0, -1]]
            assert is_right(result[end, end], *ends), limit
        del q, k, v, result, graph, ends
    if not target.simulated:
        torch.cuda.empty_cache()


@on(SIMULATED)
def test_a_refusal_has_every_limit_that_was_broken(target):
    q, k, v = operands(Sq=50, Hq=3, Hkv=2, D=264, dtype=torch.float32)
    with target.activate():
        error = refusal(target, [q, *target.put(k, v[:, :7])], causal=True)
    assert error.broken == (
        "the operands must be on one flagos device: "
        "q is on cpu, k is on flagos:0, v is on flagos:0",
        "the operands must agree on Skv: it is 40 in k, 7 in v",
        "it requires that Hq is a multiple of Hkv: Hq is 3 and Hkv is 2",
        "it requires that every input is float16 or bfloat16: "
        "q is float32, k is float32, v is float32",
        "it requires that D is at most 256: D is 264",
        "it requires that if causal is true, Sq is at most Skv: Sq is 50 and Skv is 40",
    )


@on(SIMULATED)
def test_a_remembered_verdict_covers_only_the_same_call(target):
    q, k, v = target.put(*operands(Sq=41))
    shifted = strided(target, q.cpu(), q.stride(), offset=4)
    with target.activate(ENVELOPE + "backward = false"):
        gluon(q, k, v)
        assert "causal" in str(refusal(target, [q, k, v], causal=True))
        assert "8 bytes past" in str(refusal(target, [shifted, k, v]))
        with torch.no_grad():
            gluon(q.requires_grad_(), k, v)
        assert "gradient" in str(refusal(target, [q, k, v]))
        with pytest.raises(flagreg.EnvelopeError, match="gradient"):
            torch.ops.flagreg.attention(q, k, v, False, None, "bshd", "gluon")


@on(SIMULATED)
@pytest.mark.parametrize(
    ("narrower", "complaint"),
    [
        ("dims.D.max = 32", "D is at most 32: D is 64"),
        ("dims.D = 128", "D is 128: D is 64"),
        ('dims.Hq.max = "Hkv"', "Hq is 2 and Hkv is 1"),
        ("strides.Sq.multiple-of = 256", "q's is 128"),
        ('dtypes = ["bfloat16"]', "every input is bfloat16"),
        ('layouts = ["bhsd"]', "stored as bhsd: q is"),
        ("alignment = 256", "multiple of 256 bytes"),
        ("args.causal = true", "causal is true: causal is False"),
        ("numel.max = 100", "at most 100 elements"),
        ("capturing = true", "being captured: none is"),
        ("cases.half = { when.dtypes = ['float16'], dims.Skv.min = 64 }", "Skv is 40"),
    ],
)
def test_narrowing_the_envelope_changes_what_is_accepted(target, narrower, complaint):
    with target.activate(ENVELOPE + narrower):
        (broken,) = refusal(target, target.put(*operands())).broken
        assert complaint in broken
        assert "D is a multiple of 8" in limits()


@on(SIMULATED)
def test_a_kernel_that_is_not_opt_in_takes_the_calls_that_it_can(target):
    inside, outside = operands(), operands(D=12)
    with target.activate(KERNEL + "opt-in = false"):
        for tensors, backend in itertools.product((inside, outside), (None, "torch")):
            with target.launches() as launched:
                assert is_right(flagreg.attention(*target.put(*tensors), backend=backend), *tensors)
            assert ("attention_gfx950" in launched) == (tensors is inside and backend is None)
        q, k, v = target.put(*inside)
        assert flagreg.attention(q.requires_grad_(), k, v).grad_fn is not None


@on(SIMULATED)
def test_a_users_own_kernel_is_declared_the_same_way(target):
    target.vendor("""
        def forward(q, k, v, *, causal, scale, layout):
            return (q.cpu() * scale).to(q.device)

        def careless(q, k, v, **options):
            return k
    """)
    overlay = """
        [kernel.attention.mine]
        entry = "mine.kernel:forward"
        envelope = { dtypes = ["float32"], dims.D.max = 4, backward = true }
        [kernel.attention.careless]
        entry = "mine.kernel:careless"
    """
    q, k, v = target.put(*operands(D=4, dtype=torch.float32))
    with target.activate(overlay):
        with pytest.raises(RuntimeError, match=r"careless must return .* of shape \(1, 33, 2, 4\)"):
            flagreg.attention(q, k, v, backend="careless")
        with pytest.raises(flagreg.EnvelopeError, match="D is at most 4"):
            flagreg.attention(*target.put(*operands(dtype=torch.float32)), backend="mine")
        result = flagreg.attention(q.requires_grad_(), k, v, backend="mine")
    result.sum().backward()
    assert torch.equal(q.grad.cpu(), torch.full(q.shape, 0.5))


def test_sm90s_kernel_is_not_simulated(activate):
    activate('[kernel.attention.gluon]\nentry = "gluon_attention.sm90:forward"')
    with pytest.raises(NotImplementedError, match="gfx950 alone"):
        gluon(*(tensor.to("flagos") for tensor in operands()), causal=True)


@pytest.mark.long
def test_the_benchmarks_gate_runs_on_the_emulator():
    result = execute(sys.executable, ROOT / "benchmarks/attention.py", "gfx950", "--simulate")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "gluon: 4 of 4 rows pass")


# The custom op


@pytest.mark.long
@on(*BOTH)
def test_opcheck(target):
    q, k, v = target.put(*operands())
    with target.activate('[provider]\nexisting-kernels = "keep"'):
        gluon(q, k, v)  # the op is defined when `flagreg.attention` is first used
        for options in ((True, None, "bshd", "gluon"), (False, 0.2, "bshd", "torch")):
            results = torch.library.opcheck(torch.ops.flagreg.attention, (q, k, v, *options))
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.long
@on(*BOTH)
@pytest.mark.parametrize("backend", ["gluon", None])
def test_one_graph_compiles_for_all_sizes(target, backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    def attend(q, k, v):
        return flagreg.attention(q, k, v, causal=True, backend=backend).flatten(2)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if target.simulated else "inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    with target.activate():
        for sizes in ((3, 17, 40, 4, 2, 64), (2, 33, 35, 6, 3, 64)):
            tensors = operands(*sizes)
            result = compiled(*target.put(*tensors)).view(tensors[0].shape)
            assert is_right(result, *tensors, causal=True)
        assert counter.frame_count == 1
        if backend:
            with pytest.raises(flagreg.EnvelopeError, match="D is at most 256"):
                compiled(*target.put(*operands(3, 17, 40, 4, 2, 264)))
    with target.activate(ENVELOPE + "backward = false"):
        q, k, v = target.put(*operands())
        if backend:
            with pytest.raises(Exception, match="no operand needs a gradient"):
                compiled(q.requires_grad_(), k, v)


@pytest.mark.long
@on(*BOTH)
def test_graph_capture_of_a_shape_that_has_not_been_tuned(target):
    sizes = (1, 17, 2100, 3, 1) if target.simulated else (3, 70, 2100, 6, 2)
    placed, graph = target.put(*operands(*sizes)), target.host.CUDAGraph()
    with target.activate(), target.host.graph(graph):
        result = gluon(*placed, causal=True)
    for _ in range(2):
        tensors = operands(*sizes)
        for place, tensor in zip(placed, tensors, strict=True):
            place.copy_(tensor)
        graph.replay()
        assert is_right(result, *tensors, causal=True)


@on(*BOTH)
@pytest.mark.parametrize(
    ("backend", "queries"),
    [("portable", 20), ("gluon", 1), pytest.param("gluon", 20, marks=pytest.mark.long)],
)
def test_a_pinned_call_is_replayed_unless_it_needs_a_gradient(target, backend, queries):
    def attend(tensors):
        return flagreg.attention(*tensors, causal=True, backend=backend)

    activation, cache = repairing(target)
    with activation:
        given = [operands(Sq=queries, Skv=300, Hq=1) for _ in range(3)]
        placed = [target.put(*tensors) for tensors in given]
        attend(placed[0]), attend(placed[1])
        before = cache.compiled.replays
        result = attend(placed[2])
        assert cache.compiled.replays == before + 1
        assert is_right(result, *given[2], causal=True)
        if backend == "portable":
            assert all(attend([x.requires_grad_() for x in each]).requires_grad for each in placed)


@on(*BOTH)
@pytest.mark.parametrize("backend", ["portable", "gluon", "aten"])
def test_a_growing_cache_is_replayed(target, backend):
    q, k, v = (x.transpose(1, 2) for x in operands(Sq=1, Skv=60))
    seen = torch.arange(60) > 4 * (backend == "aten") - 1
    activation, cache = repairing(target)
    with activation, torch.inference_mode():
        for keys in range(35, 47):
            cpu = [x.contiguous() for x in (q, k[:, :, :keys], v[:, :, :keys], seen[None, :keys])]
            *tensors, mask = target.put(*cpu)
            before = cache.compiled.counts()["questions"]
            if backend == "aten":
                result = F.scaled_dot_product_attention(*tensors, mask, enable_gqa=True)
            else:
                result = flagreg.attention(*tensors, layout="bhsd", backend=backend)
            reached_python = cache.compiled.counts()["questions"] > before
            assert is_right(result, q, *(x[:, :, seen[:keys]] for x in cpu[1:3]), layout="bhsd")
    assert not reached_python


@on(*BOTH)
def test_a_training_call_of_tiled_attention_is_replayed(target):
    activation, cache = repairing(target)
    with activation:
        for _ in range(3):
            before = cache.compiled.replays
            tensors = sdpa.operands(B=1, H=1, dtype=torch.float16)
            sdpa.compare(target.device, *tensors, torch.randn(37, 50), learns=True)
        assert cache.compiled.replays == before + 3  # two forwards, a backward
