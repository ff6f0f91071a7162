"""What a worker does for `verify --modules`."""

import random
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from flagreg import providers
from flagreg.api import Activation, activate
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError
from flagreg.review.results.verify import ModuleResult, Platform
from flagreg.rules.check import check
from flagreg.testing import pool
from flagreg.text import one_line
from flagreg.tools.verify.settings import Settings

if TYPE_CHECKING:
    from flagreg.device.accelerator import Accelerator
    from flagreg.tools.verify.modules.cases import Case

_CASES = 12
"""For each module, at depth 1."""
_CALLS_TO_A_CASE = 5
"""A case may take so many times as long as a call may."""


@cache
def _start(worker: pool.WorkerInfo, settings: Settings) -> tuple[Activation, "Accelerator"]:
    warnings.simplefilter("ignore")
    # Processes that share a tuning database crash on its lock, and ours must not reach the user's.
    providers.create(check(settings.manifest).manifest.provider).use_cache(Changes(), worker.folder)
    how = {"simulate": settings.simulate, "exclusions": settings.exclusions}
    try:
        activation = activate(
            settings.manifest, record=True, strict=True, defects=settings.defects, **how
        )
    except ActivationError as error:
        hint = "; add --simulate to use the simulator" * (not settings.simulate)
        raise ActivationError(f"{error}{hint}") from None
    import torch

    assert activation._installation is not None
    accelerator = activation._installation.accelerator
    if not (accelerator.no_compiler or settings.autotune):
        accelerator.draw_configs(settings.seed)
    accelerator.host.set_device(worker.number % accelerator.host.device_count())
    torch.backends.cudnn.allow_tf32 = False
    return activation, accelerator


def survey(worker: pool.WorkerInfo, settings: Settings) -> tuple[Platform, list[str]]:
    """Starts a worker, and lists the modules and optimisers."""
    accelerator = _start(worker, settings)[1]
    from flagreg.testing.device import platform
    from flagreg.tools.verify.modules import cases

    return platform(accelerator), sorted(cases.entries())


def test(worker: pool.WorkerInfo, settings: Settings, name: str) -> ModuleResult:
    """Runs cases of one module or optimiser, until one is wrong or raises."""
    activation, accelerator = _start(worker, settings)
    import torch

    from flagreg.tools.verify.modules import cases

    torch.manual_seed(settings.seed)
    first, *others = cases.entries()[name]()
    count = min(len(others), _CASES * settings.depth - 1)
    result, before = ModuleResult(status="untested"), _on_host(activation)
    for case in (first, *random.Random(settings.seed).sample(others, count)):
        with pool.deadline(_CALLS_TO_A_CASE * settings.timeout):
            _run(case, activation, accelerator, result)
        if result.status in ("wrong", "raises"):
            result.case = one_line(case.text, 400)
            break
    result.through_cpu = sorted(_on_host(activation) - before)
    if result.status == "untested" and result.passed:
        result.status = "cpu" if result.through_cpu else "device"
    return result


def _run(case: "Case", act: Activation, accelerator: "Accelerator", result: ModuleResult) -> None:
    import torch

    from flagreg.testing import device
    from flagreg.tools.verify.modules import judging

    reference = None
    with suppress(Exception):  # PyTorch lists some cases that only a GPU takes
        reference = judging.Reference.of(case)
    if reference is None:
        return
    if case.is_sparse and accelerator.device.dispatch_key == "PrivateUse1":
        result.set_aside("it needs sparse tensors, which the device does not have")
        return
    try:
        found = judging.on(case, act.device, torch.float32)
    except Exception as error:
        if not device.is_healthy(act.device):
            device.exit_after_fault(error)
        if raised := device.raised(accelerator, error):
            result.status, result.detail = "raises", raised["detail"]
        else:
            result.set_aside(one_line(str(error), 200))
        return
    if mismatch := reference.mismatch(found):
        result.status, result.detail = "wrong", mismatch
    else:
        result.passed += 1


def _on_host(activation: Activation) -> Counter[str]:
    found = Counter[str]()
    for call in activation.usage()["calls"]:
        found[call["op"]] += call["count"] * (call["where"] == "host")
    return found
