"""Compares two copies of a folder under vendor/: their files, and their records."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flagreg.errors import ManifestError
from flagreg.manifest.models import Declaration, Manifest
from flagreg.provenance import audit, location, record
from flagreg.review.diff.model import Change, Fact
from flagreg.review.diff.settings import verb
from flagreg.text import count

Folders = dict[str, Path]


def used(manifest: Manifest, locate: Callable[[Path], Path]) -> Folders:
    """The folders that a manifest's kernels come from, by name."""
    folders = {}
    kernels: tuple[Declaration[Any], ...] = (*manifest.kernels, *manifest.aten_kernels)
    for kernel in kernels:
        places = (locate(found.folder) for found in location.candidates(kernel))
        if folder := next(filter(Path.is_dir, places), None):
            folders[folder.name] = folder
    return folders


def changes(old: Folders, new: Folders) -> Iterator[Change]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        was, now = _files(before), _files(after)
        earlier, later = _record(before), _record(after)
        if (was, earlier) == (now, later):
            continue
        gone = [line for line in earlier if line not in later]
        gone += [f"file {file}" for file in was if file not in now]
        come = [line for line in later if line not in earlier]
        come += [
            _edit(file, was.get(file), now[file]) for file in now if was.get(file) != now[file]
        ]
        faults = [problem.message for problem in audit.folder(after)] if after else []
        yield Change(
            kind="vendored",
            title=f"vendor/{name} {verb(before, after)}",
            callouts=["vendored file not recorded"] if faults else [],
            before=[Fact(text=line) for line in gone],
            after=[Fact(text=line) for line in (*come, *faults)],
        )


def _files(folder: Path | None) -> dict[str, bytes]:
    found = record.contents(folder) if folder else {}
    return {name: path.read_bytes() for name, path in found.items() if record.is_plain(path)}


def _edit(name: str, before: bytes | None, after: bytes) -> str:
    old, new = (Counter((content or b"").splitlines()) for content in (before, after))
    if before is None:
        return f"file {name} is new, with {count(new.total(), 'line')}"
    added, removed = (new - old).total(), (old - new).total()
    if not (added or removed):
        return f"file {name} is edited, in the order or the endings of its lines"
    return f"file {name} is edited: {count(added, 'line')} added, {removed} removed"


def _record(folder: Path | None) -> list[str]:
    if folder is None:
        return []
    try:
        recorded, _ = record.read(folder)
    except ManifestError:
        return ["origin: not recorded"]
    origin = recorded.origin
    return [
        f"origin: {origin}" + f", in {origin.subdir}" * bool(origin.subdir),
        f"licence: {recorded.licence}",
        *(f"cites: {source}" for source in sorted(origin.cites)),
        *(f"local change {change.patch}: {change.reason}" for change in recorded.change),
    ]
