"""Finds a manifest, follows `extends`, and merges the chain of files."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from flagreg.errors import ManifestError, Problem
from flagreg.manifest import checkout, tables
from flagreg.manifest import lock as locks
from flagreg.manifest.entries import Drop, Exclusion, Justified, Supply
from flagreg.manifest.kernels import Kernel, Workspace
from flagreg.manifest.lock import Lock
from flagreg.manifest.models import (
    NO_PROVIDER,
    SCHEMA_VERSION,
    Declaration,
    Device,
    Entry,
    Manifest,
    Provider,
)
from flagreg.manifest.patches import PatchEntry
from flagreg.manifest.repairs import AtenKernel
from flagreg.manifest.source import Source, read
from flagreg.manifest.validation import salvage, validate, validate_section
from flagreg.text import choose_from, closest

MAX_CHAIN = 32
_PORTABLE = "portable.toml", "repairs.toml"
"""The files that a manifest with no provider extends, without saying so."""

Reference = str | os.PathLike[str]
"""A bundled manifest's name, or a path."""


def shipped(name: str) -> Path:
    """The `configs` or `vendor` folder that comes with flagreg."""
    if (root := checkout.in_use.get()) and (root / name).is_dir():
        return root / name
    package = Path(__file__).resolve().parents[1]
    is_installed = (package / "configs").is_dir()
    return (package if is_installed else package.parents[1]) / name


def bundled() -> dict[str, Path]:
    """The manifests that ship with flagreg, by name."""
    return dict(sorted((path.stem, path) for path in shipped("configs").glob("*.toml")))


def bundled_locks() -> dict[str, Lock]:
    """The locks that ship with flagreg, by the name of their vendor's table."""
    return _locks_in(shipped("configs"))


@cache
def _locks_in(folder: Path) -> dict[str, Lock]:
    found = (Lock(*locks.read(path)) for path in sorted(folder.glob("*.lock")))
    return {lock.releases[0].backend: lock for lock in found if lock.releases}


def find(reference: Reference, relative_to: Path = Path()) -> Path:
    """The file that a name or a path stands for. A bundled name wins."""
    known = bundled().get(reference) if isinstance(reference, str) else None
    if reference == "generic" and not (relative_to / reference).is_file():
        known = shipped("configs") / "shared" / "generic.toml"
    return known or relative_to / reference


def reference_to(path: Path, folder: Path) -> str:
    """How a file in `folder` names the one at `path`, as `extends` does."""
    names = {file.resolve(): name for name, file in bundled().items()}
    relative = Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    return names.get(path.resolve(), relative)


@dataclass
class Draft:
    """All that could be read of a manifest. It is complete when there are no `problems`."""

    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    device: Device | None = None
    provider: Provider | None = None
    entries: list[Entry[Any]] = field(default_factory=list)
    """Every exclusion, supply, patch and drop of every file."""
    partial: set[Entry[Any]] = field(default_factory=set)
    """The entries that had invalid keys left out."""
    dropped: dict[Entry[Justified], Entry[Drop]] = field(default_factory=dict)
    kernels: list[Declaration[Kernel]] = field(default_factory=list)
    workspaces: list[Declaration[Workspace]] = field(default_factory=list)
    aten_kernels: list[Declaration[AtenKernel]] = field(default_factory=list)
    lock: Lock | None = None
    bundled_name: str | None = None
    """The first name in the chain that stood for a bundled manifest."""

    def kept(self, kind: type[Justified]) -> tuple[Entry[Any], ...]:
        found = (e for e in self.entries if isinstance(e.spec, kind) and e not in self.dropped)
        is_bare = bool(self.provider and self.provider.is_none)
        return tuple(entry for entry in found if not (is_bare and _is_about_flag_gems(entry)))

    def setter(self, section: str, key: str) -> Source:
        """The last file that sets a key of [device] or [provider]."""
        return next(s for s in reversed(self.sources) if key in s.data.get(section, ()))

    def inventory(self) -> Path | None:
        """The file that provider.inventory names."""
        if self.provider is None or self.provider.inventory is None:
            return None
        return self.setter("provider", "inventory").path.resolve().parent / self.provider.inventory

    def differences(self) -> list[Problem]:
        """A warning, if a bundled name gave other files than the checkout around here has."""
        if self.bundled_name is None:
            return []
        installed = shipped("configs")
        files = [source.path for source in self.sources if is_bundled(source)]
        files = [file for path in reversed(files) for file in (path, locks.beside(path))]
        found = checkout.difference(self.bundled_name, files, installed)
        return [found] if found else []

    def manifest(self) -> Manifest:
        if self.problems or self.device is None or self.provider is None:
            raise ManifestError(self.problems)
        return Manifest(
            sources=tuple(self.sources),
            device=self.device,
            provider=self.provider,
            exclusions=self.kept(Exclusion),
            patches=self.kept(PatchEntry),
            dropped=self.dropped,
            kernels=tuple(self.kernels),
            workspaces=tuple(self.workspaces),
            supplies=self.kept(Supply),
            aten_kernels=tuple(self.aten_kernels),
            lock=self.lock,
        )


def draft(reference: Reference, locate: Callable[[Path], Path] = Path) -> Draft:
    """Reads a manifest and its ancestors, and collects problems rather than stopping at one.

    `locate` may name another file to read in place of each, such as its copy from a revision.
    """
    result = Draft()
    whole = _read_chain(reference, result, locate)
    is_bare = whole and _lacks_provider(result.sources)
    for name in _PORTABLE if is_bare else ():
        path = locate(shipped("configs") / "shared" / name)
        if not any(path.resolve() == source.path.resolve() for source in result.sources):
            result.sources.insert(0, read(path))
    for source in result.sources:
        _add_entries(source, result)
    result.device = _merge_section("device", Device, result, whole=whole)
    if is_bare and not any("provider" in source.data for source in result.sources):
        result.provider = Provider.model_validate({"name": NO_PROVIDER})
    else:
        result.provider = _merge_section("provider", Provider, result, whole=whole)
    result.kernels = tables.kernels(result.sources, result.problems, whole=whole)
    named = partial(tables.named, result.sources, result.problems, whole=whole)
    result.workspaces = named("workspace", Workspace)
    result.aten_kernels = named("aten-kernel", AtenKernel)
    if whole:
        _apply_drops(result)
    _read_locks(result, locate)
    return result


def _is_about_flag_gems(entry: Entry[Any]) -> bool:
    """All bundled exclusions are, but for those beside the portable kernels."""
    is_exclusion = isinstance(entry.spec, Exclusion) and entry.source.path.name not in _PORTABLE
    return is_exclusion and is_bundled(entry.source)


def _lacks_provider(sources: list[Source]) -> bool:
    """Whether a chain describes a device, and leaves it to the portable kernels alone."""
    tables = [source.data["provider"] for source in sources if "provider" in source.data]
    names = [table["name"] for table in tables if isinstance(table, dict) and "name" in table]
    has_device = any("device" in source.data for source in sources)
    return has_device and (not tables or names[-1:] == [NO_PROVIDER])


def _read_locks(result: Draft, locate: Callable[[Path], Path]) -> None:
    """Joins the locks of the chain. A review for one vendor says nothing of another's kernels."""
    backend = result.provider and result.provider.backend
    for path in filter(os.path.lexists, (locate(locks.beside(s.path)) for s in result.sources)):
        try:
            source, releases = locks.read(path)
        except ManifestError as error:
            result.problems += error.problems
            continue
        own = tuple(release for release in releases if release.backend == backend)
        if own or not releases:
            result.lock = Lock(source, (result.lock.releases if result.lock else ()) + own)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path.exists raises on a name that is too long)


def _not_found(reference: Reference) -> tuple[str, str]:
    name = os.fspath(reference)
    suggestion = f"give a path, or a bundled name: {', '.join(bundled())}"
    if match := closest(name.removesuffix(".toml"), bundled()):
        suggestion = f"did you mean the bundled manifest `{match}`?"
    if (local := checkout.configs()) and name in (path.stem for path in local.glob("*.toml")):
        suggestion = f"the installed flagreg lacks it; name this checkout's {local / name}.toml"
    return f"there is no manifest `{name}`", suggestion


def _read_chain(reference: Reference, result: Draft, locate: Callable[[Path], Path]) -> bool:
    """Fills `result.sources`, and says whether the chain was followed to its end."""

    def follow(name: Reference, folder: Path) -> Path:
        if isinstance(name, str) and name in bundled():
            result.bundled_name = result.bundled_name or name
        return locate(find(name, folder))

    path = follow(reference, Path())
    if not _exists(path):
        result.problems.append(Problem(path, None, "", *_not_found(reference)))
        return False
    while True:
        try:
            source = read(path)
        except ManifestError as error:
            result.problems += error.problems
            return False
        version = source.data.get("schema")
        if type(version) is int and version > SCHEMA_VERSION:
            message = f"schema {version} is newer than this release, which reads {SCHEMA_VERSION}"
            result.problems.append(source.problem(("schema",), message, "upgrade flagreg"))
            return False
        result.sources.insert(0, source)
        parent = source.data.get("extends")
        if not parent or not isinstance(parent, str):
            return parent is None  # validation reports any other value
        path = follow(parent, path.resolve().parent)
        if not _exists(path):
            message, suggestion = _not_found(parent)
        elif any(path.samefile(seen.path) for seen in result.sources):
            names = [seen.path.name for seen in reversed(result.sources)]
            message = f"`extends` forms a cycle: {' -> '.join([*names, path.name])}"
            suggestion = "end the chain at a bundled manifest, or at a file with no `extends`"
        elif len(result.sources) == MAX_CHAIN:
            message = f"`extends` is nested more than {MAX_CHAIN} files deep"
            suggestion = "merge some of the overlays"
        else:
            continue
        result.problems.append(source.problem(("extends",), message, suggestion))
        return False


def _add_entries(source: Source, result: Draft) -> None:
    document, problems = validate(source)
    result.problems += problems
    for name in ("drop", "patch", "exclude", "supply"):
        if document is None:
            found = list(salvage(source, name))
        else:
            found = [(index, spec, True) for index, spec in enumerate(getattr(document, name))]
        for index, spec, intact in found:
            result.entries.append(Entry(spec, source, (name, index)))
            if not intact:
                result.partial.add(result.entries[-1])


def _merge_section(name: str, model: Any, result: Draft, *, whole: bool) -> Any:
    """Merges [device] or [provider]. Later files replace single keys of earlier ones."""
    merged: dict[str, Any] = {}
    section, broken = None, False
    for source in result.sources:
        own = source.data.get(name, {})
        if not isinstance(own, dict):
            problem = source.problem((name,), f"`{name}` must be one table", f"write [{name}]")
            result.problems.append(problem)
            return None
        tiles = merged.get("tiles"), own.get("tiles")
        merged |= own
        if isinstance(tiles[0], dict) and isinstance(tiles[1], dict):
            merged["tiles"] = tiles[0] | tiles[1]  # tuning one template keeps the others' tiles
        final = whole and source is result.sources[-1] and not broken
        if final and not merged:
            suggestion = f'add it, or inherit it with extends = "{next(iter(bundled()))}"'
            result.problems.append(source.problem((), f"there is no [{name}]", suggestion))
            return None
        section, problems = validate_section(source, (name,), model, merged, final=final)
        result.problems += problems
        broken = broken or bool(problems)
    return section


def is_bundled(source: Source) -> bool:
    return source.path.resolve().is_relative_to(shipped("configs"))


def _inherited_kernel(drop: Entry[Drop], result: Draft) -> Declaration[Kernel] | None:
    """The kernel that a drop names by its operation and name, if only earlier files declare it."""
    earlier = result.sources[: result.sources.index(drop.source)]
    named = (k for k in result.kernels if k.label == drop.spec.id and not drop.spec.ops)
    return next((k for k in named if all(source in earlier for source in k.sources)), None)


def _apply_drops(result: Draft) -> None:
    by_handle: dict[str, Entry[Justified]] = {}
    gone: dict[str, Entry[Drop]] = {}
    for entry in result.entries:  # within each file, drops come first
        if isinstance(entry.spec, Drop):
            if target := by_handle.get(entry.spec.id):
                if entry.source.get((*entry.location, "ops")) is None:
                    result.dropped[by_handle.pop(entry.spec.id)] = gone[entry.spec.id] = entry
                elif isinstance(target.spec, PatchEntry):
                    message = f"`{target.label}` is a patch, which has no ops to drop"
                    result.problems.append(entry.problem(("ops",), message, "delete `ops`"))
                else:
                    target.drops.append(entry)
                continue
            if kernel := _inherited_kernel(entry, result):
                result.kernels.remove(kernel)
                gone[entry.spec.id] = entry
                continue
            message = f"no inherited exclusion or patch has the id `{entry.spec.id}`"
            suggestion = "delete this entry"
            if earlier := gone.get(entry.spec.id):
                suggestion += f", since {earlier.origin} has dropped that one"
            elif 0 < len(by_handle) < 500:
                suggestion = choose_from(entry.spec.id, list(by_handle))
            # A later release may have done away with the entry, which is all that a drop asks.
            result.warnings.append(entry.problem(("id",), message, suggestion, "warning"))
            continue
        if (handle := entry.spec.handle) and by_handle.setdefault(handle, entry) is not entry:
            first = by_handle[handle].source
            if is_bundled(first) and (
                first.path.name == _PORTABLE[0] or not is_bundled(entry.source)
            ):
                # A later release may bundle an id that a user's file has had all along.
                by_handle[handle] = entry
                continue
            message = f"duplicate id `{handle}`, first used at {by_handle[handle].origin}"
            suggestion = "give this entry another id, or [[drop]] the inherited one"
        else:
            continue
        result.problems.append(entry.source.problem((*entry.location, "id"), message, suggestion))
