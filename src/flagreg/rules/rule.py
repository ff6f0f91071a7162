"""A rule: a condition, an action, and the manifest entry that they came from."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from flagreg.aten.names import family
from flagreg.manifest.entries import Drop, Exclusion, Supply
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.lock import Verdicts
from flagreg.manifest.models import Declaration, Entry
from flagreg.manifest.patches import ActionPatch
from flagreg.rules.applicability import obstacle
from flagreg.rules.conditions import ALWAYS, Condition, Flag
from flagreg.rules.envelope import Within
from flagreg.rules.inventory import Inventory, Row

# The actions that no patch adds. `flagreg.dispatch.actions` has a module for each action.
PROVIDER_KERNEL = "provider-kernel"
PREVIOUS_KERNEL = "previous-kernel"
VENDORED_KERNEL = "vendored-kernel"
FALL_BACK = "fall-back"

AtenKernels = Mapping[str, Collection[str]]
"""The overloads of each [aten-kernel.NAME]. One that lists none takes whichever it is given."""


@dataclass(frozen=True, eq=False)
class Rule:
    condition: Condition
    action: str
    entry: Entry[Any] | Declaration[Any] | None = None
    why: str = ""
    """For reports."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExclusionRule(Rule):
    """An exclusion, with its op names resolved."""

    entry: Entry[Exclusion]
    named: tuple[list[str], ...]
    """For each of its names, the overloads that it stands for. An unknown name has none."""
    matched: tuple[list[str], ...]
    """For each of its names, the overloads that have calls which can meet the condition."""
    dropped: Mapping[str, Entry[Drop]] = field(default_factory=dict)
    """The overloads that a drop has taken out of `named` and `matched`."""
    _whole: "ExclusionRule | None" = None

    @property
    def as_written(self) -> "ExclusionRule":
        """The rule before any of its ops were dropped."""
        return self._whole or self

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.matched for key in keys))

    def spares(self, row: Row) -> bool:
        """Whether the entry is about generic kernels, and this is a vendor's own."""
        return self.entry.generic_only and row.vendor


@dataclass(frozen=True, eq=False, kw_only=True)
class EnvelopeRule(Rule):
    """Keeps from a kernel the calls that it has not passed."""

    entry: Entry[Exclusion]
    tested: Verdicts
    origin: Literal["lock", "bundled", "untested"]
    """The manifest's own locks, those that come with flagreg, or none."""

    def describe(self) -> Iterator[str]:
        passed, failed = (", ".join(words) for _, words in self.tested)
        if self.origin == "untested":
            yield "no envelope is recorded, so it gets only plain calls in float32"
            return
        whose = "a bundled lock" if self.origin == "bundled" else "the lock"
        yield f"its envelope, in {whose}: {passed or 'nothing'}"
        if failed:
            yield f"it failed: {failed}"


@dataclass(frozen=True, eq=False, kw_only=True)
class SupplyRule(Rule):
    """A supply, with its op names resolved."""

    entry: Entry[Supply]
    keys: list[str]
    dropped: Mapping[str, Entry[Drop]]
    """The overloads that a drop has taken out of `keys`."""


def _dropped(
    entry: Entry[Any], keys: Collection[str], inventory: Inventory
) -> dict[str, Entry[Drop]]:
    """Those of an entry's keys that are taken back, each with the first drop that names it."""
    found: dict[str, Entry[Drop]] = {}
    for drop in entry.drops:
        for key in (key for name in drop.spec.ops for key in inventory.resolve(name)):
            if key in keys:
                found.setdefault(key, drop)
    return found


def for_supply(entry: Entry[Supply], inventory: Inventory, kernels: AtenKernels) -> SupplyRule:
    names = entry.spec.ops or [
        family(key) for remedy in entry.spec.instead for key in kernels.get(remedy.kernel, ())
    ]
    named = dict.fromkeys(key for name in names for key in inventory.resolve(name))
    dropped, why = _dropped(entry, named, inventory), f"supplied ({entry.label})"
    keys = [key for key in named if key not in dropped]
    return SupplyRule(ALWAYS, PREVIOUS_KERNEL, entry=entry, why=why, keys=keys, dropped=dropped)


def for_exclusion(entry: Entry[Exclusion], inventory: Inventory) -> ExclusionRule:
    """Resolves an exclusion's op names. Nothing else does."""
    condition = Condition.of(entry.spec.when)
    named = tuple(map(inventory.resolve, entry.spec.ops))

    def can_match(key: str) -> bool:
        return not (condition and obstacle(condition, inventory.arguments_of(key)))

    whole = ExclusionRule(
        condition,
        PREVIOUS_KERNEL,
        entry=entry,
        why=f"excluded ({entry.label})" + f" when {condition}" * bool(condition),
        named=named,
        matched=tuple(list(filter(can_match, keys)) for keys in named),
    )
    if not entry.drops:
        return whole
    dropped = _dropped(entry, {key for keys in named for key in keys}, inventory)
    named, matched = (
        tuple([key for key in keys if key not in dropped] for keys in each)
        for each in (whole.named, whole.matched)
    )
    return replace(whole, named=named, matched=matched, dropped=dropped, _whole=whole)


def for_patch(entry: Entry[ActionPatch]) -> Rule:
    spec = entry.spec
    why = f"patch `{entry.label}` {spec.effect}"
    return Rule(Condition.of(spec.condition.items()), spec.name, entry, why)


def for_route(kernel: Declaration[Kernel]) -> Rule:
    """Sends aten calls to a vendored kernel."""
    assert kernel.spec.route is not None
    # Most calls to a route for graphs are made outside one, and this is the quickest test.
    first = [Flag("capturing", True)] if kernel.spec.route.within.capturing else []
    condition = Condition(*first, Within("within", kernel))
    return Rule(condition, VENDORED_KERNEL, kernel, f"routed to {kernel.label}")
