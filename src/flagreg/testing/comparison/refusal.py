"""Finds out whether PyTorch refuses a call for a reason that every kernel should share."""

import re
from contextlib import nullcontext

import torch

from flagreg.testing.calls import Call
from flagreg.testing.comparison.outcome import During, Placed

_CPUS_LIMIT = re.compile(
    r"not (yet )?implemented|\bcpu\b|mkl|primitive|itensor|internal assert", re.IGNORECASE
)


def error_of(call: Call, device: torch.device, during: During = nullcontext) -> Exception | None:
    """Runs a call, and returns what it raises."""
    placed = Placed(call, device)
    try:
        with during():
            placed.call.run()
    except Exception as error:
        return error
    return None


def reason(call: Call) -> Exception | None:
    """Why the CPU refuses a call, unless it only lacks a kernel or objects to a value.

    A GPU checks values with assertions, which end the process.
    """
    cpu = torch.device("cpu")
    error = error_of(call, cpu)
    if not error or isinstance(error, NotImplementedError) or _CPUS_LIMIT.search(str(error)):
        return None
    for value in (0, 1):
        uniform = {
            at: t.new_full(t.shape, value) for at, t in call.inputs.items() if t.is_contiguous()
        }
        if not error_of(call.having(uniform), cpu):
            return None
    return error
