"""A plan as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from flagreg.cli import render_kernels
from flagreg.manifest.entries import Exclusion, Justified
from flagreg.manifest.models import Entry
from flagreg.manifest.patches import CpuArithmetic
from flagreg.plan import Plan, Route, covered_keys
from flagreg.text import inert, one_line, table, wrap

PLAN_FORMAT = 1


def _rationale(entry: Entry[Justified]) -> dict[str, Any]:
    spec = entry.spec
    return {
        "id": spec.id,
        "origin": entry.origin,
        "reason": spec.reason,
        "evidence": spec.evidence and spec.evidence.model_dump(mode="json"),
    }


def plan_data(plan: Plan) -> dict[str, Any]:
    def exclusion(entry: Entry[Exclusion]) -> dict[str, Any]:
        spec = entry.spec
        return _rationale(entry) | {"symptom": spec.symptom, "when": spec.when and str(spec.when)}

    routes = {
        key: {
            "status": route.status,
            "kernel": route.row.kernel,
            "vendor": route.row.vendor,
            "exclusions": list(map(exclusion, route.exclusions)),
            "skipped": route.skipped,
            "reaches": [leak.reaches for leak in route.leaks],
            "vendored": [kernel.label for kernel in plan.vendored.get(key, ())],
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
        "dormant": list(plan.dormant),
        **render_kernels.data(plan.manifest),
        "routes": routes,
    }


def _leaks(route: Route) -> Iterator[str]:
    for leak in route.leaks:
        yield (
            f"warning: {route.key} is registered, and reaches the kernel of {leak.reaches} by a "
            f"direct Python call, so `{leak.exclusion.label}` does not stop it"
        )


def _detail(route: Route) -> str:
    if route.status == "excluded":
        return ", ".join(entry.label for entry in route.exclusions)
    unless = [f"unless {entry.spec.when} ({entry.label})" for entry in route.exclusions]
    return route.skipped or "; ".join(["vendor" if route.row.vendor else "generic", *unless])


def plan_text(plan: Plan) -> str:
    manifest, counts = plan.manifest, plan.counts()
    rows = [(key, route.status, _detail(route)) for key, route in plan.routes.items()]
    lines = [table([("op", "status", "kernel, or why not"), *rows]), ""]
    notes = [f"patch {e.label} ({e.spec.phase}): {e.spec.reason}" for e in plan.patches]
    notes += [f"lapsed {entry.label}: {why}" for entry, why in plan.lapsed]
    notes += [f"dropped {entry.label}: {drop.spec.reason}" for entry, drop in manifest.dropped]
    notes += render_kernels.summary(manifest)
    if plan.dormant:
        notes.append(f"dormant, since this FlagGems has no kernel: {', '.join(plan.dormant)}")
    notes += [leak for route in plan.routes.values() for leak in _leaks(route)]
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


def _entry(entry: Entry[Exclusion], verb: str) -> Iterator[str]:
    spec = entry.spec
    name = f"`{spec.id}` at {entry.origin}" if spec.id else entry.origin
    yield f"{verb} {name}" + (f" when {spec.when}" if spec.when else "")
    yield f"  reason: {spec.reason}"
    if spec.symptom:
        yield f"  symptom: {spec.symptom}"
    if ranges := spec.versions.ranges():
        yield f"  versions: {', '.join(f'{name} {wanted}' for name, wanted in ranges.items())}"
    yield f"  evidence: {spec.evidence or 'none'}"


def _route(plan: Plan, route: Route) -> Iterator[str]:
    def covers(entry: Entry[Justified]) -> bool:
        spec = entry.spec
        if not isinstance(spec, Exclusion):
            return False
        return any(route.key in covered_keys(name, spec, plan.inventory) for name in spec.ops)

    for kernel in plan.vendored.get(route.key, ()):
        yield from render_kernels.route(kernel)
    if route.routed:
        yield f"runs FlagGems' {'vendor' if route.row.vendor else 'generic'} {route.row.kernel}"
    else:
        yield "keeps the kernel that it had before FlagGems"
    if route.skipped:
        yield route.skipped
    for entry in route.exclusions:
        yield from _entry(entry, "diverted by" if route.routed else "excluded by")
    for patch in plan.patches if route.routed else ():
        if isinstance(patch.spec, CpuArithmetic):
            yield f"patch `{patch.label}` sends {' or '.join(patch.spec.dtypes)} data to the CPU"
    for lapsed, why in plan.lapsed:
        if covers(lapsed):
            yield f"`{lapsed.label}` does not apply: it {why}"
    for dropped, drop in plan.manifest.dropped:
        if covers(dropped):
            yield f"`{dropped.label}` is dropped at {drop.origin}: {drop.spec.reason}"
    yield from _leaks(route)


def _wrap(line: str, indent: str) -> str:
    return wrap(one_line(line), indent, indent + "    ")


def _block(lines: list[str]) -> str:
    body = [_wrap(line, "    " if line.startswith(" ") else "  ") for line in lines[1:]]
    return "\n".join([_wrap(lines[0], ""), *body])


def explanation(plan: Plan, name: str, keys: list[str]) -> str:
    """Overloads that have the same explanation share it. It is empty for an unknown name."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for key in keys:
        if route := plan.routes.get(key):
            groups.setdefault((route.status, *_route(plan, route)), []).append(key)
    if rest := [key for key in keys if key not in plan.routes]:
        body = ["no FlagGems kernel", "keeps the kernel that it has, which may call other ops"]
        for entry in () if groups else plan.manifest.exclusions:
            if any(set(plan.inventory.resolve(op)) & set(keys) for op in entry.spec.ops):
                body += _entry(entry, "dormant: a future kernel would be excluded by")
        others = set(plan.inventory.implemented_by(name, plan.manifest.provider.backend))
        if others := others.difference(keys):
            body.append(f"FlagGems' function `{name}` serves {', '.join(sorted(others))}")
        groups[tuple(body)] = rest

    blocks = [[f"{', '.join(keys)}: {status}", *body] for (status, *body), keys in groups.items()]
    return "\n\n".join(map(_block, [*blocks, *render_kernels.explanations(plan.manifest, name)]))
