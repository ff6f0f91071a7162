"""Sums up an op's trials, and says where they are too few to count as evidence."""

from collections import Counter
from collections.abc import Sequence

from flagreg.review.results.verify import Coverage, OpResult
from flagreg.testing.trial import Trial
from flagreg.tools.verify.worker.observer import TrialObserver

# The simulator is expected to give up on these, once it has checked their launches.
_LARGE = frozenset({"long", "large-index", "past-2^31", "rare-event"})


def _coverage(trials: Sequence[Trial]) -> Coverage:
    counts = Counter(trial.verdict for trial in trials)
    aside = [t for t in trials if t.verdict == "set-aside" and _LARGE.isdisjoint(t.kinds)]
    is_thin = len(aside) > counts["passed"] + counts["failed"] or any(not t.kinds for t in aside)
    ran = [trial for trial in trials if trial.verdict in ("passed", "diverted")]
    places = Counter(trial.ran_on for trial in [t for t in ran if not t.kinds] or ran)
    return Coverage(
        passed=counts["passed"],
        failed=counts["failed"],
        diverted=counts["diverted"],
        set_aside=counts["set-aside"],
        thin=aside[0].detail if is_thin else None,
        ran_on=max(places, key=places.__getitem__, default=None),
    )


def op_result(
    trials: Sequence[Trial],
    observer: TrialObserver,
    key: str,
    note: str | None,
    *,
    is_partial: bool,
) -> OpResult:
    """In a partial run, of some kinds alone, a call that was rightly refused is evidence too."""
    valid = [trial for trial in trials if trial.verdict != "invalid"]
    dtypes = {
        dtype: _coverage([trial for trial in valid if trial.dtype == dtype])
        for dtype in dict.fromkeys(trial.dtype for trial in valid)
    }
    counts = Counter(trial.verdict for trial in trials)
    thin = [each.thin for each in dtypes.values() if each.thin]
    is_shown = any(each.passed and not each.thin for each in dtypes.values())
    is_shown |= is_partial and counts["refused"] > 0
    is_shown &= not any(trial.ordinary and trial.verdict == "set-aside" for trial in trials)
    route = observer.routes[key]
    status = "failed" if counts["failed"] else "passed" if is_shown else "untested"
    may_repair = route.is_repaired and not (valid and len(valid) == counts["diverted"])
    if status == "untested" and not (route.routed or may_repair):
        status = "excluded"
    elif status == "untested":
        note = "no OpInfo sample calls it, and no recorded model"
        if thin:
            note = f"too many of its calls were set aside: {thin[0]}"
        elif trials:
            note = "no sample reached its kernel" if valid else trials[0].detail
    passes = [trial for trial in trials if trial.verdict == "passed"]
    ordinary = (trial.dtype for trial in passes if trial.ordinary and not trial.repaired)
    asks_for = {limit for trial in trials for limit in trial.asks_for}
    return OpResult.model_validate(
        {verdict: counts[verdict] for verdict in ("passed", "failed", "diverted", "refused")}
        | {
            "status": status,
            "dtypes": dtypes,
            "ordinary": next(ordinary, None),
            "relaunched": sum(trial.replayed for trial in trials),
            "repaired": sum(t.repaired and t.verdict in ("passed", "failed") for t in trials),
            "note": note,
            "asks_for": sorted(filter(observer.manifest.device.lacks, asks_for)),
        }
    )
