"""Adds kernels to a manifest's own lock."""

import fcntl
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flagreg import files
from flagreg.manifest import lock as locks
from flagreg.manifest.lock import Digests, Release, Verdicts
from flagreg.manifest.models import Manifest
from flagreg.rules.inventory import Inventory


@dataclass(frozen=True)
class Build:
    """The kernels that one installation of the provider has for a vendor."""

    version: str
    seal: str
    digests: Digests

    @classmethod
    def of(cls, inventory: Inventory, package: str, backend: str) -> "Build":
        """Raises `ValueError` if the inventory has no digests for the vendor."""
        rows = inventory.tables.get(backend, {})
        digests = {key: row.digest for key, row in rows.items() if row.digest}
        if not (rows and inventory.source and len(digests) == len(rows)):
            raise ValueError(f"the inventory has no digests for {backend}")
        functions = {key: row.kernel for key, row in rows.items()}
        seal = locks.seal(inventory.source, backend, functions, digests)
        return cls(inventory.versions.get(package, "unknown"), seal, digests)

    def unreviewed(self, keys: Collection[str], manifest: Manifest) -> list[str]:
        """Those of the keys whose kernels no lock holds. With no lock, that is all of them."""
        lock = manifest.lock
        return sorted(key for key in keys if not (lock and lock.holds(key, self.digests[key])))


def accept(
    manifest: Manifest,
    build: Build,
    keys: Collection[str],
    review: str,
    envelopes: Mapping[str, Verdicts] | None = None,
) -> Path:
    """Records some kernels as reviewed, and some envelopes. Returns the file. Raises `OSError`."""
    path, backend = locks.beside(manifest.path), manifest.provider.backend
    with _exclusive(path.parent):  # the shards of a run may finish together
        own = list(locks.read(path)[1]) if path.exists() else []
        parents = (locks.beside(source.path) for source in manifest.sources[:-1])
        inherited = [r for file in parents if file.exists() for r in locks.read(file)[1]]
        same = (n for n, r in enumerate(own) if (r.backend, r.seal) == (backend, build.seal))
        place = next(same, len(own))
        earlier = [r for r in (*inherited, *own[:place]) if r.backend == backend]
        blank = Release(version=build.version, backend=backend, seal=build.seal)
        release = _extended([*own, blank][place], earlier, build.digests, keys, review)
        release = release.model_copy(
            update={"envelopes": {**release.envelopes, **(envelopes or {})}}
        )
        text = locks.dumps([*own[:place], release, *own[place + 1 :]])
        files.replace(path, text.encode())
    return path


def _extended(
    release: Release, earlier: list[Release], digests: Digests, keys: Collection[str], review: str
) -> Release:
    # The nearest build is the base, so that a small change is a small diff.
    bases: dict[str, Digests] = {each.seal: found for each, found in locks.builds(earlier)}
    base = min(bases, key=lambda seal: len(digests.items() - bases[seal].items()), default="")
    carried = bases.get(base, {})
    differing = {key: digest for key, digest in digests.items() if carried.get(key) != digest}
    known = {pair for each in earlier for pair in each.kernels.items()}
    kernels = (
        release.kernels
        | {key: digest for key, digest in differing.items() if (key, digest) in known}
        | {key: digests[key] for key in keys}
    )
    return release.model_copy(
        update={
            "base": base,
            "reviews": tuple(dict.fromkeys([*release.reviews, review])),
            "kernels": kernels,
            "unreviewed": {k: d for k, d in differing.items() if kernels.get(k) != d},
        }
    )


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
