"""Makes a call's device current while its kernel runs, since Triton launches on the current one."""

from typing import Any

from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.operands import finder


def guarded(op: Op, kernel: Step, accelerator: Accelerator) -> Step:
    name, operands = accelerator.device.name, finder(op.arguments)
    current = accelerator.host.current_device  # a factory may be what starts the device

    def index_of(args: Args, kwargs: Kwargs) -> Any:
        if (device := kwargs.get("device")) is not None and device.type == name:
            return device.index
        return next((t.get_device() for t in operands(args, kwargs) if not t.is_cpu), None)

    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        if (index := index_of(args, kwargs)) is None or index == current():
            return kernel(keyset, args, kwargs)
        with accelerator.on(index):
            return kernel(keyset, args, kwargs)

    return run
