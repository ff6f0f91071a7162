"""Works out a kernel's envelope while its samples run."""

from collections.abc import Iterable, Sequence

from flagreg.manifest.lock import Verdicts
from flagreg.review.results.verify import OpResult
from flagreg.rules import call_forms
from flagreg.rules.call_forms import DTYPES, FORMS
from flagreg.testing.trial import Trial

_OFTEN_USED = "strided", "broadcast", "scalar"
_DEAREST_FIRST = (
    *("float32", "bfloat16", "float16", *_OFTEN_USED, *DTYPES),
    *(word for word in FORMS if word not in _OFTEN_USED),
)
"""What it would cost programs to keep such calls from a kernel."""


class Learner:
    """Blames each failure on one dtype or form, which the envelope then leaves out."""

    def __init__(self, recorded: Verdicts) -> None:
        self._recorded = recorded
        self.failed = dict.fromkeys(recorded.failed, "")
        """With the failure that is to blame for each, if it was in this run."""

    def admits(self, forms: Iterable[str]) -> bool:
        return self.failed.keys().isdisjoint(forms)

    def blame(self, failure: Trial, simpler: Iterable[Trial], ordinary: Trial) -> bool:
        """Returns False for a failure that no envelope can keep out, as on a plain call.

        What a simpler sample lacks, and passes without, is the likeliest cause.
        """
        if failure.repaired or failure.key != ordinary.key:
            return False
        if not self.admits(failure.forms):
            return True
        suspects = failure.forms - ordinary.forms - {"float32"}
        passing = [trial.forms for trial in simpler if trial.verdict == "passed"]
        lost = {word for forms in passing for word in suspects - forms}
        if suspects:
            word = max(lost or suspects, key=_DEAREST_FIRST.index)
            self.failed[word] = f"{failure.call}: {failure.detail}"
        return bool(suspects)

    def result(self, trials: Sequence[Trial], coverage: OpResult) -> Verdicts:
        """What has passed on the kernel itself, in this run or an earlier one.

        A dtype needs a pass on a call that is not varied. Any kernel passes on an empty one.
        """
        thin = {name for name, each in coverage.dtypes.items() if each.thin}
        passes = [
            trial
            for trial in trials
            if trial.verdict == "passed" and not trial.repaired and self.admits(trial.forms)
        ]
        anchors = (t for t in passes if not t.kinds and t.dtype not in thin)
        dtypes = {word for trial in anchors for word in trial.forms if word in DTYPES}
        anchored = (trial for trial in passes if trial.forms & DTYPES.keys() <= dtypes)
        passed = {word for trial in anchored for word in trial.forms}
        # Few ops have a sample to refuse, and asking the meta kernel about every call is slow.
        passed |= {"refused", *self._recorded.passed}
        return Verdicts(
            passed=call_forms.in_order(passed - self.failed.keys()),
            failed=call_forms.in_order(self.failed),
        )
