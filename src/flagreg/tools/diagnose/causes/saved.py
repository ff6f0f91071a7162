"""The files in which a program's failing calls wait to be varied. They are temporary."""

import hashlib
from pathlib import Path

from flagreg.testing.trial import Trial

MOST_BYTES = 2**30


def name(trial: Trial) -> str:
    return f"{hashlib.sha256(trial.call.encode(errors='replace')).hexdigest()[:32]}.call"


def find(scratch: Path, trial: Trial) -> Path | None:
    """The file of a call, from whichever run saved it last."""
    found = scratch.glob(f"*/{name(trial)}")
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)
