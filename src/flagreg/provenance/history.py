"""The user's own git repository: its files now, its files at a revision, and their lines' ages."""

import datetime
import io
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from flagreg.provenance.git import GitError, list_tree, run


class Repository:
    """The work tree around a folder. Every method may raise `GitError`."""

    def __init__(self, folder: Path) -> None:
        try:
            top = run(folder, "rev-parse", "--show-toplevel")
        except GitError as error:
            raise GitError(f"cannot find a git repository around {folder}: {error}") from None
        self.root = Path(os.fsdecode(top.removesuffix(b"\n"))).resolve()

    def git(self, *arguments: str, given: bytes = b"") -> bytes:
        return run(self.root, "--literal-pathspecs", *arguments, given=given)

    @cached_property
    def files(self) -> frozenset[Path]:
        """The files that git tracks or would add, apart from installed packages."""
        listed = self.git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        names = (Path(os.fsdecode(name)) for name in listed.split(b"\0")[:-1])
        return frozenset(self.root / name for name in names if "site-packages" not in name.parts)

    @cached_property
    def is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository").strip() == b"true"

    def commit(self, revision: str) -> str:
        try:
            found = self.git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            hint = ": the clone is shallow, so fetch it (`fetch-depth: 0`)" * self.is_shallow
            raise GitError(f"{self.root} has no revision `{revision}`{hint}") from None
        return found.decode().strip()

    def fork_point(self, revision: str) -> str:
        """The commit at which HEAD left a revision, or else the revision itself."""
        commit = self.commit(revision)
        try:
            return self.git("merge-base", commit, "HEAD").decode().strip()
        except GitError:  # they share no history that this clone has
            return commit

    def dates(self, file: Path) -> dict[int, datetime.date]:
        """The day that each committed line was written, as far back as this clone goes."""
        blame = self.git("blame", "--line-porcelain", "--root", "-w", "--", str(file.resolve()))
        cut = self.git("rev-list", "--max-parents=0", "HEAD").split() if self.is_shallow else []
        lines = re.findall(rb"(?m)^([0-9a-f]+) \d+ (\d+).*\n.*\n.*\nauthor-time (\d+)$", blame)
        return {
            int(line): datetime.datetime.fromtimestamp(int(time), datetime.timezone.utc).date()
            for commit, line, time in lines
            if commit.strip(b"0") and commit not in cut
        }

    @contextmanager
    def at(self, commit: str) -> Iterator["Revision"]:
        with tempfile.TemporaryDirectory(prefix="flagreg-revision-") as folder:
            yield Revision(self, commit, Path(folder).resolve())


class Revision:
    """Copies of a commit's plain files, made on demand.

    A copy has its file's whole path below `mirror`, so a relative path leads where it did.
    """

    def __init__(self, repository: Repository, commit: str, mirror: Path) -> None:
        self._repository, self._mirror = repository, mirror
        self._blobs: dict[Path, str] = {}
        for mode, blob, name in list_tree(repository.git, commit):
            if mode.startswith("100") and {"", ".."}.isdisjoint(name.split("/")):
                self._blobs[repository.root / name] = blob

    @property
    def files(self) -> Collection[Path]:
        return self._blobs.keys()

    def original(self, path: Path) -> Path:
        """The place in the work tree that a copy stands for."""
        path = path.resolve()
        if path.is_relative_to(self._mirror):
            return Path(path.anchor, path.relative_to(self._mirror)).resolve()
        return path

    def locate(self, path: Path) -> Path:
        """The revision's copy of a file or folder. An untracked one is taken as it is now."""
        path = self.original(path)
        if then := _below(path, self._blobs.keys()):
            self.copy(then)
        elif not _below(path, self._repository.files):
            return path
        return self._place(path)

    def copy(self, files: list[Path]) -> list[Path]:
        missing = [file for file in files if not self._place(file).exists()]
        if missing:
            wanted = "".join(f"{self._blobs[file]}\n" for file in missing).encode()
            answer = io.BytesIO(self._repository.git("cat-file", "--batch", given=wanted))
            for file in missing:
                size = answer.readline().split()[-1]
                if not size.isdigit():
                    raise GitError(f"this clone lacks the earlier content of {file}")
                self._place(file).parent.mkdir(parents=True, exist_ok=True)
                self._place(file).write_bytes(answer.read(int(size) + 1)[:-1])
        return list(map(self._place, files))

    def _place(self, path: Path) -> Path:
        return self._mirror / path.relative_to(path.anchor)


def _below(path: Path, files: Iterable[Path]) -> list[Path]:
    prefix = f"{path}{os.sep}"
    return [file for file in files if f"{file}{os.sep}".startswith(prefix)]
