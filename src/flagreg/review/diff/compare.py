"""Compares two manifests, or two inventories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from flagreg.manifest import loading
from flagreg.manifest.models import Manifest
from flagreg.review.diff import kernels, locks, ops, repairs, settings, vendored
from flagreg.review.diff.model import Comparison
from flagreg.rules import check as checking
from flagreg.rules import inventory as inventories
from flagreg.rules.inventory import Inventory
from flagreg.rules.table import RuleTable, build_table


@dataclass(frozen=True)
class Side:
    plan: RuleTable
    folders: vendored.Folders


def new_side(reference: loading.Reference, inventory: Path | None) -> Side:
    """Loads the manifest under review, which has to be valid. Raises `ManifestError`."""
    checked = checking.check(reference, inventory)
    return Side(checked.table, vendored.used(checked.manifest, Path))


def old_side(
    reference: loading.Reference, inventory: Path | None, locate: Callable[[Path], Path] = Path
) -> Side:
    """Loads the old manifest without checking it, since the change may be what fixes it."""
    draft = loading.draft(reference, locate)
    manifest = draft.manifest()
    then = locate(now := draft.inventory() or inventories.find())
    is_newly_bundled = not (draft.inventory() or then.exists())
    snapshot = inventories.load(inventory or (now if is_newly_bundled else then))
    return Side(build_table(manifest, snapshot), vendored.used(manifest, locate))


def stock(manifest: Manifest) -> Manifest:
    """A copy of a manifest with no entries: stock FlagGems on the same device."""
    return replace(
        manifest,
        exclusions=(),
        patches=(),
        dropped={},
        kernels=(),
        workspaces=(),
        supplies=(),
        aten_kernels=(),
        lock=None,
        is_guarded=False,
    )


def sides(name: str, old: Side, new: Side, *, is_new: bool = False) -> Comparison:
    changes = [
        *ops.changes(old.plan, new.plan),
        *locks.changes(old.plan, new.plan),
        *settings.changes(old.plan, new.plan, is_new=is_new),
        *kernels.changes(old.plan, new.plan),
        *repairs.changes(old.plan, new.plan),
        *vendored.changes(old.folders, new.folders),
    ]
    return Comparison(
        name=name,
        state="changed" if changes else "unchanged",
        counts_before=old.plan.counts(),
        counts_after=new.plan.counts(),
        changes=sorted(changes, key=lambda change: not change.callouts),
    )


def upgrade(old: Inventory, new: Inventory, references: Sequence[str]) -> list[Comparison]:
    """Compares each manifest's rules under two inventories. Raises `ValueError`.

    By default it takes the bundled manifests, and stock FlagGems for any other vendor.
    """
    shared = [backend for backend in new.tables if backend in old.tables]
    tables = f"one has {', '.join(old.tables)}, and the other {', '.join(new.tables)}"
    if not shared:
        raise ValueError(f"the inventories have no vendor in common: {tables}")
    manifests = {name: loading.draft(name).manifest() for name in references or loading.bundled()}
    for name in references:
        if (backend := manifests[name].provider.backend) not in shared:
            raise ValueError(f"{name} needs a table for {backend} in both inventories: {tables}")
    template = next(iter(manifests.values()))
    for backend in () if references else shared:
        if all(manifest.provider.backend != backend for manifest in manifests.values()):
            provider = template.provider.model_copy(update={"vendor": backend, "arch": None})
            manifests[f"stock FlagGems for {backend}"] = stock(replace(template, provider=provider))
    return [
        sides(name, *(Side(build_table(manifest, each), {}) for each in (old, new)))
        for name, manifest in manifests.items()
        if manifest.provider.backend in shared
    ]
