"""Runs trials through `torch.compile`, so that what is tested is the kernels that it generates."""

from typing import Any

import torch

from flagreg.compat import triton_hooks
from flagreg.compat.ops import Args, Kwargs
from flagreg.testing.comparison.compare import compare
from flagreg.testing.comparison.outcome import Placed
from flagreg.testing.proposals.facts import meets
from flagreg.testing.samples.forms import is_random
from flagreg.testing.trial import Trial, failing
from flagreg.tools.verify.worker.observer import Observation
from flagreg.tools.verify.worker.trials import Sample, TrialRunner


def _apply(overload: Any, args: Args, kwargs: Kwargs) -> Any:
    return overload(*args, **kwargs)


class CompiledRunner(TrialRunner):
    """Whatever Inductor leaves to routed kernels runs on the reference here."""

    _latest = ""
    """The last call, whose graph serves the next one too if only values differ."""

    def _run(self, sample: Sample, trial: Trial, seen: Observation) -> dict[str, Any]:
        call, observer = sample.call, self.observer
        dtypes = {tensor.dtype for tensor in call.operands.values()}
        is_proposed = meets(call, observer.candidates.get(call.key, ()))
        if is_proposed or is_random(call) or observer.generation.runs_eagerly(call.op, dtypes):
            return {"verdict": "diverted"}
        self.journal.set_status(trial)
        try:
            truth, native = self._references(sample, call)
        except Exception as error:
            self._leave_if_broken(error)
            return {"detail": triton_hooks.describe_error(error)}
        self.journal.set_status(trial.model_copy(update={"verdict": "failed", "compiled": True}))
        if self._latest != str(call):
            self._latest = str(call)
            torch.compiler.reset()
        placed, before = Placed(call, observer.device), observer.generated_launches
        try:
            result = torch.compile(_apply, dynamic=False)(call.op.overload, *placed.call.split())
            observer.host.synchronize()
        except Exception as error:
            self._leave_if_broken(error)
            return self._raised(error) | {"compiled": True}
        if observer.generated_launches == before:
            return {"verdict": "diverted"}
        mismatch = compare(call, placed.outcome(result), native, truth)
        return (failing(mismatch) if mismatch else {"verdict": "passed"}) | {"compiled": True}
