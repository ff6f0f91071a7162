"""Points generic ops that FlagGems imported by value at the vendor's versions.

`from .mm import mm` binds the generic function for good, whatever the vendor overrides later.
"""

import inspect
from types import ModuleType

from flagreg.compat.changes import Changes
from flagreg.providers.base import Function
from flagreg.providers.flag_gems.callgraph import CallGraph


def rebind(
    changes: Changes, modules: list[ModuleType], overrides: dict[Function, Function]
) -> None:
    graph = CallGraph(modules)
    pending = []
    for module in modules:
        if hasattr(module, "__path__"):
            continue  # a package's exports are how a vendor asks for the generic function
        for name, generic in vars(module).items():
            override = overrides.get(generic) if inspect.isfunction(generic) else None
            if override is None or generic.__module__ == module.__name__:
                continue
            # An override that builds on the generic function would end up calling itself.
            callers = [override, *graph.reachable(override)]
            inside = [caller for caller in callers if caller.__module__ == module.__name__]
            if not any(generic in graph.references(caller) for caller in inside):
                pending.append((module, name, override))
    for module, name, override in pending:
        changes.set(module, name, override, f"now from {override.__module__}")
