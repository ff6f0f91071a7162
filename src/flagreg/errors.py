"""The exceptions and the warning that flagreg raises, and the diagnostics that they carry."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flagreg.text import inert, printable

Severity = Literal["error", "redundant", "ineffective", "unrecorded", "warning"]
"""An error stops a manifest from loading. A redundant or ineffective entry, or a vendored file that
differs from its record, lets it load but fails `flagreg check`."""


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a manifest: where it is, and what to do about it."""

    path: Path
    line: int | None
    text: str
    message: str
    suggestion: str
    severity: Severity = "error"

    def __str__(self) -> str:
        where = f"{self.path}:{self.line}" if self.line else str(self.path)
        lines = [f"{where}: {self.severity}: {self.message}"]
        if self.text:
            lines.append(f"    {self.text}")
        lines.append(f"  help: {self.suggestion}")
        return inert("\n".join(line.replace("\n", "\\n") for line in lines))


class ManifestError(ValueError):
    """A manifest cannot be used. `problems` holds every reason."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class ActivationError(RuntimeError):
    """A valid manifest could not be activated."""


class UnreviewedError(ActivationError):
    """Kernels are unreviewed, and the manifest makes that an error even without `strict`."""


def cause_of(error: Exception) -> str:
    """An error's text, after its type unless it is an `ActivationError`."""
    return str(error) if isinstance(error, ActivationError) else f"{type(error).__name__}: {error}"


class EnvelopeError(ValueError):
    """A backend does not take a call, and nothing was launched. `broken` holds every reason."""

    def __init__(self, backend: str, broken: Iterable[str]) -> None:
        self.backend, self.broken = backend, tuple(broken)

    def __str__(self) -> str:
        lines = [f"{self.backend} does not take this call:", *self.broken]
        return printable("\n  - ".join(lines))


class WorkspaceError(RuntimeError):
    """A workspace is not declared, has run out, or does not suit the kernel that uses it."""


class BadValueError(RuntimeError):
    """An op was given a value that PyTorch refuses. It may be raised after that call returned."""


class BadIndexError(BadValueError, IndexError):
    """The value is an index. PyTorch raises either base for one, by op and by device."""


class NotSimulated(NotImplementedError):
    """A kernel needs something that the simulator lacks. That says nothing about the kernel."""


class FlagregWarning(UserWarning):
    """A vendor's software is broken, a kernel fell back, or an entry does nothing."""
