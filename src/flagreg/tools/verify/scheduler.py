"""Spreads ops over the workers, and decides which trial is to blame when one dies."""

from collections.abc import Callable, Sequence
from pathlib import Path

from flagreg.errors import ActivationError
from flagreg.review.results.verify import OpResult
from flagreg.testing.pool import Died, Pool, Worker
from flagreg.tools.verify.journal import OpJournal, Report
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker import tasks

_ONCE = "but not when it ran again"


def survey(pool: Pool, settings: Settings) -> tasks.Survey:
    """Starts every worker. Raises `ActivationError` if the device is absent or broken."""
    try:
        answers = list(
            pool.map(lambda worker, _: worker.call(tasks.survey, settings), range(len(pool)))
        )
    except Died as death:
        raise ActivationError(f"cannot verify {settings.reference}: at start-up, {death}") from None
    return answers[0][1]


def test_ops(
    pool: Pool,
    settings: Settings,
    keys: Sequence[str],
    folder: Path,
    done: Callable[[str, OpJournal], None],
) -> None:
    """Tests each op that has no report in `folder` yet."""
    folder.mkdir(parents=True, exist_ok=True)
    # Each death costs a new process, so by default one is enough to uphold an exclusion.
    settled: set[str] = set()

    def job(worker: Worker, key: str) -> OpJournal:
        journal = _run_to_report(worker, settings, key, folder, frozenset(settled))
        if journal.report and settings.depth == 1:
            settled.update(journal.report.fatal)
        return journal

    for key, journal in pool.map(job, keys):
        done(key, journal)


def _run_to_report(
    worker: Worker, settings: Settings, key: str, folder: Path, settled: frozenset[str]
) -> OpJournal:
    """Runs an op's job until it has a report.

    After a death, the job starts again in a fresh process, where the suspect trial is the first to
    run. It is blamed only if it fails there too.
    """
    suspect: tuple[str | None, Died] | None = None
    while (journal := OpJournal(folder, key)).report is None:
        journal.set_status(None)  # whatever is pending belongs to an earlier process
        death = None
        try:
            worker.call(tasks.test_op, settings, key, folder, settled)
        except Died as error:
            death = error
        journal = OpJournal(folder, key)
        again = journal.trials.get(suspect[0] or "") if suspect else None
        if suspect and again and again.verdict != "failed":
            journal.add(incident=f"{again.call}: {suspect[1]}, {_ONCE}")
        if death:
            name = pending.id if (pending := journal.status()) else None
            concluded = _conclude(
                journal, death, repeated=suspect is not None and suspect[0] == name
            )
            suspect = None if concluded else (name, death)
    return journal


def _conclude(journal: OpJournal, death: Died, *, repeated: bool) -> bool:
    """Records a death's cause, unless it must be confirmed first. Returns whether it did."""
    pending = journal.status()
    if pending is None and repeated:
        note = f"before any sample ran, {death}"
        journal.add(report=Report(result=OpResult(status="untested", note=note)))
    # A retest is expected to die, and a death in the reference blames no kernel.
    elif pending and (repeated or pending.retest or pending.verdict == "invalid"):
        found = {"symptom": "hang" if death.hung else "abort", "detail": str(death), "died": True}
        journal.add(trial=pending.model_copy(update=found))
    else:
        return False
    return True
