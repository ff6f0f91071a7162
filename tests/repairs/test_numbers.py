"""Numbers that do not fit the data's dtype, on a device whose calls are repaired."""

import torch
import torch.nn.functional as F
from fault_kinds import KINDS, half, is_refused, wrong
from support import forked

import flagreg

OF_REPAIRS = [
    lambda d: 65536 ** half(d, 0.001, 0.5),
    lambda d: F.hardshrink(half(d, 0.3, 0.5), 0.3),
    lambda d: half(d, 0.1, 0.3).gt_(torch.tensor(0.3)),
    lambda d: half(d, 0.1, 0.2) % 0.1,
    lambda d: torch.div(half(d, 30, 90).char(), torch.tensor(300), out=torch.empty(2, device=d)),
    lambda d: is_refused(lambda: half(d, 1, 2).clamp_min(65536)),
    lambda d: half(d, 0.3, 0.5).greater(0.3),
    lambda d: half(d, 1, torch.inf).greater(65536),
    lambda d: half(d, 0.1, 0.5).float().bfloat16().greater(0.1),
    lambda d: half(d, 0.3, 0.5).greater(torch.tensor(0.3)),
    lambda d: torch.greater(half(d, 0.3, 0.5), 0.3, out=torch.empty(2, dtype=bool, device=d)),
    lambda d: torch.ops.aten.mul.Tensor(2, half(d, 1, 3).to(torch.float8_e4m3fn)).float(),
]


@forked
def test_each_gives_pytorchs_value():
    kinds = [calls for kind, calls in KINDS.items() if kind.startswith(("number", "total"))]
    calls = [*OF_REPAIRS, *(call for calls in kinds for call in calls)]
    with flagreg.activate("gcu300", simulate=True, strict=True) as act:
        assert {n: how for n, call in enumerate(calls) if (how := wrong(call, act.device))} == {}
        assert act.stats() == {}, "a call that fell back is not a pass"
