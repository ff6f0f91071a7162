"""The `kernel` remedy: gives a call to an [aten-kernel.NAME] from vendor/."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args, Kernel, Kwargs, Op
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch import capture, evaluator, synchronising, vendored
from flagreg.dispatch.repairs import results
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.prediction import Declined, predict
from flagreg.dispatch.replay import tracing
from flagreg.errors import NotSimulated
from flagreg.manifest.models import Declaration
from flagreg.manifest.repairs import AtenKernel
from flagreg.provenance.location import locate
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import Condition


class VendoredOp:
    """One overload of a vendored aten kernel. Its module is imported by its first call."""

    def __init__(self, declared: Declaration[AtenKernel], op: Op, accelerator: Accelerator) -> None:
        self._declared, self.op, self._accelerator = declared, op, accelerator
        self._launching = tracing.launching(lambda _, args, kwargs: self._function(*args, **kwargs))
        envelope = Condition.of(declared.spec.envelope)
        self._takes: evaluator.Test = lambda args, kwargs: False
        if not obstacle(envelope, op.arguments):
            self._takes = evaluator.any_of([envelope], op, accelerator)

    @cached_property
    def _function(self) -> Kernel:
        entry = vendored.load(self._declared.spec.entry, locate(self._declared))
        if isinstance(entry, Mapping) and self.op.key not in entry:
            raise Declined(f"{self._declared.spec.entry} has no {self.op.key}")
        function: Kernel = entry[self.op.key] if isinstance(entry, Mapping) else entry
        return function

    def run(self, call: Call) -> Any:
        """Runs a call to the kernel's overload, or to a form that follows from it."""
        op, device, values = self.op, call.device, call.values
        if op is not call.op:
            values = results.for_sibling(call.op, values)
        if self._declared.spec.envelope and not self._takes(*op.unbind(values)):
            raise Declined("it is outside the kernel's envelope")
        if self._declared.spec.differentiable:
            return self._run_differentiable(call)
        if self._accelerator.is_capturing() and synchronising.reads_values(op, *op.unbind(values)):
            raise Declined("values cannot be read while a graph is captured")
        if not self._declared.spec.uses_random_key and capture.draws(op, *op.unbind(values)):
            tracing.refuse()
            if self._accelerator.is_capturing():
                raise Declined("each replay of a graph would draw the same numbers")
        is_trusted = self._declared.spec.self_checking and op is call.op
        written = call.targets() if call.writes_results and not is_trusted else []
        layouts = None if is_trusted else predict(op, values)
        resolved = {k: results.without_lazy_bits(v) for k, v in op.with_defaults(values).items()}
        if self._declared.spec.structured:
            if layouts is None and synchronising.BY_VALUE.isdisjoint(op.overload.tags):
                raise Declined("PyTorch has no meta kernel for it")
            out: list[Tensor | None] = [*written]
            if not (written and layouts and self._may_write_directly(call, written, layouts)):
                out = [layout and layout.allocate(device) for layout in layouts or ()]
            args = (
                results.as_returned(op, out) if out else None,
                *results.inputs(op, resolved).values(),
            )
            kwargs: dict[str, Any] = {}
        else:
            args, kwargs = op.unbind(resolved)
        result = self._call(device, args, kwargs)
        if not written:
            return results.conform(op, values, result, layouts)
        results.write(call.op, written, result, was_predicted=layouts is not None)
        return results.as_returned(call.op, written)

    def _run_differentiable(self, call: Call) -> Any:
        """Runs a kernel that stands for a composite op. It checks the call itself."""
        backend, operands = self._accelerator.device.dispatch_key, results.operands(call.values)
        is_watched = torch_runtime.is_watched(backend, call.keyset, operands)
        if is_watched and torch_runtime.knows_only_aten(operands):
            raise Declined("a transform or a subclass has no rule for the kernel's ops")
        return self._call(call.device, (), call.values | {"is_watched": is_watched})

    def _call(self, device: torch.device, args: Args, kwargs: Kwargs) -> Any:
        try:
            host = self._accelerator.host
            is_current = device.index in (None, host.current_device())
            with nullcontext() if is_current else host.device(device.index):
                return self._launching(None, args, kwargs)
        except NotSimulated:
            raise
        except NotImplementedError as error:
            raise Declined(str(error)) from None

    def _may_write_directly(self, call: Call, written: list[Tensor], fresh: Sequence[Any]) -> bool:
        """Whether the caller's tensors can stand for fresh ones. Only `self` may also be read."""
        others = results.inputs(call.op, call.values)
        if call.op.arguments[0].is_written:
            del others[call.op.arguments[0].name]
        return all(
            target.dtype == like.dtype
            and not (target.is_conj() or target.is_neg())
            and not any(torch_runtime.shares_storage(target, t) for t in results.operands(others))
            for target, like in zip(written, fresh, strict=True)
        )
