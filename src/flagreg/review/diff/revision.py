"""Compares a work tree's manifests with what they were at a git revision."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from flagreg.errors import ManifestError
from flagreg.manifest import checkout, loading
from flagreg.provenance import record
from flagreg.provenance.history import Repository, Revision
from flagreg.review import discovery
from flagreg.review.diff import compare, vendored
from flagreg.review.diff.compare import Side
from flagreg.review.diff.model import Comparison, Diff
from flagreg.rules.table import build_table

_ALIKE = 0.5
"""The share of its lines that a renamed file keeps, as in git."""


def since(revision: str, references: Sequence[str], inventory: Path | None) -> Diff:
    """Compares these manifests, or else all, with a revision. Raises `GitError` or `ValueError`."""
    paths = (Path(reference) for reference in references if reference not in loading.bundled())
    # An installed copy is the same at every revision, so an edit would not reach what extends it.
    with checkout.standing_in(next((path.parent for path in paths if path.exists()), Path())):
        return _since(revision, references, inventory)


def _since(revision: str, references: Sequence[str], inventory: Path | None) -> Diff:
    named = [loading.find(reference).resolve() for reference in references]
    start = next((path.parent for path in named if path.exists()), Path())
    repository = Repository(start.resolve())
    commit = repository.fork_point(revision)
    with repository.at(commit) as base:
        trees = _Trees(repository, base, inventory)
        pairs = trees.pairs(extra=[path for path in named if path.is_file()])
        if named:
            chosen = [pair for path in named for pair in trees.concerning(path, pairs)]
            pairs = [pair for pair in pairs if pair in chosen]
        comparisons = [trees.compare(old, new) for old, new in pairs]
        if not named:
            comparisons += trees.unused_folders()
    old = commit[:12] if commit.startswith(revision) else f"{revision} ({commit[:12]})"
    if commit != repository.commit(revision):
        old = f"{commit[:12]}, where this branch left {revision}"
    return Diff(old=old, new="the working tree", comparisons=comparisons)


_Pair = tuple[Path | None, Path | None]
"""A manifest's path then and now, both as places in the work tree."""


class _Trees:
    def __init__(self, repository: Repository, base: Revision, inventory: Path | None) -> None:
        self._repository, self._base, self._inventory = repository, base, inventory
        self._used: set[Path] = set()

    def pairs(self, extra: list[Path]) -> list[_Pair]:
        base = self._base
        copies = base.copy([path for path in base.files if path.suffix == ".toml"])
        then = set(map(base.original, discovery.manifests(copies, base.locate)))
        now = set(discovery.manifests(self._repository.files))
        # A file that is past recognising is broken, and not deleted.
        chains = {s.path.resolve() for path in now for s in loading.draft(path).sources}
        now |= {path for path in (*then, *extra) if path.is_file() and path not in chains}
        gone, come = then - now, now - then
        pairs: list[_Pair] = [(path, path) for path in then & now]
        moves = [(_likeness(base.locate(old), new), old, new) for old in gone for new in come]
        for likeness, old, new in sorted(moves, reverse=True):
            if likeness >= _ALIKE and old in gone and new in come:
                pairs.append((old, new))
                gone.remove(old)
                come.remove(new)
        pairs += [*((path, None) for path in gone), *((None, path) for path in come)]
        return sorted(pairs, key=lambda pair: str(pair[1] or pair[0]))

    def concerning(self, path: Path, pairs: list[_Pair]) -> list[_Pair]:
        """Selects a manifest's own pair, or for a partial file the pairs that extend it."""

        def extends(new: Path | None) -> bool:
            sources = loading.draft(new).sources if new else []
            return any(source.path.resolve() == path for source in sources)

        found = [pair for pair in pairs if path in pair] or [p for p in pairs if extends(p[1])]
        if not found or not (path in self._repository.files or path in self._base.files):
            raise ValueError(f"{self._repository.root} has no manifest {path}, then or now")
        return found

    def compare(self, old: Path | None, new: Path | None) -> Comparison:
        before = self._earlier(old) if old else None
        if new is None:
            counts = before.plan.counts() if before else None
            note = (
                "The file is still there, for others to extend." if old and old.exists() else None
            )
            return Comparison(
                name=self._name(old), state="deleted", note=note, counts_before=counts
            )
        name = self._name(new)
        try:
            after = compare.new_side(new, self._inventory)
        except ManifestError as error:
            problems = [str(replace(p, path=Path(self._name(p.path)))) for p in error.problems]
            comparison = Comparison(name=name, state="invalid", problems=problems)
        else:
            self._used.update(after.folders.values())
            comparison = (
                compare.sides(name, before, after) if before else self._compare_new(name, after)
            )
            if old and not before:
                comparison.state = "changed"
                comparison.note = f"It did not load before. {comparison.note}"
        if old not in (None, new):
            comparison.renamed_from = self._name(old)
        return comparison

    def unused_folders(self) -> Iterator[Comparison]:
        """Changes under a vendor/ that no manifest's kernel accounts for."""
        files = {*self._base.files, *self._repository.files}
        recorded = {path.parent for path in files if path.name == record.NAME}
        for folder in sorted(recorded - self._used):
            old, new = (
                {p.name: p} if p.is_dir() else {} for p in (self._base.locate(folder), folder)
            )
            if folder.parent.name == "vendor" and (changes := list(vendored.changes(old, new))):
                note = "No valid manifest's kernel comes from this folder."
                yield Comparison(
                    name=self._name(folder), state="changed", note=note, changes=changes
                )

    def _earlier(self, path: Path) -> Side | None:
        try:
            return compare.old_side(path, self._inventory, self._base.locate)
        except ManifestError:
            return None

    def _compare_new(self, name: str, new: Side) -> Comparison:
        """Compares a new manifest with its nearest complete parent, or else with stock FlagGems."""
        manifest = new.plan.manifest
        for parent in reversed(manifest.sources[:-1]):
            try:
                old = compare.old_side(parent.path, self._inventory)
            except ManifestError:
                continue
            comparison = compare.sides(name, old, new)
            note = f"It is compared with {parent.path.name}, which it extends."
            break
        else:
            old = Side(build_table(compare.stock(manifest), new.plan.inventory), {})
            comparison = compare.sides(name, old, new, is_new=True)
            note = "It is compared with stock FlagGems."
        return comparison.model_copy(update={"state": "added", "note": note})

    def _name(self, path: Path | None) -> str:
        root, path = self._repository.root, Path(path or "").resolve()
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _likeness(old: Path, new: Path) -> float:
    def lines(path: Path) -> Iterable[bytes]:
        return filter(None, map(bytes.strip, path.read_bytes().splitlines()))

    return difflib.SequenceMatcher(None, list(lines(old)), list(lines(new))).quick_ratio()
