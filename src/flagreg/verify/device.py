"""What a process that tests kernels asks about its device, and about a kernel's error."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import torch
from triton.errors import TritonError

from flagreg.manifest.entries import Symptom
from flagreg.runtime.installation import Installation
from flagreg.runtime.stack import Stack
from flagreg.sim import Simulator
from flagreg.text import one_line
from flagreg.verify.results import Platform

_FAULT_STATUS = 70


def platform(installation: Installation) -> Platform:
    stack, simulated = installation.stack, isinstance(installation.stack, Simulator)
    name = getattr(getattr(torch, stack.device.name), "get_device_name", stack.describe)
    return Platform(
        device=stack.describe() if simulated else name(),
        simulated=simulated,
        versions=installation.plan.inventory.versions,
    )


def is_healthy(device: torch.device) -> bool:
    """After a fault, a device may fail every later call."""
    try:
        getattr(torch, device.type).synchronize(device)
        return bool(torch.ones(1).to(device).cpu())
    except Exception:
        return False


def abandon(error: BaseException) -> NoReturn:
    """End a process whose device has faulted. Only a new one can go on."""
    print(describe(error), file=sys.stderr, flush=True)
    os._exit(_FAULT_STATUS)


def bounded(stack: Stack, steps: int) -> AbstractContextManager[None]:
    """On the simulator, give up on a block's work, so that a slow call is not taken for a hang."""
    if not isinstance(stack, Simulator):
        return nullcontext()
    from flagreg.sim.interpreter import language

    return language.at_most(steps)


def is_excused(stack: Stack, error: Exception) -> bool:
    """Whether an error says nothing of the kernel that raised it."""
    return isinstance(error, torch.OutOfMemoryError) or stack.excuses(error)


def symptom(error: Exception) -> Symptom:
    compiling = isinstance(error, TritonError) or "cannot compile" in str(error)
    return "compile-error" if compiling else "raises"


def describe(error: BaseException) -> str:
    while isinstance(error, TritonError) and error.__cause__:
        error = error.__cause__
    # A compiler's error quotes the kernel first, and gives its reason last.
    lines = str(error).strip().splitlines()
    text = lines[-1 if isinstance(error, TritonError) else 0] if lines else ""
    return one_line(f"{type(error).__name__}: {text}".removesuffix(": "), 200)
