"""One op's journal. A job that starts again skips the trials that it holds.

So the same files serve crashes, Ctrl-C and `--resume`.
"""

from pathlib import Path

from pydantic import BaseModel

from flagreg.review.results.verify import Finding, OpResult, Retest
from flagreg.testing.journal import Journal
from flagreg.testing.trial import Trial


class Report(BaseModel):
    result: OpResult
    findings: list[Finding] = []
    retests: dict[str, Retest] = {}
    fatal: tuple[str, ...] = ()
    """The exclusions whose retest killed a worker."""
    evidence: list[Trial] = []


class Record(BaseModel):
    trial: Trial | None = None
    incident: str | None = None
    report: Report | None = None


class OpJournal(Journal[Record, Trial]):
    """One op's trials and report. Its status is the running trial, should the worker die."""

    def __init__(self, folder: Path, key: str) -> None:
        super().__init__(folder, key, Record, Trial)
        self.trials: dict[str, Trial] = {}
        self.incidents: list[str] = []
        self.report: Report | None = None
        for record in self.new_records():
            self._apply(record)

    def add(self, **fields: Trial | str | Report) -> None:
        self.append(record := Record.model_validate(fields))
        self._apply(record)
        if not record.incident:
            self.set_status(None)

    def _apply(self, record: Record) -> None:
        self.report = record.report or self.report
        if record.trial:
            self.trials[record.trial.id] = record.trial
        if record.incident:
            self.incidents.append(record.incident)
