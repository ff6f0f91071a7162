"""Reads versioned JSON files, and writes files atomically."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

M = TypeVar("M", bound=BaseModel)

_DESCRIPTORS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
"""The folders of names such as /dev/stdout, which lead to a file that is open already."""


class WriteError(OSError):
    """An output could not be written. The command prints this, and exits with 2."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


class NewerFormat(ValueError):
    """A later release wrote the file."""


def read_json(path: Path, model: type[M], expected: str) -> M:
    """Reads a file that has a `format`. Raises `ValueError`, whose text names the cause."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    version, newest = isinstance(data, dict) and data.get("format"), model.model_fields["format"]
    if isinstance(version, int) and version > newest.default:
        raise NewerFormat(
            f"its format {version} is newer than this release, which reads {newest.default}"
        )
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"it is not {expected}: {place}: {first['msg']}") from None


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an error of the block into a `WriteError` that names `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), path) from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a file beside `path`, which replaces it if the block succeeds. It follows links.

    Raises `WriteError`.
    """
    with writing(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):  # a rename would ignore its mode
            raise PermissionError(errno.EACCES, "it is read-only")
        if target.parent.exists() and not os.access(target.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "its folder is read-only")
        # The name is cut, so that the draft's is never too long where the file's is not.
        draft = target.with_name(f".{target.name[:48]}.{os.getpid()}.tmp")
        try:
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def replace(path: Path, content: bytes) -> None:
    """Writes a file whole, or else leaves it as it was and raises `WriteError`."""
    with writing(path), nullcontext(path) if _is_stream(path) else staged(path) as file:
        file.write_bytes(content)


def _is_stream(path: Path) -> bool:
    """Whether a path is a device, a pipe or an open descriptor, which a rename must not replace."""
    return path.exists() and (not path.is_file() or path.parent in _DESCRIPTORS)
