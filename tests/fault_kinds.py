"""Calls that stock FlagGems 5.0.2 gets wrong on an H100, a few for each kind of fault."""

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
}


def check_every_kind(manifest, **options):
    """Each call gives the CPU's value under the manifest, and does not without its exclusions."""
    import flagreg

    def wrong(call, device):
        try:
            torch.testing.assert_close(call(device).cpu(), call("cpu"), atol=1e-2, rtol=1e-2)
        except Exception as error:
            return repr(error)
        return None

    calls = {(kind, n): call for kind, found in KINDS.items() for n, call in enumerate(found)}
    with flagreg.activate(manifest, strict=True, **options) as act:
        assert {name: how for name, call in calls.items() if (how := wrong(call, act.device))} == {}
        assert act.stats() == {}, "a call that fell back is not a pass"
    with flagreg.activate(manifest, strict=True, exclusions=False, **options) as act:
        assert [name for name, call in calls.items() if not wrong(call, act.device)] == []
