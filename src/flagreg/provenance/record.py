"""provenance.toml: one folder's origin, licence, file hashes and local changes."""

import hashlib
import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, StrictInt, StrictStr, model_validator

from flagreg.errors import ManifestError
from flagreg.manifest import source as sources
from flagreg.manifest.base import Model, NonEmpty, invalid
from flagreg.manifest.source import Source
from flagreg.manifest.validation import validate_as

NAME = "provenance.toml"
PATCHES = "patches"
SCHEMA_VERSION = 1


def stays_inside(path: str) -> bool:
    """Whether a relative path stays below its folder, on any operating system."""
    parts = path.lower().split("/")
    return not re.search(r"[\\:\x00-\x1f\ud800-\udfff]", path) and {
        "",
        ".",
        "..",
        ".git",
    }.isdisjoint(parts)


def is_commit(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", text) is not None


def _inside(path: str) -> str:
    if not stays_inside(path):
        raise invalid(f"`{path}` is not a path inside the folder", 'write it like "ops/add.py"')
    return path


def _commit(text: str) -> str:
    if not is_commit(text):
        raise invalid(f"`{text}` is not a full commit", "a branch or a tag can move: give the hash")
    return text


def _digest(text: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", text):
        raise invalid("this is not a hash", "`flagreg vendor record` writes these")
    return text


Inside = Annotated[StrictStr, AfterValidator(_inside)]


class Origin(Model):
    """Where files came from: a `statement` if written in place, or a git `url` and `commit`."""

    statement: NonEmpty | None = None
    cites: tuple[NonEmpty, ...] = ()
    url: NonEmpty | None = None
    commit: Annotated[StrictStr, AfterValidator(_commit)] | None = None
    subdir: Inside | None = None
    paths: tuple[Inside, ...] = ()

    @model_validator(mode="after")
    def _known(self) -> "Origin":
        if (self.url is None) != (self.commit is None) or not (self.url or self.statement):
            raise invalid("the origin is incomplete", "give `url` and `commit`, or a `statement`")
        return self

    def __str__(self) -> str:
        return f"{self.url} at {self.commit}" if self.url else str(self.statement)


class Change(Model):
    patch: Inside
    reason: NonEmpty


class Record(Model):
    version: StrictInt = Field(alias="schema", ge=1)
    licence: NonEmpty
    origin: Origin
    files: dict[Inside, Annotated[StrictStr, AfterValidator(_digest)]] = Field({})
    change: tuple[Change, ...] = ()


def read(folder: Path) -> tuple[Record, Source]:
    """Reads a folder's record. Raises `ManifestError` if it is invalid."""
    source = sources.read(folder / NAME)
    version = source.data.get("schema")
    if type(version) is int and version > SCHEMA_VERSION:
        message = f"schema {version} is newer than this release, which reads {SCHEMA_VERSION}"
        raise ManifestError([source.problem(("schema",), message, "upgrade flagreg")])
    record, problems = validate_as(Record, source, source.data)
    if problems:
        raise ManifestError(problems)
    return record, source


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def contents(folder: Path) -> dict[str, Path]:
    """The files that a record must list: all but itself and bytecode. It follows no link."""
    found = {}
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*files, *links)):
            if not (path.parent.name == "__pycache__" and path.suffix == ".pyc"):
                found[path.relative_to(folder).as_posix()] = path
    found.pop(NAME, None)
    return dict(sorted(found.items()))


def is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
