"""Runs git, and keeps a scratch repository for fetching, patching and comparing sets of files.

That works on git's index alone, so nothing that it fetches or patches is ever a path on disk.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flagreg.provenance.record import stays_inside
from flagreg.text import one_line

Files = dict[str, bytes]
_SECONDS = 600
# Inside a git hook, these would point every command at the user's own repository.
_REDIRECTS = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES"),
)


class VendorError(Exception):
    """A vendoring command failed, and has changed nothing."""


class GitError(Exception):
    """git is missing, or returned an error."""


def list_tree(git: Callable[..., bytes], tree: str) -> Iterator[tuple[str, str, str]]:
    """The mode, object and path of each entry of a tree, at any depth."""
    for line in git("ls-tree", "-r", "-z", tree).split(b"\0")[:-1]:
        mode, _, blob, path = os.fsdecode(line).replace("\t", " ", 1).split(" ", 3)
        yield mode, blob, path


def run(folder: str | os.PathLike[str], *arguments: str, given: bytes = b"") -> bytes:
    try:
        result = subprocess.run(
            ["git", "-c", "protocol.ext.allow=never", *arguments],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name not in _REDIRECTS},
            input=given,
            capture_output=True,
            timeout=_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(f"cannot run git: {error}") from None
    if result.returncode:
        raise GitError(one_line(result.stderr.decode(errors="replace"), 400))
    return result.stdout


class Scratch:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def git(self, *arguments: str, given: bytes = b"") -> bytes:
        try:
            return run(self._folder, *arguments, given=given)
        except GitError as error:
            raise VendorError(str(error)) from None

    def fetch(self, url: str, commit: str) -> None:
        try:
            try:
                self.git("fetch", "--quiet", "--depth=1", "--", url, commit)
            except VendorError:  # a server may give out only what its references name
                self.git("fetch", "--quiet", "--", url, "+refs/*:refs/fetched/*")
        except VendorError as error:
            raise VendorError(f"cannot fetch {url}: {error}") from None
        if self.git("cat-file", "--batch-check", given=commit.encode()).split()[1] != b"commit":
            raise VendorError(f"{url} has no commit {commit}")

    def read(self, tree: str, wanted: Callable[[str], bool] = bool) -> Files:
        files = {}
        for mode, blob, path in list_tree(self.git, tree):
            if not wanted(path):
                continue
            if not mode.startswith("100"):
                raise VendorError(f"`{path}` is a link or a submodule; take plain files only")
            if not stays_inside(path):
                raise VendorError(f"{path!r} is not a path that stays inside vendor/")
            files[path] = self.git("cat-file", "blob", blob)
        return files

    def write(self, files: Files) -> str:
        """Stores files, and returns their tree."""
        store = ("hash-object", "-w", "--no-filters", "--stdin")
        lines = [
            b"100644 %s\t%s\0" % (self.git(*store, given=content).strip(), os.fsencode(path))
            for path, content in files.items()
        ]
        self.git("read-tree", "--empty")
        self.git("update-index", "-z", "--index-info", given=b"".join(lines))
        return self.git("write-tree").decode().strip()

    def apply(self, tree: str, patch: bytes) -> str:
        self.git("read-tree", tree)
        self.git("apply", "--cached", "--3way", "--whitespace=nowarn", given=patch)
        return self.git("write-tree").decode().strip()

    def diff(self, old: str, new: str) -> bytes:
        return self.git("diff-tree", "-r", "--patch", "--binary", "--full-index", old, new)


@contextmanager
def scratch(commit: str) -> Iterator[Scratch]:
    """An empty repository, whose hashes are of the same kind as `commit`."""
    with tempfile.TemporaryDirectory(prefix="flagreg-vendor-") as folder:
        repository = Scratch(folder)
        kind = ["--object-format=sha256"] if len(commit) == 64 else []
        repository.git("init", "--quiet", *kind)
        yield repository
