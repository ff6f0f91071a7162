"""One op's journal: a file of JSON lines that outlives its worker.

Before each call, the worker writes what to conclude should it die. A job that starts again skips
the trials that are on record, so the same file serves crashes, Ctrl-C and `--resume`.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from flagreg.manifest.entries import Symptom
from flagreg.manifest.models import Limit
from flagreg.verify.judge.mismatch import Mismatch
from flagreg.verify.results import Finding, OpResult, Retest


class Trial(BaseModel):
    """One sample on one kernel."""

    id: str
    key: str
    verdict: Literal["passed", "failed", "diverted", "invalid"] = "invalid"
    """`invalid` means that the sample shows nothing: the reference rejects it, for example."""
    symptom: Symptom | None = None
    detail: str = ""
    mismatch: Mismatch | None = None
    call: str = ""
    dtype: str = ""
    kinds: tuple[str, ...] = ()
    facts: frozenset[str] = frozenset()
    ordinary: bool = False
    statistical: bool = False
    """It failed a test of its distribution, which a smaller sample passes for want of draws."""
    explained: bool = False
    """A simpler sample fails in the same way."""
    inner: tuple[str, ...] = ()
    """The other routed ops that the call reaches."""
    asks_for: frozenset[Limit] = frozenset()
    relaunched: bool = False
    """`fast-launch` served the call too, and gave the same bits."""
    retest: bool = False
    died: bool = False

    @property
    def manner(self) -> tuple[Symptom | None, str]:
        """Equal for failures that differ only in their figures."""
        return self.symptom, re.sub(r"\(.*?\)|\[.*?\]|-?\d[\d.e+-]*|, such as .*", "", self.detail)[
            :80
        ]


def failing(mismatch: Mismatch) -> dict[str, Any]:
    """The fields of a trial that has this mismatch."""
    return {
        "verdict": "failed",
        "symptom": "wrong-result",
        "detail": mismatch.text,
        "mismatch": mismatch,
        "statistical": mismatch.kind in ("draws", "distribution", "repeats"),
    }


class Report(BaseModel):
    result: OpResult
    findings: list[Finding] = []
    retests: dict[str, Retest] = {}
    fatal: tuple[str, ...] = ()
    """The exclusions whose retest killed a worker."""
    evidence: list[Trial] = []


class _Line(BaseModel):
    pending: Trial | None = None
    trial: Trial | None = None
    incident: str | None = None
    report: Report | None = None


class Journal:
    def __init__(self, folder: Path, key: str) -> None:
        self._path = folder / f"{key}.jsonl"
        self.trials: dict[str, Trial] = {}
        self.incidents: list[str] = []
        self.pending: Trial | None = None
        self.report: Report | None = None
        for text in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValidationError):  # a worker may be killed part-way through a line
                self._apply(_Line.model_validate_json(text))

    def _apply(self, line: _Line) -> None:
        self.pending, self.report = line.pending, line.report or self.report
        if line.trial:
            self.trials[line.trial.id] = line.trial
        if line.incident:
            self.incidents.append(line.incident)

    def write(
        self,
        *,
        pending: Trial | None = None,
        trial: Trial | None = None,
        incident: str | None = None,
        report: Report | None = None,
    ) -> None:
        line = _Line(pending=pending, trial=trial, incident=incident, report=report)
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"\n{line.model_dump_json(exclude_defaults=True)}")
        self._apply(line)
