"""Attention's backward, and the route for `scaled_dot_product_attention`."""

import re
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attending import gluon, operands, reference, vendored_module
from support import flagreg as command
from targets import BOTH, HARDWARE, SIMULATED, decibels, on

import flagreg
from flagreg.compat import triton_ir

KEEP = '[provider]\nexisting-kernels = "keep"\n'
ROUTE = '[kernel.attention.gluon.route]\nops = ["scaled_dot_product_attention"]\nreason = "Speed."'


def gradients(attend, tensors, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = attend(*leaves)
    return [result, *torch.autograd.grad(result, leaves, grad.to(result))]


def worst(target, attend, tensors, expected=None, **options):
    """The decibels of the result and the three gradients, against float64."""
    grad = torch.randn_like(tensors[0])
    found = gradients(partial(attend, **options), target.put(*tensors), grad)
    wide = [tensor.double() for tensor in tensors]
    return min(
        map(decibels, found, gradients(expected or partial(reference, **options), wide, grad))
    )


@on(*BOTH)
@pytest.mark.parametrize(
    ("sizes", "causal", "dtype"),
    [
        ((2, 70, 70, 2, 2, 128), True, "float16"),
        ((1, 131, 200, 4, 2, 128), True, "float16"),
        ((1, 150, 67, 3, 1, 40), False, "float16"),
        ((1, 1, 140, 2, 1, 64), True, "float16"),
    ],
    ids=str,
)
def test_gradients(target, sizes, causal, dtype):
    with target.activate(KEEP):
        assert worst(target, gluon, operands(*sizes, getattr(torch, dtype)), causal=causal) > 60


@on(*BOTH)
def test_any_layout_scale_and_incoming_gradient(target):
    tensors = [each.transpose(1, 2) for each in operands()]
    with target.activate(KEEP):
        for scale in (-0.3, 3.0):
            assert worst(target, gluon, tensors, causal=True, scale=scale, layout="bhsd") > 45
        q, k, v = (each.requires_grad_() for each in target.put(*operands()))
        total, flat = gluon(q, k, v).sum(), gluon(q, k, v, scale=0.0).sum()
    assert not any(each.any() for each in torch.autograd.grad(flat, (q, k)))
    total.backward()  # after the activation, with an expanded gradient
    torch.testing.assert_close(
        v.grad.cpu().float().sum(1), torch.full((1, 1, 64), 66.0), atol=0.1, rtol=0
    )


@on(*BOTH)
def test_keys_that_score_far_below_zero_and_empty_operands(target):
    q, k, v = operands()
    with target.activate(KEEP):
        assert worst(target, gluon, [q.abs() + 3, -k.abs() - 3, v]) > 30
        for sizes in ({"B": 0}, {"Sq": 0}, {"Skv": 0}):
            tensors = target.put(*operands(**sizes))
            found = gradients(gluon, tensors, torch.ones_like(tensors[0]))
            assert [x.shape for x in found[1:]] == [x.shape for x in tensors]
            assert not any(each.cpu().any() for each in found)


@on(*BOTH)
def test_it_is_deterministic_or_declines(target):
    tensors = target.put(*operands())
    with target.activate(KEEP):
        torch.use_deterministic_algorithms(True)
        try:
            gluon(*tensors)
            if target.manifest == "sm90":
                with pytest.raises(flagreg.EnvelopeError, match="deterministic algorithms"):
                    gradients(gluon, tensors, tensors[0])
            else:
                first, second = (gradients(gluon, tensors, tensors[0]) for _ in range(2))
                assert all(map(torch.equal, first, second))
        finally:
            torch.use_deterministic_algorithms(False)


@on(*BOTH)
def test_autocast_checkpointing_and_capture(target):
    from torch.utils.checkpoint import checkpoint

    def mixed(*tensors):
        with torch.autocast(target.device.type, torch.float16):
            return gluon(*tensors)

    with target.activate(KEEP):
        assert worst(target, mixed, operands(dtype=torch.float32)) > 55
        for reentrant in (False, True):
            q, k, v = (each.requires_grad_() for each in target.put(*operands()))
            checkpoint(gluon, q, k, v, use_reentrant=reentrant).backward(q.detach())
            assert decibels(k.grad, gradients(gluon, (q, k, v), q.detach())[2]) > 60
        placed, graph = target.put(*operands()), target.host.CUDAGraph()
        with target.host.graph(graph):
            found = gradients(gluon, placed, placed[0])
        for _ in range(2):
            for place, tensor in zip(placed, tensors := operands(), strict=True):
                place.copy_(tensor)
            graph.replay()
            expected = gradients(reference, [each.double() for each in tensors], tensors[0])
            assert min(map(decibels, found, expected)) > 60


@pytest.mark.long
@on(*BOTH)
def test_opcheck_and_one_compiled_graph(target):
    backend = "aot_eager" if target.simulated else "inductor"
    with target.activate(KEEP):
        tensors = [each.requires_grad_() for each in target.put(*operands())]
        gluon(*tensors)
        for name in ("gluon", "torch"):
            arguments = (*tensors, True, None, "bshd", name)
            # PyTorch has no check of the registration for another kind of device.
            checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
            checks += ("test_autograd_registration",) * (not target.simulated)
            results = torch.library.opcheck(
                torch.ops.flagreg.attention, arguments, test_utils=checks, atol=1e-2, rtol=1e-2
            )
            assert set(results.values()) == {"SUCCESS"}
        compiled = torch.compile(gluon, backend=backend, fullgraph=True, dynamic=True)
        for sizes in ((3, 17, 40, 4, 2, 64), (2, 33, 35, 6, 3, 64)):
            assert worst(target, compiled, operands(*sizes), causal=True) > 60


@on(HARDWARE)
def test_error_is_within_twice_flash_attentions_and_memory_is_linear(target):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with target.activate(KEEP):
        for _ in range(10):
            B, Hkv, group, eighths = torch.randint(1, 5, [4]).tolist()
            S, causal = int(torch.randint(17, 700, [])), bool(torch.randint(2, []))
            tensors = operands(B, S, S, Hkv * group, Hkv, 32 * eighths, torch.bfloat16)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                theirs = worst(target, flagreg.attention, tensors, causal=causal)
            assert worst(target, gluon, tensors, causal=causal) > theirs - 6
        for length in (2048, 16384):
            tensors = target.put(*operands(1, length, length, 8, 2, 128))
            gradients(gluon, tensors, tensors[0])
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            gradients(gluon, tensors, tensors[0])
            assert torch.cuda.max_memory_allocated() - before < 7 * tensors[0].nbytes


def described(target, name, dtype, width):
    """A backward's module, and a small causal call with its gradients and statistics."""
    with target.activate():
        module, common = vendored_module(name), vendored_module("common")
    q, stats = torch.empty(1, 2, 2, width, dtype=dtype), torch.empty(256)
    call = common.describe(q, q, q, q, causal=True, scale=1.0, layout="bshd", stats=stats)
    return module, call, module.Gradients(*call[:4], 1.0, 1.0), stats


@on(SIMULATED)
@pytest.mark.parametrize("width", [64, 128])
def test_gfx950s_passes_compile_with_no_spills(target, width):
    module, call, grads, stats = described(target, "gfx950_backward", torch.float16, width)
    for function, _, values in module.passes(call, grads, stats):
        arguments = dict(zip(function.arg_names, values, strict=True))
        text = triton_ir.compile_for("gfx950", function, arguments, module.OPTIONS).asm["amdgcn"]
        spills = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", text)
        assert spills == ["0"] * 3


@pytest.mark.long
@on(SIMULATED)
@pytest.mark.parametrize("width", [64, 128])
def test_hoppers_backward_compiles_and_fits(target, width):
    module, call, grads, stats = described(target, "sm90_backward", torch.bfloat16, width)
    function = module.attention_backward_sm90
    _, values = module.arguments(call, grads, module.schedule(call, 132), (stats, stats))
    kernel = triton_ir.compile_for(
        "sm90", function, dict(zip(function.arg_names, values, strict=True)), {}
    )
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= 227 * 1024


@on(SIMULATED)
@pytest.mark.parametrize("width", [64, 128])
def test_hoppers_launcher_and_last_passes_with_a_model_of_its_kernel(target, width):
    """The model leaves known values where the kernel leaves dQ and each part of dK and dV."""
    tensors = operands(2, 130, 40, 4, 2, width - 8)
    d_q, parts = torch.randn(2, 4, 256, width), torch.randn(2, 2, 4, 40, width - 8).half()
    # wgmma gives each thread, for every 8 columns, a pair of cells in two rows that are 8 apart.
    thread, register = torch.arange(128)[:, None], torch.arange(32)
    rows = thread // 32 * 16 + thread % 32 // 4 + register % 4 // 2 * 8
    columns = register // 4 * 8 + thread % 4 * 2 + register % 2
    held = d_q.view(-1, 64, width // 64, 64).transpose(1, 2)[:, :, rows, columns]

    def kernel(*values):
        given = dict(zip(names, values, strict=True))
        given["Sums"].copy_(held.unflatten(3, (8, 4)).transpose(2, 3).flatten())
        given["DK"].base.copy_(parts[0]), given["DV"].base.copy_(parts[1])

    with target.activate(KEEP), pytest.MonkeyPatch.context() as patch:
        module = vendored_module("sm90_backward")
        names = module.attention_backward_sm90.arg_names
        patch.setattr(module, "attention_backward_sm90", {(8, 1, 1): kernel})
        q, k, v, stats = target.put(*tensors, torch.zeros(2, 4, 256))
        found = module.backward(q, q, k, v, q, stats, causal=False, scale=0.5, layout="bshd")
    expected = d_q[:, :, :130, :-8] * 0.5, *parts.float().unflatten(2, (2, 2)).sum(3)
    assert min(decibels(x.transpose(1, 2), y) for x, y in zip(found, expected, strict=True)) > 60


# The route


def sdpa(*tensors, **options):
    heads_first = (each.transpose(1, 2) for each in tensors)
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


@pytest.mark.long
@on(*BOTH)
def test_the_route_takes_the_calls_inside_the_envelope_and_no_others(target):
    mask = torch.rand(33, 40) < 0.8
    calls = [
        (True, {}, {}),
        (True, {}, {"is_causal": True, "scale": 0.2}),  # which aligns the top left
        (False, {"Sq": 41}, {"is_causal": True}),
        (False, {"D": 136}, {}),
        (False, {}, {"attn_mask": mask}),
    ]
    with target.activate(KEEP + ROUTE, record=True) as activation:
        for is_routed, sizes, options in calls:
            placed = {k: v.to(target.device) if v is mask else v for k, v in options.items()}
            with target.launches() as launched:
                attend, expected = partial(sdpa, **placed), partial(sdpa, **options)
                assert worst(target, attend, operands(**sizes), expected) > 55
            assert ("attention_deltas" in launched) == is_routed, (sizes, options)
        tensors = target.put(*operands())
        with target.launches() as launched, torch.inference_mode():
            assert sdpa(*tensors).is_contiguous()
            assert not torch.equal(sdpa(*tensors, dropout_p=0.5), sdpa(*tensors, dropout_p=0.5))
            with pytest.raises(RuntimeError):
                F.scaled_dot_product_attention(
                    *(x.transpose(1, 2) for x in target.put(*operands(Hq=4, Hkv=2)))
                )
        assert f"attention_{target.manifest}" in launched
    assert activation.stats()["scaled_dot_product_attention.default"]["vendored"] == 3
    with target.activate(KEEP), target.launches() as launched:
        sdpa(*tensors)
    assert not [name for name in launched if name.startswith("attention_")]


@pytest.mark.long
@on(*BOTH)
def test_a_llama_trains_and_generates_through_the_route(target):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.LlamaForCausalLM(config).half()
    ids, weight = torch.randint(3, 50, (1, 20)), "model.layers.0.self_attn.k_proj.weight"

    def run(model, ids):
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        made = model.generate(ids, min_new_tokens=3, do_sample=False, **options)
        return model.get_parameter(weight).grad.cpu(), made.logits[0].cpu()

    expected = [each.clone() for each in run(model.float(), ids)]
    with target.activate(KEEP + ROUTE), target.launches() as launched:
        found = run(model.half().to(target.device), ids.to(target.device))
    assert min(map(decibels, found, expected)) > 35
    counts = Counter(launched)
    assert (counts["attention_deltas"], counts["attention_decode"]) == (2, 4)
    assert counts[f"attention_{target.manifest}"] == 4


def test_explain_says_which_calls_the_route_leaves(overlay):
    done = command("explain", overlay(ROUTE, "sm90"), "scaled_dot_product_attention")
    assert done.returncode == 0, done.stderr
    assert all(
        text in done.stdout for text in ("attn_mask is None", "dropout_p is 0", "attention.gluon")
    )


@pytest.mark.long
@on(*BOTH)
def test_the_tiled_kernels_get_the_calls_that_the_route_leaves(target):
    (mask,) = target.put(seen := torch.rand(33, 40) < 0.8)
    with target.activate(f'[provider]\nrepairs = "always"\n{ROUTE}'):
        for ours, right in ((None, None), (mask, seen)):
            attend, expected = partial(sdpa, attn_mask=ours), partial(sdpa, attn_mask=right)
            with target.launches() as launched:
                assert worst(target, attend, operands(), expected) > 55
            assert ("attention_key_gradient" in launched) == (ours is not None)
            assert ("attention_deltas" in launched) == (ours is None)
