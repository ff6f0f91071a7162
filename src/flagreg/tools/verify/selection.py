"""Which ops a run tests: by name, by shard, or by what changed since a git revision."""

from collections.abc import Iterable
from pathlib import Path

from flagreg.errors import ManifestError
from flagreg.manifest import loading
from flagreg.manifest.models import Manifest
from flagreg.provenance import location, record
from flagreg.provenance.git import GitError
from flagreg.provenance.history import Repository
from flagreg.rules import inventory as inventories
from flagreg.rules.inventory import Inventory
from flagreg.rules.table import build_table


def named(names: Iterable[str], manifest: Manifest, inventory: Inventory) -> set[str]:
    """The keys that these names stand for. Raises `ValueError` for one that is no aten op."""
    keys = set()
    for name in names:
        if not (found := inventory.resolve(name)):
            raise ValueError("{}; {}".format(*inventory.diagnose(name, manifest.provider.backend)))
        keys.update(found)
    return keys


def changed(revision: str, manifest: Manifest, inventory: Inventory) -> set[str] | None:
    """The keys that are routed or locked otherwise than at a revision, or None if any might be.

    Raises `ValueError` if git cannot find the revision.
    """
    try:
        repository = Repository(manifest.path.resolve().parent)
        commit = repository.commit(revision)
    except GitError as error:
        raise ValueError(str(error)) from None
    with repository.at(commit) as then:
        locate = then.locate
        try:
            old = loading.draft(manifest.path, locate).manifest()
        except ManifestError:  # it is new, or was invalid then
            return None
        snapshots = [inventories.find()]
        if name := manifest.provider.inventory:
            snapshots += [source.path.parent / name for source in manifest.sources]
        # A changed kernel changes its folder's record.
        folders = filter(None, map(location.locate, manifest.aten_kernels))
        snapshots += [located.folder / record.NAME for located in folders]
        for path in filter(Path.is_file, snapshots):
            if not locate(path).is_file() or locate(path).read_bytes() != path.read_bytes():
                return None
    if _setup(old) != _setup(manifest):
        return None
    before, after = (_routing(each, inventory) for each in (old, manifest))
    moved = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
    releases = manifest.lock.releases if manifest.lock else ()
    accepted = (pair for release in releases for pair in release.kernels.items())
    return moved | {
        key for key, digest in accepted if not (old.lock and old.lock.holds(key, digest))
    }


def _setup(manifest: Manifest) -> object:
    """The parts of a manifest that affect every op."""
    remarks = {"id", "reason", "evidence", "owner", "review_by"}
    patches = [entry.spec.model_dump(exclude=remarks) for entry in manifest.patches]
    kernels = [(k.name, k.spec.entry, k.spec.envelope) for k in manifest.aten_kernels]
    return manifest.device, manifest.provider, bool(manifest.lock), patches, kernels


def _routing(manifest: Manifest, inventory: Inventory) -> dict[str, set[object]]:
    return {
        key: {
            (rule.condition, getattr(rule.entry.spec.evidence, "probe", None))
            for rule in route.all_exclusions
        }
        | {route.envelope and route.envelope.condition}
        | {(rule.condition, repairs) for rule, repairs in route.repairs.items()}
        for key, route in build_table(manifest, inventory).all_routes.items()
    }
