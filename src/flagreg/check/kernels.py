"""What is wrong with a manifest's kernels and workspaces, and with the files behind them."""

import ast
import math
from collections.abc import Iterator
from itertools import permutations

from flagreg import envelope
from flagreg.envelope import Bound, Holds, Layouts, Limit
from flagreg.errors import Problem
from flagreg.manifest.kernels import Kernel, Limits, Workspace
from flagreg.manifest.loading import Draft, shipped
from flagreg.manifest.models import Table
from flagreg.ops.applicability import obstacle
from flagreg.ops.interfaces import INTERFACES, Interface
from flagreg.provenance import audit, location
from flagreg.text import choose_from

_Fault = tuple[str, str]


def problems(draft: Draft) -> Iterator[Problem]:
    declared = sorted({name for s in draft.sources for name in _keys(s.get(("workspace",)))})
    for kernel in draft.kernels:
        yield from _kernel(kernel, declared)
    for workspace in draft.workspaces:
        yield from _workspace(workspace)
    used = [found.vendor for found in map(location.locate, draft.kernels) if found]
    nearby = [root for source in draft.sources for root in location.near(source.path)]
    # The bundled folder is near every bundled manifest, and concerns only those that use it.
    nearby = [root for root in nearby if root != shipped("vendor") and location.has_records(root)]
    for root in dict.fromkeys([*used, *nearby]):
        yield from audit.root(root)


def _keys(table: object) -> list[str]:
    return list(table) if isinstance(table, dict) else []


def _kernel(kernel: Table[Kernel], workspaces: list[str]) -> Iterator[Problem]:
    spec, interface = kernel.spec, INTERFACES[kernel.path[1]]
    if fault := _entry(kernel):
        yield kernel.problem(("entry",), *fault)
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


def _entry(kernel: Table[Kernel]) -> _Fault | None:
    if (found := location.locate(kernel)) is None:
        places = ", ".join(str(candidate.folder) for candidate in location.candidates(kernel))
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


def _limit(limit: Limit, interface: Interface) -> _Fault | None:
    rule = limit.rule
    for when in (limit.when, rule.when if isinstance(rule, Holds) else None):
        if when and (why := when.contradiction()):
            return f"this can never hold: {why}", "correct it"
        if when and (why := obstacle(when, interface.signature)):
            return f"this can never hold: {interface.key} {why}", "correct it"
    if isinstance(rule, Bound):
        for name in (rule.dim, rule.term):
            if isinstance(name, str) and name not in interface.dims:
                message = f"{interface.key} has no dimension `{name}`"
                return message, f"use one of: {', '.join(interface.dims)}"
        if rule.relation == "multiple_of" and rule.term == 0:
            return "only 0 is a multiple of 0", "give a positive number"
    if isinstance(rule, Layouts):
        orders = {
            name: set(map("".join, permutations(a))) for name, a in interface.operands.items()
        }
        usual = ", ".join(dict.fromkeys(map("".join, interface.operands.values())))
        for order in rule.orders:
            if not any(order in possible for possible in orders.values()):
                return f"`{order}` is no order of an operand's axes", f"rearrange one of: {usual}"
        for name, possible in orders.items():
            if possible.isdisjoint(rule.orders):
                return f"no layout fits `{name}`", f'add "{"".join(interface.operands[name])}"'
    return None


def _clash(limit: Limit, limits: list[Limit]) -> _Fault | None:
    """Bounds on one dimension that leave no size."""
    rule = limit.rule
    if not (isinstance(rule, Bound) and rule.relation in ("max", "equal")):
        return None
    rules = [other.rule for other in limits if other.when in (None, limit.when)]
    same = [r for r in rules if isinstance(r, Bound) and (r.of, r.dim) == (rule.of, rule.dim)]
    terms = [(r.relation, r.term) for r in same if isinstance(r.term, int)]
    lowest = max((term for relation, term in terms if relation in ("min", "equal")), default=0)
    step = math.lcm(*(term for relation, term in terms if relation == "multiple_of" and term))
    if isinstance(rule.term, int) and lowest + -lowest % step > rule.term:
        return f"these cannot all hold: {'; '.join(map(str, same))}", "change one of the bounds"
    return None


def _workspace(workspace: Table[Workspace]) -> Iterator[Problem]:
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
