"""Finds remedies that cannot apply, and what is wrong with supplies and aten kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from flagreg.aten.names import family
from flagreg.errors import Problem
from flagreg.manifest.entries import Supply
from flagreg.manifest.loading import Draft, is_bundled
from flagreg.manifest.models import Declaration, Entry, Manifest
from flagreg.manifest.repairs import Remedy
from flagreg.rules import overrides, repairs
from flagreg.rules.applicability import contradiction, obstacle
from flagreg.rules.conditions import Condition
from flagreg.rules.inventory import Inventory
from flagreg.rules.repairs import Remedies
from flagreg.rules.rule import ExclusionRule, SupplyRule, for_supply
from flagreg.rules.table import build_table
from flagreg.text import choose_from, one_line

_Error = tuple[str, str]


def problems(
    draft: Draft, exclusions: Sequence[ExclusionRule], inventory: Inventory, backend: str
) -> Iterator[Problem]:
    kernels = repairs.overloads(draft.aten_kernels, inventory)
    remedies = Remedies(inventory, inventory.table(backend), kernels)
    supplies = [for_supply(replace(e, drops=[]), inventory, kernels) for e in draft.kept(Supply)]
    owners: list[Entry[Any] | Declaration[Any]] = [*draft.kept(Supply), *draft.aten_kernels]
    for owner in owners:
        for index, name in enumerate(owner.spec.ops):
            if not inventory.resolve(name):
                yield owner.problem(("ops", index), *inventory.diagnose(name, backend))
    for kernel in draft.aten_kernels:
        if why := contradiction(Condition.of(kernel.spec.envelope)):
            yield kernel.problem(("envelope",), f"this can never hold: {why}", "correct it")
    for supply in supplies:
        if not (supply.keys or supply.entry.spec.ops):
            yield supply.entry.problem((), "`ops` is missing", 'add ops = ["..."] with aten names')
    rules: list[ExclusionRule | SupplyRule] = [*exclusions, *supplies]
    for rule in (rule for rule in rules if rule.keys):
        listed = rule.entry.spec.instead
        # Its kernels may be in another release, or with a generic entry in another vendor's table.
        is_shared = rule.entry.generic_only or rule.entry.spec.versions.ranges()
        is_idle = is_shared and not any(map(remedies.has_kernel, rule.keys))
        for index, remedy in enumerate(listed):
            fault = _unknown(remedy, draft)
            if not (fault or (is_idle and remedy.name == "normalise")):
                fault = _inapplicable(remedy, rule, remedies, draft)
            if remedy in listed[:index]:
                fault = f"`{remedy}` is listed twice", "delete one"
            if fault:
                yield rule.entry.problem(("instead", index), *fault)


def overridden(
    manifest: Manifest, inventory: Inventory, exclusions: Sequence[ExclusionRule]
) -> Iterator[Problem]:
    """Warns of each exclusion in the user's own files that overrides an inherited repair."""
    if own := [source for source in manifest.sources[1:] if not is_bundled(source)]:
        table = build_table(manifest, inventory, exclusions=exclusions)
        for found in (each for source in own for each in overrides.in_file(table, source)):
            names = one_line(", ".join(dict.fromkeys(map(family, found.keys))), 80)
            message = f"this excludes {names} with no `instead`: {found.effect}"
            yield found.rule.entry.problem(("ops",), message, found.advice, "warning")


def _unknown(remedy: Remedy, draft: Draft) -> _Error | None:
    tables = [source.data.get("aten-kernel") for source in draft.sources]
    declared = sorted({name for table in tables if isinstance(table, dict) for name in table})
    if not remedy.kernel or remedy.kernel in declared:
        return None
    suggestion = f"declare [aten-kernel.{remedy.kernel}]"
    if declared:
        suggestion += f", or {choose_from(remedy.kernel, declared)}"
    return f"no aten kernel is named `{remedy.kernel}`", suggestion


def _inapplicable(
    remedy: Remedy, rule: ExclusionRule | SupplyRule, remedies: Remedies, draft: Draft
) -> _Error | None:
    """Why a remedy can serve none of an entry's ops."""
    condition, names = rule.condition, one_line(", ".join(rule.entry.spec.ops), 80)
    cannot = f"`{remedy}` cannot apply"
    if remedy.name == "normalise" and not remedies.rows and is_bundled(rule.entry.source):
        return None  # the file also serves manifests that have a provider
    named = condition.get("dtypes") or condition.get("all-dtypes")
    if remedy.casts and named and named.isdisjoint(dict(remedy.casts)):
        return f"{cannot}: it casts no dtype that `when` names", "cast one that it names"
    envelopes = [k.spec.envelope for k in draft.aten_kernels if k.name == remedy.kernel]
    envelope, unfit = Condition.of(next(iter(envelopes), None)), None
    for key in rule.keys:
        if repair := remedies.repair(remedy, condition, key):
            if not envelope or not obstacle(envelope, remedies.inventory.arguments_of(repair.key)):
                return None
            unfit = (
                f"{repair.key} {obstacle(envelope, remedies.inventory.arguments_of(repair.key))}"
            )
    if unfit:
        return f"{cannot}: no call is inside its envelope, since {unfit}", "correct the envelope"
    if remedy.name == "normalise" and any(map(remedies.has_kernel, rule.keys)):
        return f"{cannot}: a normalised call still meets `{condition.toml}`", "use another remedy"
    why = {
        "normalise": f"FlagGems has no kernel for {names}",
        "decompose": f"torch has no decomposition of {names}",
        "kernel": f"its `ops` has no form of {names}",
        "cast": f"{names} takes no tensor or dtype",
    }
    return f"{cannot}: {why[remedy.name]}", "use another remedy"
