"""Gives a loaded provider's kernels their digests, without reading its source where it can."""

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
from flagreg.rules import inventory as inventories
from flagreg.rules.acceptance import Build


def build(provider: Provider, kernels: Mapping[str, Implementation], lock: Lock | None) -> Build:
    """Each kernel's digest. Parsing a library takes seconds, so it is done once for each build."""
    source, backend = installed.fingerprint(provider.root), provider.backend
    functions = {key: name_of(kernel.function) for key, kernel in kernels.items()}
    seal = partial(locks.seal, source, backend, functions)

    cache = _cache_folder() / f"{seal({})}.json"
    locked = ((release.seal, found) for release, found in lock.builds()) if lock else ()
    sealed = (found for stated, found in chain(locked, _cached(cache)) if stated == seal(found))
    if (known := next(sealed, None)) is None:
        known = _bundled(source, backend, functions)
        if rest := {key: kernel for key, kernel in kernels.items() if key not in known}:
            known = known | computed(provider, rest)
            with suppress(OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                files.replace(cache, json.dumps([seal(known), known]).encode())

    # The fingerprint says nothing of a function that a program has put into the library's table.
    modules = {kernel.function.__module__ for kernel in kernels.values()}
    foreign = {name for name in modules if not _file(name).is_relative_to(provider.root)}
    added = {
        key: kernel for key, kernel in kernels.items() if kernel.function.__module__ in foreign
    }
    digests = {key: known[key] for key in kernels} | computed(provider, added)
    return Build(provider.versions().get(provider.package, ""), seal(digests), digests)


def computed(provider: Provider, kernels: Mapping[str, Implementation]) -> dict[str, str]:
    """Works the digests out from the library's files."""
    graph = provider.sources()
    return {key: graph.digest(_starts(provider, k.function)) for key, k in kernels.items()}


def _bundled(source: str, backend: str, functions: Mapping[str, str]) -> dict[str, str]:
    """The bundled inventory's digests, if it was taken from these very files."""
    inventory = inventories.load()
    rows = inventory.tables.get(backend, {}) if inventory.source == source else {}
    return {
        k: row.digest for k, row in rows.items() if row.digest and row.kernel == functions.get(k)
    }


def _cache_folder() -> Path:
    home = os.path.expanduser("~/.cache")  # noqa: PTH111  (Path.expanduser can raise)
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "flagreg", "digests")


def _cached(path: Path) -> Iterator[tuple[str, Digests]]:
    with suppress(OSError, TypeError, ValueError):
        seal, found = json.loads(path.read_bytes())
        yield seal, dict(found)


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
