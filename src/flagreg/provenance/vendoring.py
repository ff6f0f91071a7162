"""Adds, updates and records a folder of vendor/. It is always its origin plus its patches."""

import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import tomlkit

from flagreg import files as filing
from flagreg.provenance import audit, git
from flagreg.provenance import record as records
from flagreg.provenance.git import Files, Scratch, VendorError
from flagreg.provenance.record import NAME, PATCHES, SCHEMA_VERSION, Origin, Record

_LICENCE_FILE = re.compile(r"(licen[cs]e|copying|notice)[\w.-]*", re.IGNORECASE)


def add(folder: Path, origin: Origin, licence: str) -> None:
    if folder.exists():
        raise VendorError(f"{folder} exists; use `flagreg vendor update`, or another name")
    with git.scratch(str(origin.commit)) as repository:
        files = _upstream(repository, origin)
    _replace(folder, files, _document(licence, origin))


def update(folder: Path, commit: str, drop: Collection[str] = ()) -> list[str]:
    """Moves to another commit. Returns the patches that it has made unnecessary."""
    recorded, document = _open(folder)
    if recorded.origin.url is None:
        raise VendorError(f"{folder} was written in place, and has no upstream to update from")
    if problem := next(audit.folder(folder), None):
        raise VendorError(f"an update would lose work: {problem.message}; record that first")
    names = [change.patch for change in recorded.change]
    for name in set(drop).difference(names):
        raise VendorError(f"{folder} has no patch `{name}`; it has {', '.join(names) or 'none'}")
    current, patches = _read(folder), {}
    with git.scratch(commit) as repository:
        # This also stores the files that each patch was made against, for a three-way merge.
        if _patched(repository, recorded, current) != repository.write(_own(current)):
            raise VendorError(
                f"an update would lose work: {folder} is not its origin plus its patches; "
                "record the difference first"
            )
        origin = recorded.origin.model_copy(update={"commit": commit})
        tree = repository.write(_upstream(repository, origin))
        for name in (name for name in names if name not in drop):
            before, tree = tree, _apply(repository, tree, name, current, commit)
            if tree != before:
                patches[name] = repository.diff(before, tree)
        files = repository.read(tree) | patches
    document["origin"]["commit"] = commit
    for index in reversed(range(len(names))):
        if names[index] not in patches:
            del document["change"][index]
    _replace(folder, files, document)
    return [name for name in names if name not in patches and name not in drop]


def record(folder: Path, reason: str | None) -> str | None:
    """Hashes the files again. Returns the patch that keeps what differs from upstream, if any."""
    recorded, document = _open(folder)
    files, name = _read(folder), None
    if recorded.origin.commit:
        with git.scratch(recorded.origin.commit) as repository:
            before = _patched(repository, recorded, files)
            patch = repository.diff(before, repository.write(_own(files)))
        if patch:
            if not reason:
                raise VendorError(f"{folder} differs from its origin; say why with --reason")
            name = _patch_name(files, reason)
            files[name] = patch
            changes = document.setdefault("change", tomlkit.aot())
            changes.append(tomlkit.item({"patch": name, "reason": reason}))
            (folder / PATCHES).mkdir(exist_ok=True)
            filing.replace(folder / name, patch)
    filing.replace(folder / NAME, _with_hashes(document, files))
    return name


def adopt(folder: Path, origin: Origin, licence: str) -> None:
    """Writes the first record of files that were written in place."""
    filing.replace(folder / NAME, _with_hashes(_document(licence, origin), _read(folder)))


def _open(folder: Path) -> tuple[Record, Any]:
    if not (folder / NAME).exists():
        raise VendorError(f"there is no {folder / NAME}")
    recorded, source = records.read(folder)
    return recorded, tomlkit.parse(source.text)


def _read(folder: Path) -> Files:
    paths = records.contents(folder)
    for name, path in paths.items():
        if not (records.is_plain(path) and records.stays_inside(name)):
            raise VendorError(f"{path} is not a plain file with a portable name")
    return {name: path.read_bytes() for name, path in paths.items()}


def _own(files: Files) -> Files:
    return {name: data for name, data in files.items() if not name.startswith(f"{PATCHES}/")}


def _upstream(repository: Scratch, origin: Origin) -> Files:
    """Fetches the chosen files of the origin, and the licence files at its top."""
    repository.fetch(str(origin.url), commit := str(origin.commit))
    base = PurePosixPath(origin.subdir or "")
    chosen = [base / path for path in origin.paths] or [base]
    found = repository.read(commit, lambda p: any(map(PurePosixPath(p).is_relative_to, chosen)))
    for path in chosen:
        if not any(
            PurePosixPath(name).is_relative_to(path) and name != str(base) for name in found
        ):
            raise VendorError(f"commit {commit} has no files under `{path}`")
    files = {str(PurePosixPath(name).relative_to(base)): data for name, data in found.items()}
    for name in files:
        if name.lower().split("/")[0] in (NAME, PATCHES):
            raise VendorError(f"`{name}` would take the record's place; name the paths to take")
    return repository.read(commit, lambda path: bool(_LICENCE_FILE.fullmatch(path))) | files


def _patched(repository: Scratch, recorded: Record, files: Files) -> str:
    tree = repository.write(_upstream(repository, recorded.origin))
    for change in recorded.change:
        tree = _apply(repository, tree, change.patch, files, str(recorded.origin.commit))
    return tree


def _apply(repository: Scratch, tree: str, patch: str, files: Files, commit: str) -> str:
    if patch not in files:
        raise VendorError(f"`{patch}` is missing; restore it, or delete its [[change]]")
    try:
        return repository.apply(tree, files[patch])
    except VendorError as error:
        raise VendorError(
            f"`{patch}` does not apply at {commit}: {error}. Nothing has changed. To go on, "
            f"update with --drop {patch}, make the change again, and record it"
        ) from None


def _patch_name(files: Files, reason: str) -> str:
    numbers = [int(m[1]) for name in files if (m := re.match(rf"{PATCHES}/(\d+)-", name))]
    words = re.findall("[a-z0-9]{1,20}", reason.lower())[:6] or ["change"]
    return f"{PATCHES}/{max(numbers, default=0) + 1:04}-{'-'.join(words)}.patch"


def _document(licence: str, origin: Origin) -> Any:
    document = tomlkit.document()
    table = origin.model_dump(mode="json", exclude_defaults=True)
    document.update({"schema": SCHEMA_VERSION, "licence": licence, "origin": table})
    return document


def _with_hashes(document: Any, files: Files) -> bytes:
    hashes = document.setdefault("files", tomlkit.table())
    for name in set(hashes).difference(files):
        del hashes[name]
    for name in sorted(files):
        hashes[name] = records.digest(files[name])
    return tomlkit.dumps(document).encode()


def _replace(folder: Path, files: Files, document: Any) -> None:
    """Builds the new folder aside, and then swaps it in."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    new, old = aside / "new", aside / "old"
    try:
        for name, content in (files | {NAME: _with_hashes(document, files)}).items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(aside)
