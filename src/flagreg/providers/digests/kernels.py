"""Gives a loaded provider's kernels their digests, from a lock or a cache where it can."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from flagreg import files
from flagreg.manifest import lock as locks
from flagreg.manifest.lock import Digests, Lock
from flagreg.providers.base import Function, Implementation, Provider, name_of
from flagreg.providers.digests.graph import Reference, module_of
from flagreg.rules import installed
from flagreg.rules.acceptance import Build


def build(provider: Provider, kernels: Mapping[str, Implementation], lock: Lock | None) -> Build:
    """Each kernel's digest. Parsing a library takes seconds, so it is done once for each build."""
    source, backend = installed.fingerprint(provider.root), provider.backend
    functions = {key: name_of(kernel.function) for key, kernel in kernels.items()}
    seal = partial(locks.seal, source, backend, functions)
    # The fingerprint says nothing of a function that a program has put into the library's table.
    files_in = {name: _file(name) for name in {k.function.__module__ for k in kernels.values()}}
    foreign = {name for name, file in files_in.items() if not file.is_relative_to(provider.root)}
    added = {key: k for key, k in kernels.items() if k.function.__module__ in foreign}

    cache = _cache_folder() / f"{seal({})}.json"
    locked = ((release.seal, found) for release, found in lock.builds()) if lock else ()
    sealed = (found for stated, found in chain(locked, _cached(cache)) if stated == seal(found))
    if (known := next(sealed, None)) is None:
        known = _computed(provider, kernels)
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            files.replace(cache, json.dumps([seal(known), known]).encode())
    digests = {key: known[key] for key in kernels} | _computed(provider, added)
    return Build(provider.versions()[provider.package], seal(digests), digests)


def _cache_folder() -> Path:
    home = os.path.expanduser("~/.cache")  # noqa: PTH111  (Path.expanduser can raise)
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "flagreg", "digests")


def _cached(path: Path) -> Iterator[tuple[str, Digests]]:
    with suppress(OSError, TypeError, ValueError):
        seal, found = json.loads(path.read_bytes())
        yield seal, dict(found)


def _computed(provider: Provider, kernels: Mapping[str, Implementation]) -> dict[str, str]:
    graph = provider.sources()
    return {key: graph.digest(_starts(provider, k.function)) for key, k in kernels.items()}


def _file(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or "/unknown")


def _starts(provider: Provider, function: Function) -> Iterator[Reference]:
    module = module_of(_file(function.__module__))
    if getattr(sys.modules.get(function.__module__), function.__name__, None) is function:
        yield Reference(module, (function.__name__,))
        return
    # A decorator or a factory made it, and the library's name for it leads to the rest.
    yield Reference(module)
    for name, value in vars(provider.imported).items():
        if value is function:
            yield Reference(module_of(provider.root), (name,))
