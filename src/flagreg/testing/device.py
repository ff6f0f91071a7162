"""What a process that tests kernels asks about its device, and about a kernel's error."""

import os
import sys
from typing import Any, NoReturn

import torch

from flagreg.compat.triton_hooks import describe_error, is_compile_error
from flagreg.device.accelerator import Accelerator
from flagreg.review.results.verify import Platform

_FAULT_STATUS = 70


def platform(accelerator: Accelerator) -> Platform:
    name = getattr(accelerator.host, "get_device_name", accelerator.describe)
    return Platform(
        device=accelerator.describe() if accelerator.is_simulated else name(),
        simulated=accelerator.is_simulated,
        versions=accelerator.provider.versions(),
    )


def is_healthy(device: torch.device) -> bool:
    """Whether the device still works. After a fault, it may fail every later call."""
    try:
        getattr(torch, device.type).synchronize(device)
        torch.empty(1, device=device).uniform_()  # a failed capture may leave the generator in it
        return bool(torch.ones(1).to(device).cpu())
    except Exception:
        return False


def exit_after_fault(error: BaseException) -> NoReturn:
    """Ends a process whose device has faulted. Only a new one can go on."""
    print(describe_error(error), file=sys.stderr, flush=True)
    os._exit(_FAULT_STATUS)


def raised(accelerator: Accelerator, error: Exception) -> dict[str, Any] | None:
    """The fields of a trial whose kernel raised, or None if the kernel is not at fault."""
    # The CPU's allocator, which is also the simulator's, raises a plain RuntimeError.
    lacks_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(
        error
    )
    if lacks_memory or accelerator.is_own_error(error):
        return None
    symptom = "compile-error" if is_compile_error(error) else "raises"
    return {"verdict": "failed", "symptom": symptom, "detail": describe_error(error)}
