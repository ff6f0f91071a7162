"""Fits a manifest's exclusions into a plain list of names, by excluding more and never less."""

from collections.abc import Iterator
from dataclasses import dataclass

from flagreg import plan as planning
from flagreg.check import Checked
from flagreg.manifest.entries import Exclusion
from flagreg.manifest.models import Entry
from flagreg.plan import Plan, covered_keys


@dataclass(frozen=True)
class Widened:
    names: dict[Entry[Exclusion], list[str]]
    """What the target has to exclude, each name under one of the entries that ask for it."""
    remaining: list[str]
    """The FlagGems functions that may be registered."""
    widenings: list[str]
    omissions: list[str]
    """What the manifest does that no list can."""
    routed: tuple[int, int]
    """How many ops are on FlagGems under the manifest, and under the list."""


def widen(checked: Checked, *, by_key: bool) -> Widened:
    """The names are Torch-FL's overloads if `by_key`, and otherwise FlagGems' functions."""
    exact = planning.build(checked.manifest, checked.inventory)
    # A list cannot tell which versions it is read with. With none known, no entry lapses.
    plan = planning.build(checked.manifest, checked.inventory.model_copy(update={"versions": {}}))
    claims = dict(plan.claims)
    if by_key:  # Torch-FL brings its own FlagGems, which may have kernels that this one lacks
        for entry in plan.manifest.exclusions:
            for name in entry.spec.ops:
                for key in set(covered_keys(name, entry.spec, plan.inventory)) - plan.routes.keys():
                    claims[key] = (*claims.get(key, ()), entry)

    def spelt(key: str) -> str:
        return key.removesuffix(".default") if by_key else plan.routes[key].row.function

    owners: dict[str, Entry[Exclusion]] = {}
    asked = [(key, entry) for key, entries in claims.items() for entry in entries]
    for key, entry in sorted(asked, key=lambda pair: pair[1].spec.when is not None):
        owners.setdefault(spelt(key), entry)
    names: dict[Entry[Exclusion], list[str]] = {entry: [] for entry in plan.manifest.exclusions}
    for name, entry in sorted(owners.items()):
        names[entry].append(name)

    lapsed = dict(exact.lapsed)
    causes: dict[str, list[str]] = {}
    for key, route in exact.routes.items():
        if route.routed and spelt(key) in owners:
            cause = f"FlagGems' function `{spelt(key)}` also serves an excluded op"
            if route.exclusions:
                entry = route.exclusions[0]
                cause = f"{entry.label} diverts only the calls where {entry.spec.when}"
            elif key in claims:
                entry = claims[key][0]
                cause = f"a list has no versions, though {entry.label} {lapsed[entry]}"
            causes.setdefault(cause, []).append(key)
    usable = {spelt(key) for key, route in exact.routes.items() if route.routed}
    routed = exact.counts()["registered"]
    return Widened(
        names={entry: listed for entry, listed in names.items() if listed},
        remaining=sorted(usable - owners.keys()),
        widenings=[f"{', '.join(keys)}: {cause}." for cause, keys in causes.items()],
        routed=(routed, routed - sum(map(len, causes.values()))),
        omissions=list(_omissions(exact, by_key=by_key)),
    )


def _omissions(plan: Plan, *, by_key: bool) -> Iterator[str]:
    manifest = plan.manifest
    if plan.dormant and not by_key:
        yield (
            "Exclusions of ops for which this FlagGems has no function to name, so export again "
            f"after an upgrade: {', '.join(plan.dormant)}."
        )
    if plan.patches:
        yield f"Patches: {', '.join(entry.label for entry in plan.patches)}."
    if manifest.kernels:
        yield f"Vendored kernels and their routes: {', '.join(k.label for k in manifest.kernels)}."
    if manifest.provider.on_error == "fall-back":
        yield "Falling back when a kernel raises."
    if manifest.provider.existing_kernels == "keep":
        yield "Keeping the kernels that the host backend has itself."
