"""The rule table: for each aten overload, the ordered rules that decide where a call goes.

`plan` and `explain` print it, `diff` compares two, and the router runs it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Declaration, Entry, Manifest
from flagreg.manifest.patches import ActionPatch, Patch, RebindSubOps
from flagreg.rules import rule as rules
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.inventory import Inventory, Row
from flagreg.rules.rule import FALL_BACK, PREVIOUS_KERNEL, PROVIDER_KERNEL, ExclusionRule, Rule

Status = Literal["registered", "conditional", "excluded", "skipped"]


@dataclass(frozen=True)
class Leak:
    """A routed op whose Python function calls an excluded op's, bypassing the dispatcher."""

    reaches: str
    exclusion: Entry[Exclusion]


@dataclass(frozen=True)
class Route:
    """The rules of one overload."""

    key: str
    row: Row
    diversions: tuple[Rule, ...]
    """Vendored routes, then exclusions, then patches. The first whose condition holds wins."""
    kernel_path: tuple[Rule, ...]
    """What any other call passes through, ending in the provider's kernel. Empty if `unusable`."""
    unusable: str | None = None
    """Why the provider's kernel could not be registered, even with no exclusion."""
    leaks: tuple[Leak, ...] = ()

    @cached_property
    def all_exclusions(self) -> tuple[ExclusionRule, ...]:
        """The op's exclusions, with the conditional ones that an outright one hides."""
        return tuple(rule for rule in self.diversions if isinstance(rule, ExclusionRule))

    @cached_property
    def exclusions(self) -> tuple[ExclusionRule, ...]:
        """Why the op is excluded, or else the conditions under which a call is diverted."""
        outright = tuple(rule for rule in self.all_exclusions if not rule.condition)
        return outright or (() if self.unusable else self.all_exclusions)

    @property
    def vendored(self) -> list[Declaration[Kernel]]:
        """The kernels that are offered its calls first, whatever its status."""
        return [rule.entry for rule in self.diversions if isinstance(rule.entry, Declaration)]

    @property
    def status(self) -> Status:
        if self.exclusions:
            return "conditional" if self.exclusions[0].condition else "excluded"
        return "skipped" if self.unusable else "registered"

    @property
    def skipped(self) -> str | None:
        return None if self.exclusions else self.unusable

    @property
    def routed(self) -> bool:
        """Whether some calls reach the provider's kernel."""
        return self.status in ("registered", "conditional")


@dataclass(frozen=True)
class RuleTable:
    manifest: Manifest
    inventory: Inventory
    routes: dict[str, Route]
    """One for each row of the provider's table."""
    other_routes: dict[str, Route]
    """For the ops that the provider lacks, and that a vendored kernel serves."""
    exclusions: tuple[ExclusionRule, ...]
    """Every one in the manifest, those that have lapsed or are dormant too."""
    patches: tuple[Entry[Patch], ...]
    lapsed: dict[Entry[Justified], str]
    """Entries whose `versions` rule them out, and how."""

    @property
    def all_routes(self) -> dict[str, Route]:
        return self.routes | self.other_routes

    @property
    def vendored(self) -> dict[str, list[Declaration[Kernel]]]:
        return {key: route.vendored for key, route in self.all_routes.items() if route.vendored}

    @cached_property
    def dormant(self) -> list[str]:
        """Excluded aten names for which the provider has no kernel."""
        names = {
            name
            for rule in self.exclusions
            for name, keys in zip(rule.entry.spec.ops, rule.matched, strict=True)
            if rule.entry not in self.lapsed and self.routes.keys().isdisjoint(keys)
        }
        return sorted(names)

    @cached_property
    def dropped(self) -> list[ExclusionRule]:
        """The exclusions that an overlay has removed."""
        return [
            rules.for_exclusion(entry, self.inventory)
            for entry in self.manifest.dropped
            if isinstance(entry.spec, Exclusion)
        ]

    def counts(self) -> dict[str, int]:
        """Counts routes by status. `registered` includes `conditional`, and is split by origin."""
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


def build_table(
    manifest: Manifest,
    inventory: Inventory,
    host_kernels: Collection[str] = (),
    exclusions: Sequence[ExclusionRule] | None = None,
) -> RuleTable:
    """Builds a manifest's table.

    Args:
        host_kernels: the keys that the device's backend implements itself.
        exclusions: the manifest's, if they have been resolved against this inventory already.
    """
    if exclusions is None:
        exclusions = [rules.for_exclusion(entry, inventory) for entry in manifest.exclusions]
    entries: tuple[Entry[Justified], ...] = (*manifest.patches, *manifest.exclusions)
    lapsed = {e: why for e in entries if (why := e.spec.versions.mismatch(inventory.versions))}
    patches = applicable_patches(manifest, inventory.versions)
    rows = inventory.table(manifest.provider.backend)

    excluding: dict[str, list[Rule]] = {key: [] for key in rows}
    for rule in exclusions:
        for key in () if rule.entry in lapsed else rule.keys:
            if key in rows and not rule.spares(rows[key]):
                excluding[key].append(rule)

    patching, kernel_path = _shared_rules(manifest, patches)
    kept = host_kernels if manifest.provider.existing_kernels == "keep" else ()
    routes = {}
    for key, row in sorted(rows.items()):
        unusable = row.unused
        if key not in inventory.aten:
            unusable = f"torch {inventory.versions.get('torch', '')} has no such op"
        elif key in kept:
            unusable = "the host backend has its own kernel"
        if unusable:
            routes[key] = _unusable(key, row, unusable, excluding[key])
        else:
            routes[key] = Route(key, row, (*excluding[key], *patching), kernel_path)

    everything = _with_leaks(routes, rebound=any(isinstance(e.spec, RebindSubOps) for e in patches))
    for key, route in reversed(list(_vendored(manifest, routes))):
        rest = everything.get(key) or _unusable(key, Row(kernel=""), "the provider lacks it")
        everything[key] = replace(rest, diversions=(route, *rest.diversions))
    return RuleTable(
        manifest=manifest,
        inventory=inventory,
        routes={key: everything[key] for key in routes},
        other_routes={key: route for key, route in everything.items() if key not in routes},
        exclusions=tuple(exclusions),
        patches=patches,
        lapsed=lapsed,
    )


def _shared_rules(
    manifest: Manifest, patches: Sequence[Entry[Any]]
) -> tuple[list[Rule], tuple[Rule, ...]]:
    """The rules that every usable op has: the patches that divert calls, and the kernel's path."""
    acting = [rules.for_patch(entry) for entry in patches if isinstance(entry.spec, ActionPatch)]
    falling_back = [Rule(ALWAYS, FALL_BACK)] * (manifest.provider.on_error == "fall-back")
    # A later patch goes around an earlier one.
    around = [rule for rule in reversed(acting) if not rule.condition]
    diverting = [rule for rule in acting if rule.condition]
    return diverting, (*falling_back, *around, Rule(ALWAYS, PROVIDER_KERNEL))


def _unusable(key: str, row: Row, why: str, exclusions: Sequence[Rule] = ()) -> Route:
    return Route(key, row, (*exclusions, Rule(ALWAYS, PREVIOUS_KERNEL, why=why)), (), why)


def _vendored(manifest: Manifest, routes: dict[str, Route]) -> Iterator[tuple[str, Rule]]:
    for kernel in manifest.kernels:
        interface, names = kernel.interface, kernel.spec.route.ops if kernel.spec.route else ()
        for key in dict.fromkeys(key for name in names for key in interface.routes[name]):
            # A composite op arrives as its parts, unless the provider has taken it whole.
            if key not in interface.composites or (key in routes and routes[key].routed):
                yield key, rules.for_route(kernel)


def _with_leaks(routes: dict[str, Route], *, rebound: bool) -> dict[str, Route]:
    """Marks the routes that reach a kernel which is excluded outright."""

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
        return tuple(Leak(target.key, target.exclusions[0].entry) for target in reached)

    return {key: replace(r, leaks=leaks(r)) if r.routed else r for key, r in routes.items()}
