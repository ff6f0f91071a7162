"""Reads versioned JSON files, and writes files atomically."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

M = TypeVar("M", bound=BaseModel)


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


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a file beside `path`, which replaces it if the block succeeds. It follows links."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)
