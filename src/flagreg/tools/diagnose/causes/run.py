"""Runs an experiment on each op's failing calls, in workers that are replaced when they die."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagreg.launch.settings import Settings
from flagreg.review.results.diagnose import Cause
from flagreg.rules.conditions import Condition
from flagreg.testing import pool
from flagreg.testing.program.supervisor import Program
from flagreg.testing.trial import Trial
from flagreg.text import count, one_line, say
from flagreg.tools.diagnose.causes import saved
from flagreg.tools.diagnose.causes.choice import Steps
from flagreg.tools.diagnose.causes.experiment import Experiment

if TYPE_CHECKING:
    from flagreg.tools.diagnose.causes.worker import Runner

Explained = list[tuple[Condition, Cause]]

_MOST_CALLS = 3
"""The calls of one op that are varied, where no one's condition covers the others."""
_START_UP = 300


@cache
def _runner(worker: pool.WorkerInfo, settings: str) -> "Runner":
    with pool.deadline(_START_UP):
        from flagreg.tools.diagnose.causes.worker import start

        return start(json.loads(settings), worker.folder)


def _task(
    worker: pool.WorkerInfo, settings: str, timeout: float, fork: bool, method: str, *args: Any
) -> Any:
    function = getattr(_runner(worker, settings), method)

    def call() -> Any:
        with pool.deadline(timeout):
            return function(*args)

    return pool.in_fork(worker, call) if fork else call()


@dataclass(frozen=True)
class _Variations:
    worker: pool.Worker
    settings: Settings
    timeout: float
    file: Path
    expects_deaths: bool

    def _call(self, method: str, *args: Any, fork: bool = False) -> Any:
        timeout = self.timeout if method == "attempt" else max(self.timeout, _START_UP)
        return self.worker.call(_task, json.dumps(self.settings), timeout, fork, method, *args)

    def offers(self, steps: Steps) -> tuple[list[int], list[str]]:
        found: tuple[list[int], list[str]] = self._call("offers", self.file, steps)
        return found

    def prepare(self, steps: Steps) -> Trial | None:
        try:
            trial: Trial | None = self._call("prepare", self.file, steps)
        except pool.Died:  # of the reference, which takes some operands on trust
            return None
        return trial

    def attempt(self, trial: Trial) -> Trial:
        try:
            found = self._call("attempt", fork=self.expects_deaths and self.settings["simulate"])
        except pool.Died as death:
            found = {
                "verdict": "failed",
                "symptom": "hang" if death.hung else "abort",
                "died": True,
            }
        return trial.model_copy(update=found)


def explain(
    failures: Mapping[str, Sequence[Trial]], program: Program, timeout: float, budget: int
) -> Iterator[tuple[str, Explained]]:
    """Yields each op with the causes of its failures, as far as its calls were saved."""

    def job(worker: pool.Worker, key: str) -> Explained:
        found: Explained = []
        files = ((trial, saved.find(program.scratch, trial)) for trial in failures[key])
        for trial, file in files:
            if file and len(found) < _MOST_CALLS and not any(trial.meets(c) for c, _ in found):
                variations = _Variations(worker, program.settings, timeout, file, trial.died)
                try:
                    found += filter(None, [Experiment(variations, trial, budget).run()])
                except CancelledError:
                    raise
                except Exception as error:  # the culprit stands, with its condition untested
                    say(f"cannot vary {key}: {one_line(f'{type(error).__name__}: {error}', 300)}")
                    break
        return found

    if failures:
        say(f"varying the failing calls of {count(len(failures), 'op')}")
        with pool.Pool(min(len(failures), pool.default_workers())) as workers:
            yield from workers.map(job, failures)
