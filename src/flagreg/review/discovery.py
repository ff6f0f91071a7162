"""Tells which of a repository's files are manifests."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from flagreg.errors import ManifestError
from flagreg.manifest import loading, source

# Text is matched, and not parsed, so that a manifest with a mistake in it is still found.
_MARKS = (
    r"(?m)^[ \t]*(?:schema *= *\d|\[\[exclude\]\]\s+(?:ops|id|reason)\b)",
    r"(?m)^[ \t]*(?:extends *=|\[*(?:device|provider|exclude|patch|kernel|workspace)[\].])",
)


def manifests(files: Iterable[Path], locate: Callable[[Path], Path] = Path) -> list[Path]:
    """Finds the complete manifests. A partial file is checked through those that extend it."""
    found = {path: loading.draft(path, locate) for path in sorted(files) if _is_manifest(path)}
    parents = {s.path.resolve() for draft in found.values() for s in draft.sources[:-1]}
    whole = [
        path
        for path, draft in found.items()
        if (draft.device and draft.provider) or path.resolve() not in parents
    ]
    # Files that extend each other in a cycle are all parents, and none may go unreported.
    reached = {s.path.resolve() for path in whole for s in found[path].sources}
    return [path for path in found if path in whole or path.resolve() not in reached]


def _is_manifest(path: Path) -> bool:
    if path.suffix != ".toml" or path.is_symlink() or not path.is_file():
        return False
    try:
        text = source.read_text(path)
    except ManifestError:  # in the wrong encoding, which `check` will say
        with path.open(encoding="ascii", errors="ignore") as file:
            text = file.read(source.MAX_BYTES).replace("\0", "")
    return all(re.search(mark, text) for mark in _MARKS)
