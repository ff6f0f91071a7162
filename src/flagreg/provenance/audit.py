"""Compares vendor/ with its records."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from flagreg.errors import ManifestError, Problem
from flagreg.provenance import record as records


def root(vendor: Path) -> Iterator[Problem]:
    for path in sorted(vendor.iterdir()):
        if path.is_symlink():
            yield _problem(path, "this link leads out of its record's reach", "copy the files in")
        elif path.is_dir() and path.name != "__pycache__":
            yield from folder(path)
        elif path.suffix == ".py":
            yield _problem(path, "no record covers this file", "move it into a folder of vendor/")


def folder(path: Path) -> Iterator[Problem]:
    again = f"if that is intended, run `flagreg vendor record {path.name}`"
    if not (path / records.NAME).exists():
        suggestion = f"run `flagreg vendor record {path.name} --licence ... --origin ...`"
        yield _problem(path, f"this folder has no {records.NAME}", suggestion)
        return
    try:
        record, source = records.read(path)
    except ManifestError as error:
        yield from (replace(problem, severity="unrecorded") for problem in error.problems)
        return
    present = records.contents(path)
    for name, file in present.items():
        if not records.is_plain(file):
            yield _problem(file, f"`{name}` is not a plain file", "replace the link with a copy")
        elif name not in record.files:
            yield _problem(file, f"`{name}` is not listed in {records.NAME}", again)
        elif fault := _differs(file, record.files[name]):
            yield source.problem(("files", name), f"`{name}` {fault}", again, "unrecorded")
    for name in sorted(record.files.keys() - present.keys()):
        yield source.problem(("files", name), f"`{name}` is missing", again, "unrecorded")
    for index, change in enumerate(record.change):
        if change.patch not in record.files:
            message, suggestion = f"`{change.patch}` is not among [files]", "restore the patch"
            yield source.problem(("change", index, "patch"), message, suggestion, "unrecorded")


def _differs(file: Path, recorded: str) -> str | None:
    try:
        content = file.read_bytes()
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if records.digest(content) == recorded:
        return None
    if records.digest(content.replace(b"\r\n", b"\n")) == recorded:
        return "has changed its line endings (put `vendor/** -text` in .gitattributes)"
    return "has changed since it was recorded"


def _problem(path: Path, message: str, suggestion: str) -> Problem:
    return Problem(path, None, "", message, suggestion, "unrecorded")
