"""A crash journal: what a process has found, and what it is doing now, in files that outlive it.

A kernel may abort or hang its process. So before each call the process notes what to conclude if
it never returns, and the parent reads that afterwards.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from flagreg import files

Record = TypeVar("Record", bound=BaseModel)
Status = TypeVar("Status", bound=BaseModel)


class Journal(Generic[Record, Status]):
    """Appends records to `NAME.jsonl`, and overwrites the one line of `NAME.status`."""

    def __init__(self, folder: Path, name: str, record: type[Record], status: type[Status]) -> None:
        self._records, self._status = folder / f"{name}.jsonl", folder / f"{name}.status"
        self._record_model, self._status_model = record, status
        self._offset = 0
        self._last: Status | None = None

    def append(self, record: Record) -> None:
        # It starts a new line, since an earlier process may have been killed part-way through one.
        _write(self._records, os.O_APPEND, b"\n" + _line(record))

    def new_records(self) -> Iterator[Record]:
        """The complete records that this object has not read yet."""
        with suppress(FileNotFoundError), self._records.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                self._offset += len(line) * line.endswith(b"\n")
                with suppress(ValidationError):
                    if line.strip() and line.endswith(b"\n"):
                        yield self._record_model.model_validate_json(line)

    def set_status(self, status: Status | None) -> None:
        _write(self._status, 0, _line(status) if status else b"\n")

    def status(self) -> Status | None:
        """The latest status. While one is being written, this may be the one before."""
        with suppress(FileNotFoundError, ValidationError):
            line = self._status.read_bytes().partition(b"\n")[0]
            self._last = self._status_model.model_validate_json(line) if line else None
        return self._last


def _line(model: BaseModel) -> bytes:
    return model.model_dump_json(exclude_defaults=True).encode() + b"\n"


def _write(path: Path, flags: int, content: bytes) -> None:
    """Writes without truncating, so that a reader never finds the file empty."""
    flags |= os.O_WRONLY | os.O_CREAT
    with files.writing(path), os.fdopen(os.open(path, flags, 0o600), "wb") as file:
        file.write(content)
