"""Fits a manifest's exclusions into a plain list of names, by excluding more and never less."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flagreg.rules import precautions
from flagreg.rules.check import Checked
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import RuleTable, build_table


@dataclass(frozen=True)
class Widened:
    names: dict[ExclusionRule, list[str]]
    """What the target has to exclude, each name under one of the entries that ask for it."""
    remaining: list[str]
    """The FlagGems functions that may be registered."""
    widenings: list[str]
    omissions: list[str]
    """What the manifest does that no list can."""
    routed: tuple[int, int]
    """How many ops are on FlagGems under the manifest, and under the list."""


def widen(checked: Checked, *, by_key: bool) -> Widened:
    """Lists the names to exclude: Torch-FL's overloads if `by_key`, or FlagGems' functions."""
    exact = checked.table
    # A list cannot tell which versions it is read with. With none known, no entry lapses.
    unlocked = replace(checked.manifest, lock=None)
    plan = build_table(unlocked, checked.inventory, exclusions=checked.exclusions, versions={})
    asked = [(key, rule) for key, route in plan.routes.items() for rule in route.all_exclusions]
    asked += [(key, rule) for key, route in exact.routes.items() for rule in route.precautions]
    envelopes = {key: route.envelope for key, route in exact.routes.items() if route.envelope}
    faulty = [
        key for key, each in envelopes.items() if each.origin == "lock" and each.tested.failed
    ]
    narrow = precautions.for_faulty(faulty, checked.manifest)
    asked += [(key, narrow) for key in faulty]
    if by_key:  # Torch-FL brings its own FlagGems, which may have kernels that this one lacks
        asked += [(k, rule) for rule in plan.exclusions for k in rule.keys if k not in plan.routes]

    def spelt(key: str) -> str:
        return key.removesuffix(".default") if by_key else plan.routes[key].row.function

    owners: dict[str, ExclusionRule] = {}
    position = {
        rule: number for number, rule in enumerate((*plan.exclusions, *exact.implied, narrow))
    }
    for key, rule in sorted(asked, key=lambda pair: (bool(pair[1].condition), position[pair[1]])):
        owners.setdefault(spelt(key), rule)
    names: dict[ExclusionRule, list[str]] = {rule: [] for rule in position}
    for name, rule in sorted(owners.items()):
        names[rule].append(name)

    causes: dict[str, list[str]] = {}
    for key, route in exact.routes.items():
        if route.routed and spelt(key) in owners:
            cause = f"FlagGems' function `{spelt(key)}` also serves an excluded op"
            if route.exclusions:
                rule = route.exclusions[0]
                cause = f"{rule.entry.label} diverts only the calls where {rule.condition}"
            elif key in faulty:
                cause = "a list has no envelopes, and its kernel has failed some forms of call"
            elif lapsed := plan.routes[key].all_exclusions:
                entry = lapsed[0].entry
                cause = f"a list has no versions, though {entry.label} {exact.lapsed[entry]}"
            causes.setdefault(cause, []).append(key)
    usable = {spelt(key) for key, route in exact.routes.items() if route.routed}
    routed = exact.counts()["registered"]
    return Widened(
        names={rule: listed for rule, listed in names.items() if listed},
        remaining=sorted(usable - owners.keys()),
        widenings=[f"{', '.join(keys)}: {cause}." for cause, keys in causes.items()],
        routed=(routed, routed - sum(map(len, causes.values()))),
        omissions=list(_omissions(exact, by_key=by_key)),
    )


def _omissions(plan: RuleTable, *, by_key: bool) -> Iterator[str]:
    manifest = plan.manifest
    if plan.dormant and not by_key:
        yield (
            "Exclusions of ops for which this FlagGems has no function to name, so export again "
            f"after an upgrade: {', '.join(plan.dormant)}."
        )
    if manifest.lock:
        yield "The lock: the list lets in whatever kernels the runtime's own FlagGems has."
    yield "Envelopes: unless its own lock has a failure for a kernel, that kernel gets every call."
    if plan.patches:
        yield f"Patches: {', '.join(entry.label for entry in plan.patches)}."
    if manifest.kernels:
        yield f"Vendored kernels and their routes: {', '.join(k.label for k in manifest.kernels)}."
    if any(route.repairs for route in plan.all_routes.values()):
        yield "Repairs: a list keeps these ops off FlagGems, and puts nothing in its place."
    if manifest.provider.on_error == "fall-back":
        yield "Falling back when a kernel raises."
    if manifest.provider.existing_kernels == "keep":
        yield "Keeping the kernels that the host backend has itself."
