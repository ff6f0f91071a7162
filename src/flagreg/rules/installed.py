"""Tells which builds and versions are installed, without importing anything."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from flagreg.manifest.entries import Justified
from flagreg.manifest.lock import DIGEST_LENGTH
from flagreg.manifest.models import Entry
from flagreg.manifest.versions import INVENTORIED

_VERSION = re.compile(rb"""^__version__ = (?:version = )?["']([\w.+!-]+)["']""", re.MULTILINE)
_VERSION_FILE = "_version.py"


def root(package: str) -> Path | None:
    """The folder, or the one file, that an import would load."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


@cache
def version(root: Path) -> str | None:
    """The version that these very files have.

    A source tree may have none, and then the metadata on `sys.path` is another copy's.
    """
    for name in (_VERSION_FILE, "__init__.py"):
        with suppress(OSError):
            if found := _VERSION.search((root / name).read_bytes()):
                return found[1].decode().partition("+")[0]
    beside = importlib.metadata.distributions(name=root.stem, path=[str(root.parent)])
    return next((each.version.partition("+")[0] for each in beside), None)


def versions_for(entries: Iterable[Entry[Justified]], known: dict[str, str]) -> dict[str, str]:
    """Adds to an inventory's versions those of the other distributions that entries name."""
    names = {name for entry in entries for name in entry.spec.versions.ranges()}
    found = {}
    for name in sorted(names.difference(INVENTORIED, known)):
        # A distribution that is missing, or whose metadata is broken, has no version.
        with suppress(importlib.metadata.PackageNotFoundError, OSError, ValueError, KeyError):
            found[name] = importlib.metadata.version(name)
    return known | {name: version for name, version in found.items() if version}


@cache
def fingerprint(root: Path) -> str:
    """Hashes the bytes of the library's Python and YAML files, as this process first saw them."""
    names = [""] if root.is_file() else []
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        prefix = folder.removeprefix(str(root))
        names += (f"{prefix}/{name}" for name in files if name.endswith((".py", ".yaml", ".yml")))
    total = hashlib.sha256()
    for name in sorted(set(names) - {f"/{_VERSION_FILE}"}):
        # A file that cannot be read cannot be imported. With pathlib this takes twice as long.
        with suppress(OSError), open(f"{root}{name}", "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read()
            total.update(b"%s %d\n%s" % (os.fsencode(name), len(content), content))
    return total.hexdigest()[:DIGEST_LENGTH]
