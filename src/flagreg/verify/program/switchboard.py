"""A run as the program would have it, but for the calls that the orders set aside."""

from typing import Any

from flagreg.runtime.dispatcher import Args, Kernel, Kwargs, Op
from flagreg.verify.program.interposer import Interposer


class Switchboard(Interposer):
    """It never synchronises, so a fault that depends on timing still shows."""

    def take(self, op: Op, kernel: Kernel, previous: Kernel, args: Args, kwargs: Kwargs) -> Any:
        return kernel(*args, **kwargs)
