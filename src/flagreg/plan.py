"""The plan: what a manifest does to each row of FlagGems' table, as data."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Entry, Manifest, Table
from flagreg.manifest.patches import Patch, RebindSubOps
from flagreg.ops.applicability import obstacle
from flagreg.ops.interfaces import INTERFACES
from flagreg.ops.inventory import Inventory, Row

Status = Literal["registered", "conditional", "excluded", "skipped"]


@dataclass(frozen=True)
class Leak:
    """A routed op whose Python function runs an excluded op's, out of the dispatcher's sight."""

    reaches: str
    exclusion: Entry[Exclusion]


@dataclass(frozen=True)
class Route:
    """What happens to one overload."""

    key: str
    row: Row
    status: Status
    exclusions: tuple[Entry[Exclusion], ...] = ()
    """Why it is excluded, or the conditions under which a call is diverted."""
    skipped: str | None = None
    leaks: tuple[Leak, ...] = ()

    @property
    def routed(self) -> bool:
        """Whether the op gets a registration."""
        return self.status in ("registered", "conditional")


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    inventory: Inventory
    routes: dict[str, Route]
    claims: dict[str, tuple[Entry[Exclusion], ...]]
    """Every exclusion of each key, with the conditional ones that an outright one hides."""
    patches: tuple[Entry[Patch], ...]
    lapsed: tuple[tuple[Entry[Justified], str], ...]
    """Entries whose `versions` rule them out, and how."""
    dormant: tuple[str, ...]
    """Excluded aten names for which this FlagGems has no kernel."""
    vendored: dict[str, tuple[Table[Kernel], ...]]
    """The kernels that are offered each key's calls, ahead of FlagGems and whatever its status."""

    def counts(self) -> dict[str, int]:
        """`registered` includes the conditional routes, and splits into `vendor` and `generic`."""
        routed = [route for route in self.routes.values() if route.routed]
        statuses = [route.status for route in self.routes.values()]
        vendor = sum(route.row.vendor for route in routed)
        return {
            "registered": len(routed),
            "vendor": vendor,
            "generic": len(routed) - vendor,
            "conditional": statuses.count("conditional"),
            "excluded": statuses.count("excluded"),
            "skipped": statuses.count("skipped"),
        }


def applicable_patches(manifest: Manifest, versions: dict[str, str]) -> tuple[Entry[Patch], ...]:
    return tuple(entry for entry in manifest.patches if not entry.spec.versions.mismatch(versions))


def covered_keys(name: str, exclusion: Exclusion, inventory: Inventory) -> list[str]:
    """The overloads of `name` that have calls which an exclusion can match."""
    keys, when = inventory.resolve(name), exclusion.when
    return [key for key in keys if when is None or not obstacle(when, inventory.signature(key))]


def build(manifest: Manifest, inventory: Inventory, host_kernels: Collection[str] = ()) -> Plan:
    """Plan a manifest. `host_kernels` are the keys that the device's backend implements itself."""
    table = inventory.table(manifest.provider.backend)
    entries: tuple[Entry[Justified], ...] = (*manifest.patches, *manifest.exclusions)
    lapsed = {e: why for e in entries if (why := e.spec.versions.mismatch(inventory.versions))}

    matching: dict[str, dict[Entry[Exclusion], None]] = {}
    dormant = set()
    for entry in manifest.exclusions:
        for name in () if entry in lapsed else entry.spec.ops:
            keys = [key for key in covered_keys(name, entry.spec, inventory) if key in table]
            if not keys:
                dormant.add(name)
            for key in keys:
                if not (entry.generic_only and table[key].vendor):
                    matching.setdefault(key, {})[entry] = None

    kept = host_kernels if manifest.provider.existing_kernels == "keep" else ()
    routes = {}
    for key, row in sorted(table.items()):
        skipped = row.unused
        if key not in inventory.aten:
            skipped = f"torch {inventory.versions.get('torch', '')} has no such op"
        elif key in kept:
            skipped = "the host backend has its own kernel"
        routes[key] = _route(key, row, matching.get(key, ()), skipped)

    patches = applicable_patches(manifest, inventory.versions)
    rebound = any(isinstance(entry.spec, RebindSubOps) for entry in patches)
    return Plan(
        manifest=manifest,
        inventory=inventory,
        routes=_with_leaks(routes, rebound=rebound),
        claims={key: tuple(found) for key, found in matching.items()},
        patches=patches,
        lapsed=tuple(lapsed.items()),
        dormant=tuple(sorted(dormant)),
        vendored=_vendored(manifest, routes),
    )


def _vendored(manifest: Manifest, routes: dict[str, Route]) -> dict[str, tuple[Table[Kernel], ...]]:
    offered: dict[str, dict[Table[Kernel], None]] = {}
    for kernel in manifest.kernels:
        interface = INTERFACES[kernel.path[1]]
        for name in kernel.spec.route.ops if kernel.spec.route else ():
            for key in interface.routes[name]:
                # A composite op arrives as its parts, unless FlagGems has taken it whole.
                if key not in interface.composites or (key in routes and routes[key].routed):
                    offered.setdefault(key, {})[kernel] = None
    return {key: tuple(kernels) for key, kernels in offered.items()}


def _route(key: str, row: Row, entries: Iterable[Entry[Exclusion]], skipped: str | None) -> Route:
    entries = tuple(entries)
    if outright := tuple(entry for entry in entries if entry.spec.when is None):
        return Route(key, row, "excluded", outright)
    if skipped:
        return Route(key, row, "skipped", skipped=skipped)
    return Route(key, row, "conditional" if entries else "registered", entries)


def _with_leaks(routes: dict[str, Route], *, rebound: bool) -> dict[str, Route]:
    """Mark routes that reach a kernel which is excluded outright."""

    def identity(kernel: str) -> str:
        # Rebinding sends a call to whichever function has that name in the table.
        return kernel.rpartition(":")[2] if rebound else kernel

    excluded: dict[str, Route] = {}
    for route in routes.values():
        if route.status == "excluded":
            excluded.setdefault(identity(route.row.kernel), route)

    def leaks(route: Route) -> tuple[Leak, ...]:
        kernels = dict.fromkeys(map(identity, (route.row.kernel, *route.row.calls)))
        reached = [excluded[kernel] for kernel in kernels if kernel in excluded]
        return tuple(Leak(target.key, target.exclusions[0]) for target in reached)

    return {key: replace(r, leaks=leaks(r)) if r.routed else r for key, r in routes.items()}
