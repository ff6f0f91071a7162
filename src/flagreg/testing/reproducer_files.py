"""The folder of reproducers in a tool's output. This needs no torch."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

FOLDER = "reproducers"
REFERENCE_HAS_RUN = "The reference has run."
"""A reproducer says this on stderr, so a failure after it is the kernel's."""


def clear(output: Path, *suffixes: str) -> None:
    """Deletes the reproducers that an earlier run left."""
    for path in output.glob(f"{FOLDER}/*"):
        if re.fullmatch(r"\w+\.\w+-\d+", path.stem) and path.suffix in suffixes:
            path.unlink()


def stems(keys: Iterable[str]) -> list[str]:
    """Paths in the output folder, with no suffix, which number each op's reproducers."""
    numbers: Counter[str] = Counter()
    found = []
    for key in (re.sub(r"[^\w.]", "_", key) for key in keys):
        numbers[key] += 1
        found.append(f"{FOLDER}/{key}-{numbers[key]}")
    return found
