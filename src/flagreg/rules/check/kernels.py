"""Finds what is wrong with a manifest's kernels and workspaces, and with their files."""

import ast
import math
from collections.abc import Iterator
from itertools import permutations

from flagreg.aten.interfaces import ATTENTION, Interface
from flagreg.errors import Problem
from flagreg.manifest.kernels import Kernel, Limits, Workspace
from flagreg.manifest.loading import Draft, shipped
from flagreg.manifest.models import Declaration
from flagreg.manifest.repairs import AtenKernel
from flagreg.provenance import audit, location
from flagreg.rules import envelope
from flagreg.rules.applicability import contradiction, obstacle
from flagreg.rules.conditions import ALWAYS, Condition
from flagreg.rules.envelope import Bound, Layouts, Limit
from flagreg.text import choose_from

_Error = tuple[str, str]


def problems(draft: Draft) -> Iterator[Problem]:
    declared = sorted({name for s in draft.sources for name in _keys(s.get(("workspace",)))})
    for kernel in draft.kernels:
        yield from _kernel(kernel, declared)
    for aten_kernel in draft.aten_kernels:
        if fault := _entry(aten_kernel):
            yield aten_kernel.problem(("entry",), *fault)
    for workspace in draft.workspaces:
        yield from _workspace(workspace)
    located = [*map(location.locate, draft.kernels), *map(location.locate, draft.aten_kernels)]
    located += [location.locate(k, "backward") for k in draft.kernels if k.spec.backward]
    used = [found.vendor for found in located if found]
    nearby = [root for source in draft.sources for root in location.near(source.path)]
    # The bundled folder is near every bundled manifest, and concerns only those that use it.
    nearby = [root for root in nearby if root != shipped("vendor") and location.has_records(root)]
    for root in dict.fromkeys([*used, *nearby]):
        yield from audit.root(root)


def _keys(table: object) -> list[str]:
    return list(table) if isinstance(table, dict) else []


def _kernel(kernel: Declaration[Kernel], workspaces: list[str]) -> Iterator[Problem]:
    spec, interface = kernel.spec, kernel.interface
    if fault := _entry(kernel):
        yield kernel.problem(("entry",), *fault)
    if spec.backward and (fault := _entry(kernel, "backward")):
        yield kernel.problem(("backward",), *fault)
    for at, value in (
        (("backward",), spec.backward),
        (("envelope", "kv-lengths"), spec.envelope.kv_lengths),
    ):
        if value and interface is not ATTENTION:
            yield kernel.problem(
                at, f"only a kernel for attention can have `{at[-1]}`", "delete it"
            )
    for index, name in enumerate(spec.workspaces):
        if name not in workspaces:
            message = f"no workspace is named `{name}`"
            yield kernel.problem(("workspaces", index), message, f"declare [workspace.{name}]")
    tables: dict[tuple[str, ...], Limits] = {("envelope",): spec.envelope}
    if spec.route:
        tables["route", "within"] = spec.route.within
        for index, name in enumerate(spec.route.ops):
            if name not in interface.routes:
                message = f"`{name}` cannot be routed to a kernel for {interface.key}"
                known = list(interface.routes)
                suggestion = choose_from(name, known) if known else "delete the route"
                yield kernel.problem(("route", "ops", index), message, suggestion)
    for place, table in tables.items():
        limits = envelope.limits(table)
        found = [(limit.at, _limit(limit, interface)) for limit in limits]
        # A clash belongs to the last file that bounds the dimension, on either side.
        found += [(x.at[:-1] if x.at[-1] == "max" else x.at, _clash(x, limits)) for x in limits]
        yield from dict.fromkeys(kernel.problem((*place, *at), *f) for at, f in found if f)


def _entry(kernel: Declaration[Kernel | AtenKernel], key: str = "entry") -> _Error | None:
    if (found := location.locate(kernel, key)) is None:
        places = ", ".join(str(candidate.folder) for candidate in location.candidates(kernel, key))
        return "no vendor/ has this entry's folder", f"put it at one of: {places}"
    if not found.file.is_file():
        return f"there is no {found.file}", "correct the module's name"
    if not found.file.resolve().is_relative_to(found.vendor.resolve()):
        return f"{found.file} leads out of vendor/", "replace the link with a copy"
    try:
        tree = ast.parse(found.file.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        return f"cannot read {found.file}: {error}", "correct that file"
    # Definitions, assignments and imports, in any branch. A star import may bring in anything.
    names = {
        getattr(node, key, None) for node in ast.walk(tree) for key in ("name", "asname", "id")
    }
    if names.isdisjoint({found.function, "*"}):
        return f"{found.file} has no `{found.function}`", "correct the function's name"
    return None


def _limit(limit: Limit, interface: Interface) -> _Error | None:
    clause = limit.clause
    for condition in (ALWAYS if limit.when == envelope.TRAINING else limit.when, Condition(clause)):
        if why := contradiction(condition):
            return f"this can never hold: {why}", "correct it"
        if why := obstacle(condition, interface.arguments):
            return f"this can never hold: {interface.key} {why}", "correct it"
    if isinstance(clause, Bound):
        for name in (clause.name, clause.value):
            if isinstance(name, str) and name not in interface.dims:
                message = f"{interface.key} has no dimension `{name}`"
                return message, f"use one of: {', '.join(interface.dims)}"
        if clause.relation == "multiple_of" and clause.value == 0:
            return "only 0 is a multiple of 0", "give a positive number"
    if isinstance(clause, Layouts):
        orders = {
            name: set(map("".join, permutations(a))) for name, a in interface.operands.items()
        }
        usual = ", ".join(dict.fromkeys(map("".join, interface.operands.values())))
        for order in clause.written:
            if not any(order in possible for possible in orders.values()):
                return f"`{order}` is no order of an operand's axes", f"rearrange one of: {usual}"
        for name, possible in orders.items():
            if possible.isdisjoint(clause.written):
                return f"no layout fits `{name}`", f'add "{"".join(interface.operands[name])}"'
    return None


def _clash(limit: Limit, limits: list[Limit]) -> _Error | None:
    """Finds bounds on one dimension that leave no size."""
    bound = limit.clause
    if not (isinstance(bound, Bound) and bound.relation in ("max", "equal")):
        return None
    if limit.when == envelope.TRAINING:  # the kernel still takes the calls that need no gradient
        return None
    clauses = [other.clause for other in limits if other.when in (ALWAYS, limit.when)]
    same = [c for c in clauses if isinstance(c, Bound) and c.key == bound.key]
    terms = [(c.relation, c.value) for c in same if isinstance(c.value, int)]
    lowest = max((term for relation, term in terms if relation in ("min", "equal")), default=0)
    step = math.lcm(*(term for relation, term in terms if relation == "multiple_of" and term))
    if isinstance(bound.value, int) and lowest + -lowest % step > bound.value:
        return f"these cannot all hold: {'; '.join(map(str, same))}", "change one of the bounds"
    return None


def _workspace(workspace: Declaration[Workspace]) -> Iterator[Problem]:
    spec = workspace.spec
    needed = sum(buffer.nbytes for buffer in spec.buffers.values())
    if spec.capture is None:
        for name in (name for name, buffer in spec.buffers.items() if buffer.initial is not None):
            yield workspace.problem(
                ("buffers", name, "initial"),
                f"`{name}` has an initial value and no capture policy, so a graph would not set it",
                f'add capture = {{ policy = "per-graph", max-bytes = {256 * needed} }}',
            )
    elif spec.capture.max_bytes < needed:
        message = f"one captured launch needs {needed:,} bytes, which is more than this"
        yield workspace.problem(("capture", "max-bytes"), message, "raise the limit")
