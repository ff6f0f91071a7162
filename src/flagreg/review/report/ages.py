"""Finds the age of an entry's evidence, from its own `date` or else from git."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from flagreg.manifest.entries import Justified
from flagreg.manifest.models import Entry
from flagreg.provenance.git import GitError
from flagreg.provenance.history import Repository
from flagreg.text import count


@dataclass(frozen=True)
class Age:
    date: datetime.date
    days: int
    is_stated: bool
    """If not, `date` is when the evidence was committed, and it may be older than that."""

    def __str__(self) -> str:
        if self.days < 0:
            return f"dated {self.date}, which is in the future"
        units = ((730, 365, "year"), (61, 30, "month"), (0, 1, "day"))
        span = next(
            count(self.days // size, unit) for least, size, unit in units if self.days >= least
        )
        ago = f"{span} ago" if self.days else "today"
        return f"seen {ago}" if self.is_stated else f"committed {ago} ({self.date})"


class Ages:
    def __init__(self, today: datetime.date) -> None:
        self._today = today
        self._dates: dict[Path, dict[int, datetime.date]] = {}

    def of(self, entry: Entry[Justified]) -> Age | None:
        if (evidence := entry.spec.evidence) is None:
            return None
        line = entry.source.line((*entry.location, "evidence"))
        date = evidence.date or self._committed(entry.source.path.resolve()).get(line)
        return Age(date, (self._today - date).days, bool(evidence.date)) if date else None

    def _committed(self, path: Path) -> dict[int, datetime.date]:
        if path not in self._dates:
            try:
                self._dates[path] = Repository(path.parent).dates(path)
            except GitError:  # it is in no repository, or is not tracked
                self._dates[path] = {}
        return self._dates[path]
