"""A manifest's vendored kernels and workspaces, as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from flagreg.aten.interfaces import INTERFACES
from flagreg.errors import ManifestError
from flagreg.manifest.kernels import Kernel, Workspace
from flagreg.manifest.models import Declaration, Manifest
from flagreg.provenance import location, record
from flagreg.rules import envelope

_SCOPES = {
    "stream": "eager launches share one set of buffers for each device and stream",
    "launch": "each eager launch gets new buffers",
}
_POLICIES = {
    "per-graph": "a captured launch gets initialised buffers of its own, freed with the graph",
    "keep-alive": "a captured launch gets buffers of its own, which are never freed",
}


def _limits(kernel: Declaration[Kernel]) -> list[str]:
    return list(map(str, envelope.of_kernel(kernel)))


def data(manifest: Manifest) -> dict[str, Any]:
    def kernel(table: Declaration[Kernel]) -> dict[str, Any]:
        spec, route = table.spec, table.spec.route
        return {
            "entry": spec.entry,
            "opt-in": spec.opt_in,
            "reason": spec.reason,
            "envelope": _limits(table),
            "route": route
            and {
                "ops": route.ops,
                "within": list(map(str, envelope.limits(route.within))),
                "reason": route.reason,
            },
        }

    return {
        "kernels": {table.label: kernel(table) for table in manifest.kernels},
        "workspaces": {t.name: t.spec.model_dump(by_alias=True) for t in manifest.workspaces},
    }


def summary(manifest: Manifest) -> Iterator[str]:
    for kernel in manifest.kernels:
        ops = kernel.spec.route.ops if kernel.spec.route else ()
        routed = f"; some {' and '.join(ops)} calls are routed to it" if ops else ""
        yield f"kernel {kernel.label}: {_status(kernel)}{routed}"
    for workspace in manifest.workspaces:
        yield f"workspace {workspace.name}: {', '.join(workspace.spec.buffers)}"


def route(kernel: Declaration[Kernel], *, with_envelope: bool = False) -> Iterator[str]:
    if (spec := kernel.spec.route) and spec.ops:
        origin = kernel.origin(("route",))
        yield f"{' and '.join(spec.ops)} calls inside its envelope go to {kernel.label} ({origin})"
        own = envelope.of_route(kernel) if with_envelope else envelope.limits(spec.within)
        yield from (f"  only if {limit}" for limit in (*kernel.interface.route_limits, *own))
        yield f"  reason: {spec.reason}"


def explanations(manifest: Manifest, name: str) -> Iterator[list[str]]:
    """A heading and its lines, for each kernel or workspace that goes by `name`."""
    kernels = [k for k in manifest.kernels if name in (k.label, *k.path[1:])]
    if name in INTERFACES:
        first = [k.name for k in kernels if not k.spec.opt_in]
        yield [f"flagreg.{name}: by default, {', or else '.join([*first, 'torch'])}"]
    yield from ([*_kernel(kernel)] for kernel in kernels)
    wanted = {name, *(used for kernel in kernels for used in kernel.spec.workspaces)}
    yield from ([*_workspace(table)] for table in manifest.workspaces if table.name in wanted)


def _status(kernel: Declaration[Kernel]) -> str:
    return f'opt-in, with backend="{kernel.name}"' if kernel.spec.opt_in else "chosen by default"


def _kernel(kernel: Declaration[Kernel]) -> Iterator[str]:
    yield f"{kernel.label}: {_status(kernel)}"
    yield f"runs {kernel.spec.entry}, declared at {kernel.origin(('entry',))}"
    if kernel.spec.backward:
        yield f"its backward is {kernel.spec.backward}"
    if kernel.spec.envelope.kv_lengths:
        yield "it takes kv_lengths"
    if kernel.spec.reason:
        yield f"reason: {kernel.spec.reason}"
    if found := location.locate(kernel):
        try:
            recorded, _ = record.read(found.folder)
        except ManifestError:
            yield "origin: not recorded"
        else:
            yield f"origin ({recorded.licence}): {recorded.origin}"
            yield from (f"local change: {change.reason}" for change in recorded.change)
    yield "takes a call only if:"
    yield from (f"  {limit}" for limit in _limits(kernel))
    yield from route(kernel)


def _workspace(workspace: Declaration[Workspace]) -> Iterator[str]:
    spec = workspace.spec
    yield f"workspace {workspace.name}, declared at {workspace.origin()}"
    for name, buffer in spec.buffers.items():
        start = "scratch" if buffer.initial is None else f"starting at {buffer.initial}"
        yield f"{name}: {buffer.size:,} {buffer.dtype}, {start}"
    yield _SCOPES[spec.scope]
    if capture := spec.capture:
        yield f"{_POLICIES[capture.policy]}; at most {capture.max_bytes:,} bytes on a device"
    if spec.reason:
        yield f"reason: {spec.reason}"
