"""Calls that stock FlagGems 5.0.2 gets wrong, a few for each kind of fault."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def written_through_a_view(device, write):
    whole = normal(device, 6, 10)
    write(whole[:, :3])
    return whole


def cancelling_product(device):
    row = torch.full((4, 32), 400.0, dtype=torch.float16, device=device)
    column = torch.tensor([[400.0], [-400.0]] * 16, dtype=torch.float16, device=device)
    return row @ column


def complex_normal(device, *shape):
    return torch.view_as_complex(normal("cpu", *shape, 2)).to(device)


def layer_norm_gradient(device):
    x = normal(device, 2, 5, 16).requires_grad_()
    return torch.autograd.grad(F.layer_norm(x, (16,)), x, normal(device, 10, 16).view_as(x))[0]


def frozen_batch_norm_gradient(device):
    """With no weight, CUDA's backward reads the statistics that the forward saved."""
    x, mean = normal(device, 4, 6, 5).requires_grad_(), normal(device, 6)
    return torch.autograd.grad(F.batch_norm(x, mean, mean.exp()), x, x.detach())[0]


def strides(tensor):
    return torch.tensor(tensor.stride())


def is_refused(call):
    try:
        call()
    except RuntimeError:
        return torch.tensor(True)
    return torch.tensor(False)


def draws_repeat(device):
    kind = torch.device(device).type
    new = torch.Generator if kind in ("cpu", "cuda") else getattr(torch, kind).Generator
    first, second = (
        torch.empty(64, device=device).normal_(generator=new(device).manual_seed(1)).cpu()
        for _ in range(2)
    )
    return first == second


def half(device, *values):
    return torch.tensor(values, dtype=torch.float16).to(device)


def with_changing_numbers(device):
    """Numbers that fit alternate with ones that do not, often enough for each to be replayed."""
    x = half(device, 0.1, 0.3, 0.5)
    return torch.stack([(x >= number).cpu() for number in (0.5, 0.1, 0.25, 0.3) * 4])


def rare_classes_are_drawn(device):
    """About 52 draws of each are expected."""
    weights = torch.tensor([1e-4, 0.5, 0.5, 1e-4]).to(device)
    counts = torch.multinomial(weights, 2**19, replacement=True).cpu().bincount(minlength=4)
    return (counts[[0, 3]] > 15) & (counts[[0, 3]] < 110)


KINDS = {
    "broadcasting": [
        lambda d: normal(d, 6, 1, 3) * normal(d, 1, 4, 3),
        lambda d: torch.addcdiv(normal(d, 4, 1), normal(d, 4, 5), normal(d, 5).exp()),
    ],
    "strided operand": [
        lambda d: written_through_a_view(d, lambda view: view.fill_(2.0)),
        lambda d: written_through_a_view(d, lambda view: view.zero_()),
        lambda d: normal(d, 16)[::2].dot(normal(d, 8)),
    ],
    "zero stride": [lambda d: normal(d, 1, 1).expand(32, 32) @ normal(d, 32, 32)],
    "type promotion": [
        lambda d: torch.tensor([-2, 0, 1]).to(d).erf(),
        lambda d: torch.tensor([1, 2, 3]).to(d).log(),
        lambda d: normal(d, 8).half() * normal(d, 8),
    ],
    "default dtype": [lambda d: torch.arange(0.5, 2.0, 0.25, device=d)],
    "empty operand": [lambda d: normal(d, 0).cumsum(0), lambda d: normal(d, 0, 3).prod()],
    "out is resized": [
        lambda d: aten.sum.out(normal(d, 8, 8), out=normal(d, 8, 8)),
        lambda d: torch.exp(normal(d, 8), out=normal(d, 0)),
    ],
    "half-precision range": [cancelling_product],
    "string argument": [
        lambda d: F.conv2d(normal(d, 1, 4, 6, 6), normal(d, 4, 4, 3, 3), padding="same"),
    ],
    "optional argument": [lambda d: F.rms_norm(normal(d, 3, 8), (8,))],
    "three dimensions": [layer_norm_gradient],
    "saved for the backward": [frozen_batch_norm_gradient],
    "negative index": [lambda d: normal(d, 7, 3)[torch.tensor([-2, 1, -7]).to(d)]],
    "ignored operand": [
        lambda d: torch.addmv(normal(d, 6) * torch.nan, normal(d, 6, 4), normal(d, 4), beta=0)
    ],
    "cells around a view": [lambda d: (torch.arange(12).view(2, 6) == 3).to(d)[:, :2].any()],
    "neighbouring integers": [lambda d: torch.tensor([2**25, 2**25 + 1]).to(d) > 2**25],
    "conversion": [lambda d: (normal(d, 5) > 9).copy_(normal(d, 5).sigmoid())],
    "lazy bits": [
        lambda d: complex_normal(d, 3, 4).conj().resolve_conj(),
        lambda d: complex_normal(d, 6).conj().imag.sin(),
    ],
    "complex": [lambda d: complex_normal(d, 6).mul_(complex_normal(d, 6))],
    "partial sums": [lambda d: torch.full((300, 300), 250.0).half().to(d).mean()],
    "strides of a result": [
        lambda d: normal(d, 3, 5, 4)[:, torch.tensor([4, 1]).to(d)].view(6, 4),
    ],
    "refused call": [lambda d: is_refused(lambda: torch.arange(3).to(d).sub_(1.5))],
    "private op": [
        lambda d: aten._weight_norm_interface(normal(d, 4, 6).half(), normal(d, 4, 1).half())[1]
    ],
    "generator": [draws_repeat],
    "small values": [lambda d: (normal(d, 8) * 1e-9).expm1() * 1e9],
    "number beyond the dtype": [
        lambda d: half(d, 0, 0.001, 0.5) * 65536,
        lambda d: half(d, 0, 0.001, 0.5).mul_(-70000),
        lambda d: torch.tensor([44, 45], dtype=torch.int8).to(d) == 300,
        lambda d: is_refused(lambda: half(d, 1).masked_fill(half(d, 1) > 0, -1e9)),
        lambda d: torch.zeros(2).to(d).add(2**30, alpha=4),
    ],
    "number between two values": [
        lambda d: half(d, 0.05, 0.1, 0.2) == 0.1,
        lambda d: half(d, 0.05, 0.1, 0.2).bfloat16() > 0.1,
        lambda d: half(d, 0.05, 0.1, 0.2) == torch.tensor(0.1),
        lambda d: half(d, 0.05, 0.1, 0.2) < torch.tensor(0.1).to(d),
        lambda d: half(d, 0, 2) ** 1e-8,
        lambda d: half(d, 0).bfloat16().isclose(torch.tensor([1e-8]).bfloat16().to(d)),
        with_changing_numbers,
    ],
    "number of another kind": [
        lambda d: torch.tensor([2**30 + 1]).to(d).masked_fill(half(d, 0) > 0, 2.0) - 2**30,
        lambda d: torch.addcmul(half(d, 1), half(d, 40000), half(d, 0.001), value=2),
    ],
    "total beyond its input": [
        lambda d: torch.full((4, 8), 2**30, dtype=torch.int32).to(d).cumsum(0),
        lambda d: torch.full((4, 8), 2**30, dtype=torch.int32).to(d).mean(1, dtype=torch.float32),
        lambda d: half(d, -60000).lerp(half(d, 60000), 0.25),
    ],
    "memory format": [
        lambda d: strides(
            torch.zeros_like(normal(d, 2, 3).T, memory_format=torch.contiguous_format)
        ),
        lambda d: strides(
            torch.ones_like(normal(d, 2, 3, 4, 5), memory_format=torch.channels_last)
        ),
    ],
    "more than one block": [
        lambda d: torch.isin(torch.tensor([200.0]).to(d), torch.arange(300.0).to(d))
    ],
}


def wrong(call, device):
    try:
        torch.testing.assert_close(call(device).cpu(), call("cpu"), atol=1e-2, rtol=1e-2)
    except Exception as error:
        return repr(error)
    return None


def check_every_kind(manifest, **options):
    """Each call gives the CPU's value under the manifest, and does not without its exclusions."""
    import flagreg

    calls = {(kind, n): call for kind, found in KINDS.items() for n, call in enumerate(found)}
    with flagreg.activate(manifest, strict=True, **options) as act:
        assert {name: how for name, call in calls.items() if (how := wrong(call, act.device))} == {}
        assert act.stats() == {}, "a call that fell back is not a pass"
    with flagreg.activate(manifest, strict=True, exclusions=False, **options) as act:
        assert [name for name, call in calls.items() if not wrong(call, act.device)] == []
