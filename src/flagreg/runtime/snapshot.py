"""Takes an inventory of this process."""

import importlib.metadata
import sys
from typing import Any

from flagreg.ops.inventory import Inventory, Row
from flagreg.runtime import dispatcher, gems
from flagreg.runtime.callgraph import CallGraph


def version(package: str) -> str:
    if found := getattr(sys.modules.get(package), "__version__", None):
        return str(found)
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return "unknown"


def versions() -> dict[str, str]:
    """Versions without their local part, so that builds of one release give one inventory."""
    return {name: version(name).partition("+")[0] for name in ("flag_gems", "torch", "triton")}


def _name(function: Any) -> str:
    return f"{function.__module__}:{function.__name__}"


def take(backend: str, rows: dict[str, gems.LiveRow], graph: CallGraph | None = None) -> Inventory:
    """With a `graph`, it also records the calls between rows."""
    functions = {row.function for row in rows.values()}
    functions |= {generic for generic, own in gems.overridden().items() if own in functions}

    def describe(row: gems.LiveRow) -> Row:
        reached = functions.intersection(graph.reachable(row.function)) if graph else set()
        return Row(
            kernel=_name(row.function),
            vendor=gems.is_vendors(row.function),
            unused=row.unused,
            extra_keys=row.extra_keys,
            calls=tuple(sorted(map(_name, reached - {row.function}))),
        )

    table = {key: describe(row) for key, row in sorted(rows.items())}
    return Inventory(versions=versions(), aten=dispatcher.schemas(), tables={backend: table})
