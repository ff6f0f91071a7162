"""Gives an aten call to a kernel from vendor/. Its rule has tested the envelope."""

from typing import Any

from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target
from flagreg.dispatch.replay import tracing


class VendoredKernel(Action):
    def build(self, target: Target) -> Step:
        interface = self.entry.interface
        kernel = self.context.vendored.kernels[interface.key][self.entry.name]
        convert = interface.converters[target.op.key]

        def launch(keyset: Any, args: Args, kwargs: Kwargs) -> Tensor:
            converted, restore = convert(*args, **kwargs)
            result: Tensor = restore(kernel.launch(converted))
            return result

        return tracing.launching(launch)
