"""The rule table: for each aten overload, the ordered rules that decide where a call goes.

`plan` and `explain` print it, `diff` compares two, and the router runs it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

from flagreg.manifest.entries import Exclusion, Justified, Supply
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Declaration, Entry, Manifest
from flagreg.manifest.patches import ActionPatch, Patch, RebindSubOps
from flagreg.manifest.repairs import NORMALISE
from flagreg.rules import installed, precautions
from flagreg.rules import repairs as repairing
from flagreg.rules import rule as rules
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.inventory import Inventory, Row
from flagreg.rules.repairs import Remedies, Repair
from flagreg.rules.rule import (
    FALL_BACK,
    PREVIOUS_KERNEL,
    PROVIDER_KERNEL,
    EnvelopeRule,
    ExclusionRule,
    Rule,
    SupplyRule,
)

Status = Literal["registered", "conditional", "excluded", "skipped"]

_NO_ROW = Row(kernel="", vendor=True)
"""For an op that the provider lacks. An entry about generic kernels says nothing of it."""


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
    """Vendored routes, exclusions, patches and supplies. The first whose condition holds wins."""
    kernel_path: tuple[Rule, ...]
    """What any other call passes through, ending in the provider's kernel. Empty if `unusable`."""
    unusable: str | None = None
    """Why the provider's kernel could not be registered, even with no exclusion."""
    leaks: tuple[Leak, ...] = ()
    all_exclusions: tuple[ExclusionRule, ...] = ()
    """In the manifest's order, with the conditional ones that an outright one hides."""
    repairs: Mapping[Rule, tuple[Repair, ...]] = field(default_factory=dict)
    """What a rule tries before its action. A supply that is no diversion is for kernels' errors."""
    precautions: tuple[ExclusionRule, ...] = ()
    """The exclusions that last only while its kernel is unreviewed, or the program refuses it."""
    envelope: EnvelopeRule | None = None
    """The last of `diversions`, if the kernel gets any call."""

    @property
    def supplies(self) -> list[SupplyRule]:
        return [rule for rule in self.repairs if isinstance(rule, SupplyRule)]

    @property
    def is_repaired(self) -> bool:
        """Whether some rule sends calls to a repair."""
        return any(rule in self.repairs for rule in self.diversions)

    @property
    def reaches_kernel(self) -> bool:
        """Whether the provider's kernel gets some calls, if only once they are normalised."""

        def lets_by(rule: Rule) -> bool:
            repairs = self.repairs.get(rule, ())
            return any(r.remedy.name == "normalise" and r.key == self.key for r in repairs)

        return self.routed or (not self.unusable and all(map(lets_by, self.exclusions)))

    @cached_property
    def exclusions(self) -> tuple[ExclusionRule, ...]:
        """Why the op is excluded, or else the conditions under which a call is diverted."""
        applying = (*self.all_exclusions, *self.precautions)
        outright = tuple(rule for rule in applying if not rule.condition)
        return outright or (() if self.unusable else applying)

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
    """For the ops that the provider lacks, and that a vendored kernel or a repair serves."""
    exclusions: tuple[ExclusionRule, ...]
    """Every one in the manifest, those that have lapsed or are dormant too."""
    patches: tuple[Entry[Patch], ...]
    lapsed: dict[Entry[Justified], str]
    """Entries whose `versions` rule them out, and how."""
    versions: dict[str, str]
    """The inventory's, and those that were found of the other distributions that entries name."""
    unreviewed: tuple[str, ...] = ()
    """The keys whose kernel would get calls, and is not in the manifest's lock."""
    implied: tuple[ExclusionRule, ...] = ()
    """The exclusions of unreviewed kernels, and of the ops that the program leaves out."""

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
            for name, keys in zip(rule.entry.spec.ops, rule.as_written.matched, strict=True)
            if rule.entry not in self.lapsed and self.routes.keys().isdisjoint(keys)
            if not (keys and all(key in rule.dropped for key in keys))
        }
        return sorted(names)

    def doubts(self, entry: Entry[Justified]) -> list[str]:
        """Why an entry is in force though some of its `versions` could not be tested."""
        return list(entry.spec.versions.doubts(self.versions).values())

    @cached_property
    def written(self) -> dict[Entry[Any], ExclusionRule | SupplyRule]:
        """The rule of each exclusion and supply, those that are dropped whole too."""
        kernels = repairing.overloads(self.manifest.aten_kernels, self.inventory)
        found: dict[Entry[Any], ExclusionRule | SupplyRule] = {r.entry: r for r in self.exclusions}
        for entry in (*self.manifest.supplies, *self.manifest.dropped):
            if isinstance(entry.spec, Exclusion):
                found[entry] = rules.for_exclusion(entry, self.inventory)
            elif isinstance(entry.spec, Supply):
                found[entry] = rules.for_supply(entry, self.inventory, kernels)
        return found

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
    found = installed.versions_for(manifest.patches, versions)
    return _in_force(e for e in manifest.patches if not e.spec.versions.mismatch(found))


def _in_force(patches: Iterable[Entry[Patch]]) -> tuple[Entry[Patch], ...]:
    """There is one cache of traces, so an overlay's `fast-launch` replaces the one it inherits."""
    given = list(patches)
    replaced = [entry for entry in given if entry.spec.name == "fast-launch"][:-1]
    return tuple(entry for entry in given if entry not in replaced)


def build_table(
    manifest: Manifest,
    inventory: Inventory,
    host_kernels: Collection[str] = (),
    exclusions: Sequence[ExclusionRule] | None = None,
    on_device: Callable[[str], bool] | None = None,
    left_out: Collection[str] = (),
    versions: dict[str, str] | None = None,
) -> RuleTable:
    """Builds a manifest's table.

    Args:
        host_kernels: the keys that the device's backend implements itself.
        exclusions: the manifest's, if they have been resolved against this inventory already.
        on_device: whether an op stays on the device unaided. By default none does. It is not
            asked about a device that PyTorch has built in, which has every op.
        left_out: the keys that the program does not want on the provider's kernels.
        versions: what entries' ranges are tested with, in place of what is installed.
    """
    if versions is None:
        versions = installed.versions_for(manifest.entries, inventory.versions)
    if exclusions is None:
        exclusions = [rules.for_exclusion(entry, inventory) for entry in manifest.exclusions]
    build = partial(_build, manifest, inventory, host_kernels, exclusions, on_device, versions)
    table, lock, version = build(), manifest.lock, inventory.versions.get(manifest.provider.name)
    reached = {key: route.row for key, route in table.routes.items() if route.reaches_kernel}
    unreviewed = tuple(
        key
        for key, row in reached.items()
        if lock
        and not manifest.is_under_review
        and not precautions.is_reviewed(lock, key, row, version)
    )
    implied = []
    if lock and unreviewed and manifest.provider.unreviewed != "register":
        implied.append(precautions.for_unreviewed(unreviewed, lock))
    if refused := [key for key in reached if key in left_out]:
        implied.append(precautions.for_left_out(refused, manifest))
    table = build(unreviewed, tuple(implied)) if unreviewed or implied else table
    return _with_envelopes(table, on_device) if manifest.is_guarded else table


def _with_envelopes(table: RuleTable, on_device: Callable[[str], bool] | None) -> RuleTable:
    """Gives the calls outside a kernel's envelope to the op's supplies, or has them normalised."""
    manifest, routes = table.manifest, dict(table.routes)
    envelopes = precautions.Envelopes(manifest, table.inventory)
    stays = on_device if manifest.provider.repairs == "off-device" else None
    for key, route in table.routes.items():
        if not route.reaches_kernel:
            continue
        rule, repairs = envelopes.rule(key, route.row), dict(route.repairs)
        if manifest.provider.is_repairing(manifest.device) and not (stays and stays(key)):
            supplied = (repair for supply in route.supplies for repair in repairs[supply])
            repairs[rule] = tuple(dict.fromkeys([*supplied, Repair(NORMALISE, key)]))
        diversions = (*route.diversions, rule)
        routes[key] = replace(route, diversions=diversions, repairs=repairs, envelope=rule)
    return replace(table, routes=routes)


def _build(
    manifest: Manifest,
    inventory: Inventory,
    host_kernels: Collection[str],
    exclusions: Sequence[ExclusionRule],
    on_device: Callable[[str], bool] | None,
    versions: dict[str, str],
    unreviewed: tuple[str, ...] = (),
    implied: tuple[ExclusionRule, ...] = (),
) -> RuleTable:
    lapsed = {e: why for e in manifest.entries if (why := e.spec.versions.mismatch(versions))}
    patches = _in_force(entry for entry in manifest.patches if entry not in lapsed)
    rows = inventory.table(manifest.provider.backend)

    excluding: dict[str, list[ExclusionRule]] = {key: [] for key in rows}
    # A vendor's kernel often starts as a copy of the generic one, and keeps its faults.
    unspared: dict[str, list[ExclusionRule]] = {key: [] for key in unreviewed}
    for rule in exclusions:
        for key in () if rule.entry in lapsed else rule.keys:
            if not rule.spares(rows.get(key, _NO_ROW)):
                excluding.setdefault(key, []).append(rule)
            elif key in unspared:
                unspared[key].append(rule)
    barred = defaultdict[str, list[ExclusionRule]](list)
    for rule in implied:
        for key in rule.keys:
            barred[key].append(rule)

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
            own, generic, last = excluding[key], unspared.get(key, ()), barred.get(key, ())
            routes[key] = Route(
                key,
                row,
                (*own, *generic, *patching, *last),
                kernel_path,
                all_exclusions=tuple(own),
                precautions=(*generic, *last),
            )

    everything = _with_leaks(routes, rebound=any(isinstance(e.spec, RebindSubOps) for e in patches))
    is_repairing = manifest.provider.is_repairing(manifest.device)
    insisting: set[Rule] = {rule for rule in exclusions if rule.entry.spec.repairs == "always"}
    insisting.update(filter(_supplies_first, patching))
    if is_repairing or (insisting and manifest.provider.repairs != "never"):
        kernels = repairing.overloads(manifest.aten_kernels, inventory)
        remedies = Remedies(inventory, rows, kernels, frozenset(barred))
        supplying = _supplies((e for e in manifest.supplies if e not in lapsed), remedies)
        keys = (excluding.keys() | supplying.keys()) & inventory.aten.keys()
        stays = on_device if manifest.provider.repairs == "off-device" else None
        for key in sorted(keys.difference(kept)):
            only = None if is_repairing and not (stays and stays(key)) else insisting
            own_rules = (*excluding.get(key, ()), *(patching if key in routes else ()))
            if only is None or not only.isdisjoint(own_rules):
                plain = everything.get(key) or _lacking(key, excluding.get(key, ()))
                found = _repaired(
                    plain, patching, supplying[key], barred[key], remedies, manifest, only
                )
                everything |= {key: found} if found.repairs else {}
    for key, route in reversed(list(_vendored(manifest, routes))):
        rest = everything.get(key) or _lacking(key)
        everything[key] = replace(rest, diversions=(route, *rest.diversions))
    return RuleTable(
        manifest=manifest,
        inventory=inventory,
        routes={key: everything[key] for key in routes},
        other_routes={key: route for key, route in everything.items() if key not in routes},
        exclusions=tuple(exclusions),
        patches=patches,
        lapsed=lapsed,
        versions=versions,
        unreviewed=unreviewed,
        implied=implied,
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


def _supplies_first(rule: Rule) -> bool:
    return (
        rule.entry is not None
        and isinstance(spec := rule.entry.spec, ActionPatch)
        and spec.supplies
    )


def _unusable(key: str, row: Row, why: str, exclusions: Sequence[ExclusionRule]) -> Route:
    last = Rule(ALWAYS, PREVIOUS_KERNEL, why=why)
    return Route(key, row, (*exclusions, last), (), why, all_exclusions=tuple(exclusions))


def _lacking(key: str, exclusions: Sequence[ExclusionRule] = ()) -> Route:
    return _unusable(key, _NO_ROW, "the provider lacks it", exclusions)


def _supplies(entries: Iterable[Entry[Supply]], remedies: Remedies) -> defaultdict[str, list[Rule]]:
    found = defaultdict[str, list[Rule]](list)
    for entry in entries:
        rule = rules.for_supply(entry, remedies.inventory, remedies.kernels)
        for key in rule.keys:
            found[key].append(rule)
    return found


def _repaired(
    route: Route,
    patches: Sequence[Rule],
    supplies: Collection[Rule],
    implied: Sequence[Rule],
    remedies: Remedies,
    manifest: Manifest,
    only: Collection[Rule] | None,
) -> Route:
    """Adds to a route the repairs that can serve its op, or those of `only` some rules."""
    written = dict.fromkeys(
        r for r in (*route.all_exclusions, *route.precautions) if r not in implied
    )
    supplies = dict.fromkeys(supplies)
    ordered = repairing.in_precedence((*written, *patches, *supplies), manifest.sources)
    outright = (n for n, r in enumerate(ordered, 1) if r in written and not r.condition)
    reached = [rule for rule in ordered[: next(outright, None)] if only is None or rule in only]
    repairs = {rule: found for rule in reached if (found := remedies.repairs(rule, route.key))}
    offered = (repair for rule in supplies for repair in remedies.repairs(rule, route.key))
    # Normalising would lead back to the provider's kernel, or to a sibling under the same patch.
    if offers := tuple(dict.fromkeys(r for r in offered if r.remedy.name != "normalise")):
        repairs |= dict.fromkeys(filter(_supplies_first, reached), offers)
    if not repairs:
        return route
    # A supply takes a call only where the provider has no kernel to offer it to.
    diversions = [r for r in ordered if r not in supplies or (route.unusable and r in repairs)]
    last = route.diversions[-1:] if route.unusable else implied
    # An op that is kept off its kernel is supplied, as one that the provider lacks would be.
    supplied = [repair for rule in reached if rule in supplies for repair in repairs.get(rule, ())]
    if implied and supplied:
        repairs = {rule: found for rule, found in repairs.items() if rule not in supplies}
        repairs[implied[0]] = tuple(dict.fromkeys(supplied))
    return replace(route, diversions=(*diversions, *last), repairs=repairs)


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
