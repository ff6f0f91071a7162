"""Prints a rule table, as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from flagreg.cli import render_kernels, render_repairs, render_upkeep
from flagreg.manifest.entries import Justified
from flagreg.manifest.models import Entry
from flagreg.manifest.patches import PatchEntry
from flagreg.rules import composites, ordinary, precautions
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import Route, RuleTable
from flagreg.text import inert, one_line, paragraph, possessive, table

PLAN_FORMAT = 1


def _rationale(entry: Entry[Justified]) -> dict[str, Any]:
    spec = entry.spec
    return {
        "id": spec.id,
        "origin": entry.origin,
        "reason": spec.reason,
        "evidence": spec.evidence and spec.evidence.model_dump(mode="json"),
        **render_upkeep.fields(spec),
    }


def plan_data(plan: RuleTable) -> dict[str, Any]:
    def exclusion(rule: ExclusionRule) -> dict[str, Any]:
        when = str(rule.condition) or None
        spec = rule.entry.spec
        instead = [remedy.data() for remedy in spec.instead]
        about = "chip" if rule.entry.is_about_chip else "kernel"
        own = {"about": about, "symptom": spec.symptom, "when": when, "instead": instead}
        return _rationale(rule.entry) | own

    lock = plan.manifest.lock
    routes = {
        key: {
            "status": route.status,
            "runs_on": ordinary.place(plan, route),
            "envelope": route.envelope
            and route.envelope.tested.model_dump(mode="json") | {"origin": route.envelope.origin},
            "kernel": route.row.kernel,
            "vendor": route.row.vendor,
            "exclusions": list(map(exclusion, route.exclusions)),
            "skipped": route.skipped,
            "reaches": [leak.reaches for leak in route.leaks],
            "vendored": [kernel.label for kernel in route.vendored],
            "repairs": render_repairs.data(route),
            "unreviewed": key in plan.unreviewed,
        }
        for key, route in plan.routes.items()
    }
    return {
        "format": PLAN_FORMAT,
        "manifest": plan.manifest.name,
        "versions": plan.inventory.versions,
        "counts": plan.counts(),
        "patches": [
            {"name": e.spec.name, "phase": e.spec.phase} | _rationale(e) for e in plan.patches
        ],
        "dormant": plan.dormant,
        **render_kernels.data(plan.manifest),
        "routes": routes,
        "repairs": plan.manifest.provider.repairs,
        "lock": lock and list(dict.fromkeys(release.version for release in lock.releases)),
        "supplied": {k: render_repairs.data(r) for k, r in plan.other_routes.items() if r.repairs},
        **render_upkeep.data(plan),
    }


def _leaks(route: Route) -> Iterator[str]:
    for leak in route.leaks:
        yield (
            f"warning: {route.key} is registered, and reaches the kernel of {leak.reaches} by a "
            f"direct Python call, so `{leak.exclusion.label}` does not stop it"
        )


def _detail(route: Route) -> str:
    if route.status == "excluded":
        return ", ".join(render_repairs.label(rule) for rule in route.exclusions)
    unless = [f"unless {r.condition} ({render_repairs.label(r)})" for r in route.exclusions]
    return route.skipped or "; ".join(["vendor" if route.row.vendor else "generic", *unless])


def _place(plan: RuleTable, route: Route) -> str:
    return ordinary.NAMES[ordinary.place(plan, route)] if route.key in plan.inventory.aten else "-"


def plan_text(plan: RuleTable) -> str:
    manifest, counts = plan.manifest, plan.counts()
    places = (f"{ordinary.NAMES[at]} {n}" for at, n in ordinary.counts(plan).items() if n)
    rows = [
        (key, _place(plan, route), route.status, _detail(route))
        for key, route in plan.routes.items()
    ]
    lines = [f"Where ordinary calls run, by op: {', '.join(places)}", ""]
    lines += [table([("op", "runs on", "status", "kernel, or why not"), *rows]), ""]
    notes = [f"patch {e.label} ({e.spec.phase}): {e.spec.reason}" for e in plan.patches]
    notes += render_upkeep.summary(plan)
    notes += render_kernels.summary(manifest)
    notes += render_repairs.summary(plan)
    if plan.dormant:
        notes.append(f"dormant, since this FlagGems has no kernel: {', '.join(plan.dormant)}")
    notes += [leak for route in plan.routes.values() for leak in _leaks(route)]
    if plan.unreviewed:
        notes.append(precautions.notice(manifest, len(plan.unreviewed)))
    if manifest.provider.existing_kernels == "keep":
        notes.append("Activation also skips any op for which the host backend has its own kernel.")
    versions = ", ".join(f"{name} {version}" for name, version in plan.inventory.versions.items())
    notes.append(
        f"{manifest.name} ({versions}): {counts['registered']} registered "
        f"({counts['vendor']} vendor overrides, {counts['generic']} generic; "
        f"{counts['conditional']} conditional), {counts['excluded']} excluded, "
        f"{counts['skipped']} skipped"
    )
    return inert("\n".join([*lines, *map(one_line, notes)]))


def _exclusion(plan: RuleTable, rule: ExclusionRule, verb: str) -> Iterator[str]:
    entry, spec = rule.entry, rule.entry.spec
    name = f"`{spec.id}` at {entry.origin}" if spec.id else entry.origin
    yield f"{verb} {name}" + (f" when {rule.condition}" if rule.condition else "")
    yield f"  reason: {spec.reason}"
    if spec.instead:
        yield f"  instead: {', '.join(map(str, spec.instead))}"
    if entry.is_about_chip:
        yield "  about: the chip, so `torch.compile` generates no kernel for it either"
    if spec.symptom:
        yield f"  symptom: {spec.symptom}"
    yield from render_upkeep.details(plan, entry)
    yield f"  evidence: {spec.evidence or 'none'}"


def _route(plan: RuleTable, route: Route) -> Iterator[str]:
    provider, kind = plan.manifest.provider.title, "vendor" if route.row.vendor else "generic"
    for kernel in route.vendored:
        yield from render_kernels.route(kernel)
    if route.routed:
        yield f"runs {possessive(provider)} {kind} {route.row.kernel}"
    elif route.is_repaired:
        yield f"is repaired, or else keeps the kernel that it had before {provider}"
    else:
        yield f"keeps the kernel that it had before {provider}"
    if route.envelope:
        yield from route.envelope.describe()
    if route.skipped:
        yield route.skipped
    if route.key in plan.unreviewed:
        yield "unreviewed: its kernel is new or changed since the lock; see `verify --unreviewed`"
    for rule in route.diversions:
        if rule in plan.implied:
            continue
        if isinstance(rule, ExclusionRule) and rule in route.exclusions:
            yield from _exclusion(plan, rule, "diverted by" if route.routed else "excluded by")
            if rule in route.precautions:
                yield "  it is about the generic kernel, and holds until the vendor's is reviewed"
        elif isinstance(rule.entry, Entry) and isinstance(rule.entry.spec, PatchEntry):
            lines = [rule.why, *render_upkeep.details(plan, rule.entry)]
            yield from lines * (route.routed or route.is_repaired)
    yield from render_repairs.explanation(plan, route)
    yield from render_upkeep.not_applied(plan, [route.key])
    yield from _leaks(route)


def _parts(plan: RuleTable, keys: list[str], when: str) -> Iterator[str]:
    """Says which of the provider's kernels the calls of composite ops go on to."""
    parts = composites.of_keys(keys, plan.inventory, plan.manifest.provider.backend)
    if parts.keys:
        yield f"{when}PyTorch turns its calls into other ops. These have a FlagGems kernel:"
        for route in (plan.routes[key] for key in parts.keys):
            labels = ", ".join(rule.entry.label for rule in route.exclusions)
            yield f"  {route.key}: {route.status}" + f" ({labels})" * bool(labels)
    elif parts.is_unknown:
        yield f"{when}PyTorch turns its calls into ops that are not known"


def _block(lines: list[str]) -> str:
    body = [paragraph(line, 4 if line.startswith(" ") else 2) for line in lines[1:]]
    return "\n".join([paragraph(lines[0]), *body])


def explanation(plan: RuleTable, name: str, keys: list[str]) -> str:
    """Explains each overload, and groups those that are alike. Empty for an unknown name."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for key in keys:
        if route := plan.routes.get(key):
            groups.setdefault((route.status, *_route(plan, route)), []).append(key)
        elif (route := plan.other_routes.get(key)) and (route.is_repaired or route.vendored):
            body = ["no FlagGems kernel"]
            for kernel in route.vendored:
                body += render_kernels.route(kernel, with_envelope=True)
            body += render_repairs.explanation(plan, route)
            body += render_upkeep.not_applied(plan, [key])
            groups.setdefault(tuple(body), []).append(key)
    explained = {key for alike in groups.values() for key in alike}
    if rest := [key for key in keys if key not in explained]:
        body = ["no FlagGems kernel", "keeps the kernel that it has, which may call other ops"]
        body += _parts(plan, rest, "")
        for rule in () if groups else plan.exclusions:
            if not set(rule.keys).isdisjoint(keys):
                body += _exclusion(plan, rule, "dormant: a future kernel would be excluded by")
        is_said = any(key in plan.routes for key in explained)
        body += () if is_said else render_upkeep.not_applied(plan, rest)
        others = set(plan.inventory.implemented_by(name, plan.manifest.provider.backend))
        if others := others.difference(keys):
            body.append(f"FlagGems' function `{name}` serves {', '.join(sorted(others))}")
        groups[tuple(body)] = rest

    blocks = []
    for (status, *body), alike in groups.items():
        if alike[0] in plan.routes:
            body += _parts(plan, alike, "where no kernel takes them whole, ")
        blocks.append([f"{', '.join(alike)}: {status}", *body])
    return "\n\n".join(map(_block, [*blocks, *render_kernels.explanations(plan.manifest, name)]))
