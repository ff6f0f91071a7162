"""Which of a run's kernels are unreviewed, and which of those the run has shown to be right."""

from collections.abc import Collection, Iterable

from flagreg.manifest.lock import Verdicts
from flagreg.manifest.models import Manifest
from flagreg.review.results.verify import OpResult, Results
from flagreg.rules import acceptance
from flagreg.testing.pool import Pool
from flagreg.text import count, say
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker import kernels


class Review:
    def __init__(self, manifest: Manifest, settings: Settings, pool: Pool) -> None:
        self._manifest = manifest
        answers = pool.map(lambda worker, _: worker.call(kernels.installed, settings), [None])
        ((_, (self.build, self._is_routed)),) = answers
        self.unreviewed = set(self.build.unreviewed(self._is_routed, manifest))

    def accept(self, results: Results, doubtful: Collection[str]) -> None:
        """Adds the kernels that passed to the lock, with their envelopes. Raises `OSError`."""
        shown = {
            key
            for key in (self._is_routed.keys() & results.ops.keys()).difference(doubtful)
            if is_shown(results.ops[key], is_routed=self._is_routed[key])
        }
        passed, envelopes = shown & self.unreviewed, dict[str, Verdicts]()
        known = self._manifest.lock.envelopes if self._manifest.lock else {}
        for key in self._is_routed.keys() & results.ops.keys():
            before, found = known.get((key, self.build.digests[key])), results.ops[key].envelope
            if found and key not in shown:  # it gains nothing, and still loses what it failed
                found = before and Verdicts.common([before, found])
            envelopes |= {key: found} if found and found != before else {}
        if not (passed or envelopes):
            say("no kernel was added to the lock")
            return
        review = f"verify on {results.platform}"
        path = acceptance.accept(self._manifest, self.build, passed, review, envelopes)
        self.unreviewed -= passed
        say(f"recorded {count(len(envelopes), 'envelope')}")
        say(
            f"added {count(len(passed), 'kernel')} to {path}; {len(self.unreviewed)} left to review"
        )

    def among(self, keys: Iterable[str]) -> list[str]:
        return sorted(self.unreviewed.intersection(keys))


def is_shown(result: OpResult, *, is_routed: bool) -> bool:
    """Whether an op passed on its own kernel. That its repairs passed says nothing of the kernel.

    An op that is not routed reaches its kernel only through `normalise`, which counts as a repair.
    """
    return result.status == "passed" and result.passed > (result.repaired if is_routed else 0)
