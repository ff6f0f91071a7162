"""Standard streams that keep a failed write for the end of the command.

A full disk or a closed pipe then costs none of the files that the command has yet to write.
"""

import io
import os
import sys
from typing import Any

from flagreg.files import WriteError


class Stream(io.RawIOBase):
    """Writes to a descriptor until that fails, and discards the rest."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self._descriptor = name, descriptor
        self.error: WriteError | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                return os.write(self._descriptor, data)
            except OSError as error:
                self.error = WriteError(error.errno, error.strerror, f"to {self.name}")
        return len(data)


def install() -> list[Stream]:
    """Replaces stdout and stderr, unless a caller has redirected them."""
    streams = []
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        if old is getattr(sys, f"__{name}__"):
            # Python has None for a stream that was closed when it started.
            streams.append(Stream(name, old.fileno() if old else -1))
            # The buffer also finishes a short write, which `python -u` would leave cut off.
            new = io.TextIOWrapper(
                io.BufferedWriter(streams[-1]),
                old.encoding if old else "utf-8",
                "backslashreplace",  # a reason may be in any script
                line_buffering=True,
            )
            setattr(sys, name, new)
    return streams
