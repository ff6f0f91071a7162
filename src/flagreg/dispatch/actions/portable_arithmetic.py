"""The `portable-arithmetic` patch: what becomes of a call that no supply has taken."""

from flagreg.compat.ops import Step
from flagreg.dispatch import native
from flagreg.dispatch.actions.cpu_arithmetic import CpuArithmetic
from flagreg.dispatch.observer import Target


class PortableArithmetic(CpuArithmetic):
    def build(self, target: Target) -> Step | None:
        """The device's own kernel gets no arithmetic. A composite op's parts are routed in turn."""
        backend, on_cpu = self.accelerator.device.dispatch_key, super().build(target)
        if target.op.is_view:
            return None
        return on_cpu if on_cpu and native.has_kernel(target.op.key, backend) else target.previous
