"""Checks a manifest against the op inventory, and reports all of its problems at once."""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flagreg.errors import ManifestError, Problem
from flagreg.manifest import loading
from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.models import VENDORS, Declaration, Device, Entry, Manifest
from flagreg.manifest.patches import DeviceName, FlushBuffer, PatchEntry, UnpinDevice
from flagreg.manifest.runtime import TORCH_DEVICES
from flagreg.manifest.versions import satisfiable
from flagreg.rules import installed
from flagreg.rules import inventory as inventories
from flagreg.rules.check import drops, exclusions, ineffective, kernels, repairs, upkeep
from flagreg.rules.inventory import Inventory
from flagreg.rules.repairs import overloads
from flagreg.rules.rule import ExclusionRule, for_exclusion
from flagreg.rules.table import RuleTable, build_table
from flagreg.text import closest, one_line

_PLACEHOLDER = re.compile(
    r"(todo|tbd|fixme|xxx+|wip)\b.*|n a|na|none|null|unknown|placeholder|lorem ipsum.*"
    r"|(no |your |some )?reason( goes)?( here)?|because|x|foo|asdf|bug|broken|fix( me| later)?|"
)
NO_REASON = "No reason was recorded."
"""How `flagreg import` starts the reason of entries that came with none."""


@dataclass(frozen=True)
class Checked:
    """A manifest that has no errors, the inventory that it was checked against, and any remarks."""

    manifest: Manifest
    inventory: Inventory
    problems: tuple[Problem, ...]
    exclusions: tuple[ExclusionRule, ...]

    @cached_property
    def table(self) -> RuleTable:
        return build_table(self.manifest, self.inventory, exclusions=self.exclusions)


def check(
    reference: loading.Reference,
    inventory_path: Path | None = None,
    *,
    today: datetime.date | None = None,
) -> Checked:
    """Load and check a manifest. If it has errors, `ManifestError` lists every problem.

    With `today` it adds the warnings that are for its maintainers, and not for running programs.
    """
    draft = loading.draft(reference)
    problems = [*draft.problems, *draft.differences()]
    provider = draft.provider
    try:
        inventory = inventories.load(inventory_path or draft.inventory())
    except ManifestError as error:
        raise ManifestError([*problems, *error.problems]) from None
    backend = provider.backend if provider else next(iter(inventory.tables))

    excluded = tuple(for_exclusion(entry, inventory) for entry in draft.kept(Exclusion))
    # An overlay that drops some ops cannot make its parent's entry invalid.
    written = [rule.as_written for rule in excluded]
    versions = installed.versions_for(draft.kept(Justified), inventory.versions)
    problems += draft.warnings
    problems += _rationale(draft)
    problems += exclusions.names(written, inventory, backend)
    problems += drops.problems(draft, inventory, backend)
    barring = draft.lock if provider and provider.unreviewed != "register" else None
    in_force = [rule for rule in excluded if not rule.entry.spec.versions.mismatch(versions)]
    are_repaired = bool(provider and draft.device and provider.is_repairing(draft.device))
    takers = [k for k in draft.aten_kernels if are_repaired and k.spec.differentiable]
    taken = {key for kernel in takers for op in kernel.spec.ops for key in inventory.resolve(op)}
    served = overloads(draft.aten_kernels, inventory)
    problems += ineffective.problems(in_force, inventory, backend, barring, taken, served)
    problems += exclusions.near_misses(excluded, inventory, backend)
    problems += exclusions.out_forms(excluded, inventory, backend)
    whole = [rule for rule in excluded if rule.entry not in draft.partial]
    problems += exclusions.shadows(whole, are_repaired=are_repaired)
    problems += repairs.problems(draft, written, inventory, backend)
    problems += _sections(draft, inventory)
    problems += kernels.problems(draft)
    problems += upkeep.problems(draft, versions, today) if today else ()

    is_valid = all(problem.severity != "error" for problem in problems)
    if is_valid and today:
        problems += repairs.overridden(draft.manifest(), inventory, excluded)

    order = {source.path: number for number, source in enumerate(draft.sources)}
    problems.sort(key=lambda problem: (order.get(problem.path, -1), problem.line or 0))
    if not is_valid:
        raise ManifestError(problems)
    return Checked(draft.manifest(), inventory, tuple(problems), excluded)


def is_placeholder(reason: str) -> bool:
    words = re.findall(r"[^\W_]+", reason[:200].lower())
    return _PLACEHOLDER.fullmatch(" ".join(words)) is not None


def _reason(
    reason: str | None, owner: Entry[Any] | Declaration[Any], *at: str
) -> Iterator[Problem]:
    if reason is None:
        return
    if is_placeholder(reason):
        message = "the reason is a placeholder" if reason.strip() else "the reason is empty"
        suggestion = "say what goes wrong, and for which calls"
        if isinstance(owner, Declaration):
            suggestion = "say why it is here"
        yield owner.problem((*at, "reason"), message, suggestion)


def _rationale(draft: loading.Draft) -> Iterator[Problem]:
    for entry in draft.entries:
        yield from _reason(entry.spec.reason, entry)
        ranges = entry.spec.versions.ranges() if isinstance(entry.spec, Justified) else {}
        for package, wanted in ranges.items():
            if not satisfiable(package, wanted):
                message = f"this range can never hold: no version of {package} is {wanted}"
                suggestion = (
                    "leave out the part after +" if "+" in wanted else "a comma means `and`"
                )
                yield entry.problem(("versions", package), message, suggestion)
    for entry in draft.kept(Exclusion):
        if entry.spec.reason.startswith(NO_REASON):
            message = f"no reason was recorded for {one_line(', '.join(entry.spec.ops), 80)}"
            suggestion = "write what goes wrong, or see whether `flagreg verify` still finds it"
            yield entry.problem(("reason",), message, suggestion, "warning")
    tables: list[Declaration[Any]] = [*draft.workspaces, *draft.aten_kernels]
    for table in tables:
        yield from _reason(table.spec.reason, table)
    for kernel in draft.kernels:
        yield from _reason(kernel.spec.reason, kernel)
        if route := kernel.spec.route:
            yield from _reason(route.reason, kernel, "route")


def _sections(draft: loading.Draft, inventory: Inventory) -> Iterator[Problem]:
    """Finds patches and sections that do not fit together."""
    device, provider = draft.device, draft.provider
    if provider and provider.vendor not in VENDORS:
        if match := closest(provider.vendor, VENDORS):
            yield draft.setter("provider", "vendor").problem(
                ("provider", "vendor"),
                f"FlagGems has no vendor `{provider.vendor}`, so it gets the generic kernels",
                f"did you mean `{match}`?",
                "warning",
            )
    elif provider and provider.backend not in inventory.tables:
        yield draft.setter("provider", "vendor").problem(
            ("provider", "vendor"),
            f"the inventory has no table for `{provider.backend}`, so plans show generic kernels",
            "write one with `flagreg inventory`, and name it in provider.inventory",
            "warning",
        )
    if device is None:
        return
    yield from _runtime(draft, device)
    if device.arch and device.dispatch_key != "CUDA" and not device.runtime:
        yield draft.setter("device", "arch").problem(
            ("device", "arch"),
            "`arch` can only be detected on a CUDA or ROCm device",
            "delete it; provider.arch selects FlagGems' kernels",
        )
    for entry in draft.kept(PatchEntry):
        spec = entry.spec
        targets = isinstance(spec, FlushBuffer | UnpinDevice) or (
            isinstance(spec, DeviceName) and (spec.driver or spec.constants)
        )
        if targets and not device.plugins:
            message = f"`{spec.name}` patches the Triton plugin, and [device] names none"
            yield entry.problem(("name",), message, "add `plugins` to [device]")
        if isinstance(spec, DeviceName) and device.vendor_name is None:
            message = "`device-name` has no name to replace"
            yield entry.problem(("name",), message, "add `vendor-name` to [device]")


def _runtime(draft: loading.Draft, device: Device) -> Iterator[Problem]:
    def problem(key: str, message: str, suggestion: str) -> Problem:
        return draft.setter("device", key).problem(("device", key), message, suggestion)

    if device.runtime is None:
        return
    if device.dispatch_key != "PrivateUse1":
        message = "a device from `runtime` is PrivateUse1"
        yield problem("dispatch-key", message, 'write dispatch-key = "PrivateUse1"')
    if device.host:
        yield problem("host", "`host` and `runtime` would each make the device", "delete one")
    if device.name in TORCH_DEVICES:
        yield problem(
            "name", f"PyTorch has a device `{device.name}` already", "choose another name"
        )
    elif not re.fullmatch("[a-zA-Z_]+", device.name):
        message = f"`torch.device` cannot read the name `{device.name}`"
        yield problem("name", message, "use only letters and _")
