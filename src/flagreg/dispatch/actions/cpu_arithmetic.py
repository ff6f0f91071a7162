"""The `cpu-arithmetic` patch: computes a call on the CPU."""

from flagreg.compat.ops import Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.dispatch.observer import Target

# Moving data is no arithmetic, and it is how operands get to the CPU.
_TRANSFERS = ("_to_copy.default", "copy_.default", "_local_scalar_dense.default")
# The CPU has no kernel that counts integers into bins, and a portable one does it in 32 bits.
_NOT_ON_THE_CPU = ("histc.default", "histc.out")


class CpuArithmetic(Action):
    def build(self, target: Target) -> Step | None:
        op = target.op
        if op.is_view or op.key in (*_TRANSFERS, *_NOT_ON_THE_CPU):
            return None
        return self.context.usage.calls.counted(
            op, "host", "cpu", lambda keyset, args, kwargs: run_on_cpu(op, args, kwargs)
        )
