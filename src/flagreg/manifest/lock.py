"""Locks, which record the kernels that a manifest was reviewed against, and their envelopes."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from flagreg.errors import ManifestError
from flagreg.manifest import source as sources
from flagreg.manifest.source import Source
from flagreg.text import one_line

FORMAT = 2
"""It covers how a digest is worked out, as well as the file's keys. Format 1 has no envelopes."""
_DIGEST_FORMAT = 1
DIGEST_LENGTH = 16

_Digest = Annotated[str, Field(pattern=f"^[0-9a-f]{{{DIGEST_LENGTH}}}$")]
Digests = Mapping[str, str]
"""By key."""


_Words = Annotated[
    tuple[str, ...], BeforeValidator(lambda text: text.split() if isinstance(text, str) else text)
]


class Verdicts(BaseModel):
    """The dtypes and forms of call that a kernel was tested on. Its envelope is what passed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    passed: _Words = ()
    failed: _Words = ()

    @field_validator("failed")
    @classmethod
    def _apart(cls, failed: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if both := [word for word in failed if word in info.data.get("passed", ())]:
            raise ValueError(f"`{both[0]}` has both passed and failed")
        return failed

    @classmethod
    def common(cls, records: Sequence["Verdicts"]) -> "Verdicts":
        """What passed in all of some records, and what failed in any."""
        passed = (w for w in records[0].passed if all(w in each.passed for each in records))
        failed = dict.fromkeys(word for each in records for word in each.failed)
        return cls(passed=tuple(passed), failed=tuple(failed))


class Release(BaseModel):
    """One build of the provider, for one vendor. It lists what differs from an earlier one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: str
    backend: str
    seal: str = ""
    """Identifies the build, so that its digests can be read here rather than worked out."""
    base: str = ""
    """The seal of that earlier build. By default it is the one before."""
    reviews: tuple[str, ...] = ()
    """How its kernels came to be accepted."""
    kernels: dict[str, _Digest] = {}
    unreviewed: dict[str, _Digest] = {}
    envelopes: dict[str, Verdicts] = {}
    """By key, for the kernel that this build has."""


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: StrictInt = Field(ge=1)
    release: tuple[Release, ...] = ()


@dataclass(frozen=True)
class Lock:
    """The releases in the locks of a manifest and its parents, the base's first."""

    source: Source
    """The last of the files."""
    releases: tuple[Release, ...]

    @cached_property
    def _reviewed(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for release in self.releases:
            for key, digest in release.kernels.items():
                found.setdefault(key, set()).add(digest)
        return found

    @cached_property
    def envelopes(self) -> dict[tuple[str, str], Verdicts]:
        """By key and digest. A later record replaces an earlier one."""
        return {
            (key, digests[key]): tested
            for release, digests in self.builds()
            for key, tested in release.envelopes.items()
            if key in digests
        }

    def digest_in(self, version: str | None, key: str) -> str | None:
        """For an inventory from before there were digests, which has only its version to go by."""
        found = (
            digests.get(key) for release, digests in self.builds() if release.version == version
        )
        return next((digest for digest in found if digest and self.holds(key, digest)), None)

    def holds(self, key: str, digest: str) -> bool:
        return digest in self._reviewed.get(key, ())

    def knows(self, key: str) -> bool:
        """Whether any kernel for an op has been reviewed."""
        return key in self._reviewed

    def builds(self) -> Iterator[tuple[Release, Digests]]:
        return builds(self.releases)


def builds(releases: Iterable[Release]) -> Iterator[tuple[Release, Digests]]:
    """Each release, with the digests that it lists or carries over."""
    bases: dict[str, dict[str, str]] = {}
    for release in releases:
        digests = bases.get(release.base, {}) | release.unreviewed | release.kernels
        bases[""] = bases[release.seal] = digests
        yield release, digests


def seal(source: str, backend: str, functions: Mapping[str, str], digests: Digests) -> str:
    """A checksum that ties digests to the files and the functions that they were taken from."""
    rows = sorted((key, function, digests.get(key)) for key, function in functions.items())
    text = json.dumps([_DIGEST_FORMAT, source, backend, rows])
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def beside(manifest: Path) -> Path:
    """Where a manifest's own lock is."""
    return manifest.resolve().with_suffix(".lock")


def read(path: Path) -> tuple[Source, tuple[Release, ...]]:
    """Reads one file. Raises `ManifestError`: a lock that cannot be read is never ignored."""
    fix = "restore it from version control; flagreg writes this file"
    try:
        source = sources.read(path)
    except ManifestError as error:
        (problem,) = error.problems
        raise ManifestError([replace(problem, suggestion=fix)]) from None
    if type(version := source.data.get("format")) is int and version > FORMAT:
        message = f"the lock's format {version} is newer than this release, which reads {FORMAT}"
        raise ManifestError([source.problem(("format",), message, "upgrade flagreg")])
    try:
        return source, _Document.model_validate(source.data).release
    except ValidationError as error:
        first = error.errors()[0]
        message = f"this is not a lock: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ManifestError([source.problem(first["loc"], message, fix)]) from None


def dumps(releases: Iterable[Release]) -> str:
    """Writes one kernel to a line, so that a diff shows what is let in."""

    def quoted(text: str) -> str:
        return json.dumps(one_line(text), ensure_ascii=False)

    lines = [
        "# The kernels that the manifest beside this file was reviewed against. Each gets only the",
        "# calls that it has passed. `flagreg verify --accept` and `flagreg lock` write this file.",
        f"format = {FORMAT}",
    ]
    for release in releases:
        lines += ["", "[[release]]"]
        fields = ["version", "backend", "seal", *["base"] * bool(release.base)]
        lines += [f"{name} = {quoted(getattr(release, name))}" for name in fields]
        lines += ["reviews = [", *(f"  {quoted(review)}," for review in release.reviews), "]"]
        for name, digests in (("kernels", release.kernels), ("unreviewed", release.unreviewed)):
            lines += ["", f"[release.{name}]"] if digests else []
            lines += [f'{quoted(key)} = "{digest}"' for key, digest in sorted(digests.items())]
        lines += ["", "[release.envelopes]"] if release.envelopes else []
        for key, tested in sorted(release.envelopes.items()):
            lines += [
                f"{quoted(key)}.{name} = {quoted(' '.join(words))}"
                for name, words in tested
                if words or name == "passed"
            ]
    return "\n".join(lines) + "\n"
