"""What each process under `flagreg run` leaves for the parent."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from flagreg import files
from flagreg.launch.settings import FOLDER_VARIABLE
from flagreg.review.usage.summary import Summary


class Report(BaseModel):
    process: int
    rank: str | None
    applied: bool = False
    """Whether the manifest took effect in it."""
    failure: str | None = None
    """Why it could not activate, if that ended it."""
    inactive: str | None = None
    """Why it went on without the manifest."""
    summary: Summary | None = None
    usage: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return f"process {self.process}" + (f" (rank {self.rank})" if self.rank else "")

    @property
    def problem(self) -> str | None:
        """Why its calls were not counted."""
        if self.summary:
            return None
        if self.failure:
            return f"could not activate: {self.failure}"
        return self.inactive or "ended before it could report"


def write(**fields: Any) -> None:
    """Replaces this process' report."""
    report = Report(process=os.getpid(), rank=os.environ.get("RANK"), **fields)
    with contextlib.suppress(OSError, KeyError):  # this process may outlive the parent
        path = Path(os.environ[FOLDER_VARIABLE], f"{report.process}.report")
        files.replace(path, json.dumps(report.model_dump()).encode())


def read(folder: str) -> list[Report]:
    """The report of each process that began to activate."""
    paths = sorted(Path(folder).glob("*.report"), key=lambda path: int(path.stem))
    return [Report.model_validate(json.loads(path.read_bytes())) for path in paths]
