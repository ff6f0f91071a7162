"""Attention for few queries, and `kv_lengths`."""

import math

import pytest
import torch
from attending import gluon, is_right, operands, reference, vendored_module
from targets import BOTH, SIMULATED, decibels, on

import flagreg
from flagreg.compat import triton_hooks, triton_ir


def cache(lengths, **sizes):
    """Operands whose keys and values are NaN past each length."""
    q, k, v = operands(B=len(lengths), **sizes)
    for row, length in enumerate(lengths):
        k[row, max(length, 0) :] = v[row, max(length, 0) :] = math.nan
    return q, k, v


def within(lengths, q, k, v, causal):
    """One sequence at a time. A query that sees no key gives zeros."""
    result = torch.zeros(q.shape, dtype=torch.float64)
    for row, length in enumerate(min(max(each, 0), k.shape[1]) for each in lengths):
        first = max(q.shape[1] - length, 0) if causal else 0
        if length:
            own = q[None, row, first:], k[None, row, :length], v[None, row, :length]
            result[row, first:] = reference(*own, causal=causal)
    return result


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32).to(device)


@on(*BOTH)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 700, 4, 1, 128), (2, 16, 300, 10, 2, 40), (1, 3, 260, 1, 1, 256), (3, 1, 1, 2, 2, 8)],
    ids=str,
)
def test_few_queries_are_right_and_repeat_their_bits(target, sizes):
    tensors = operands(*sizes, torch.bfloat16)
    with target.activate(), target.launches() as launched:
        for causal in (False, True):
            first, second = (gluon(*target.put(*tensors), causal=causal).cpu() for _ in range(2))
            assert is_right(first, *tensors, causal=causal)
            assert torch.equal(first, second)
    assert "attention_decode" in launched
    assert "attention_merge" in launched or sizes[0] > 1


QUERIES = pytest.mark.parametrize(("Sq", "causal"), [(1, True), (5, True), (5, False), (40, True)])


def check_lengths(device, backend, Sq, causal):
    for lengths in ([0, 3, 300, 129, -4, 999], [170]):
        tensors = cache(lengths, Sq=Sq, Skv=300, Hq=4, Hkv=1)
        options = {"causal": causal, "kv_lengths": int32(lengths, device), "backend": backend}
        result = flagreg.attention(*(each.to(device) for each in tensors), **options).cpu()
        assert decibels(result, expected := within(lengths, *tensors, causal)) > 55
        assert not result[expected == 0].any()


@QUERIES
@on(*BOTH)
def test_cells_past_a_length_are_never_used(target, Sq, causal):
    with target.activate():
        check_lengths(target.device, "gluon", Sq, causal)


@QUERIES
def test_the_default_backend_takes_lengths_too(Sq, causal):
    check_lengths("cpu", None, Sq, causal)


@on(*BOTH)
def test_one_graph_serves_a_growing_cache(target):
    sizes = {"Sq": 1, "Skv": 600, "Hq": 2}
    placed, graph = target.put(*cache([0], **sizes)), target.host.CUDAGraph()
    lengths = int32([0], target.device)
    with target.activate(), target.host.graph(graph):
        result = gluon(*placed, causal=True, kv_lengths=lengths)
    for length in (1, 65, 600):
        tensors = cache([length], **sizes)
        for place, tensor in zip(
            (*placed, lengths), (*tensors, int32([length], "cpu")), strict=True
        ):
            place.copy_(tensor)
        graph.replay()
        assert decibels(result, within([length], *tensors, True)) > 60


@on(SIMULATED)
def test_a_small_workspace_means_fewer_shares(target):
    tensors = operands(1, 1, 700, 4, 1)
    with target.activate("[workspace.decoding]\nbuffers.partials.size = 300"):
        with target.launches() as launched:
            assert is_right(gluon(*target.put(*tensors)), *tensors)
        assert launched == ["attention_decode"]


@on(SIMULATED)
def test_lengths_that_cannot_be_used_are_refused(target):
    q, k, v = target.put(*operands())
    lengths = int32([3], target.device)
    with target.activate():
        for wrong in (lengths.cpu(), lengths.long(), lengths[0], int32([1, 2], target.device)):
            with pytest.raises(ValueError, match="kv_lengths must have"):
                gluon(q, k, v, kv_lengths=wrong)
        with pytest.raises(flagreg.EnvelopeError, match="kv_lengths is None, if a gradient"):
            gluon(q.clone().requires_grad_(), k, v, kv_lengths=lengths)
    with target.activate("[kernel.attention.gluon]\nopt-in = false\nenvelope.kv-lengths = false"):
        with pytest.raises(flagreg.EnvelopeError, match="does not take kv_lengths"):
            gluon(q, k, v, kv_lengths=lengths)
        result = flagreg.attention(q, k, v, kv_lengths=lengths)
        assert decibels(result, within([3], q, k, v, False)) > 55


@pytest.mark.long
@on(SIMULATED)
@pytest.mark.parametrize("arch", ["sm90", "gfx950"])
def test_both_kernels_compile_and_fit(target, arch):
    launches, tensors = [], target.put(*operands(1, 16, 600, 4, 1, 256))
    with target.activate(), triton_hooks.before_each_launch(lambda m: launches.append(m.get())):
        gluon(*tensors, causal=True, kv_lengths=int32([5], target.device))
    assert len(launches) == 2
    for launch in launches:
        arguments = launch["arguments"] | {"EARLY": arch == "sm90"}
        kernel = triton_ir.compile_for(arch, launch["function"], arguments, {"num_stages": 3})
        assert kernel.metadata.shared <= 160 * 1024


@pytest.mark.long
@on(SIMULATED)
@pytest.mark.parametrize(
    ("batch", "expected"), [(4, (64, 4)), (32, (128, 3)), (40, (64, 3)), (60, (64, 4))]
)
def test_each_of_hoppers_plans_is_right(target, batch, expected):
    tensors = operands(batch, 2, 140, 2, 1, 16)
    with target.activate():
        module, common = vendored_module("decoding"), vendored_module("common")
        placed = target.put(*tensors, tensors[0] * math.nan)
        call = common.describe(*placed, causal=True, scale=0.25, layout="bshd")
        how = module.plan(call, 32, is_hopper=True)
        module.launch(call, None, how._replace(early=False))
    assert (how.block, how.stages) == expected
    assert is_right(placed[3], *tensors, causal=True)


@pytest.mark.long
@on(*BOTH)
def test_lengths_compile_into_one_graph(target):
    compiled = torch.compile(gluon, backend="aot_eager", fullgraph=True, dynamic=True)
    with target.activate():
        for lengths in ([7, 20], [40, 1, 9]):
            tensors = cache(lengths, Sq=2, Hq=4, Hkv=2)
            result = compiled(*target.put(*tensors), kv_lengths=int32(lengths, target.device))
            assert decibels(result, within(lengths, *tensors, False)) > 60
