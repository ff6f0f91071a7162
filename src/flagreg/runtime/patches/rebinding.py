"""`from .mm import mm` binds the generic function for good, whatever the vendor overrides later."""

import inspect

from flagreg.manifest.patches import RebindSubOps
from flagreg.runtime import gems
from flagreg.runtime.callgraph import CallGraph
from flagreg.runtime.patches.context import Context


def rebind_sub_ops(spec: RebindSubOps, context: Context) -> None:
    overrides, graph = gems.overridden(), CallGraph()
    pending = []
    for module in gems.loaded_modules():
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
        context.changes.set(module, name, override, f"now from {override.__module__}")
