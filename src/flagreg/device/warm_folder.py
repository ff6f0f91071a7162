"""Where the folder that `flagreg warm` has filled is."""

import os
from pathlib import Path

VARIABLE = "FLAGREG_CACHE"


def path() -> Path | None:
    return Path(name).absolute() if (name := os.environ.get(VARIABLE)) else None
