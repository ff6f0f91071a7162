"""What a device can do with no help from flagreg."""

from dataclasses import replace

from flagreg.compat import ops
from flagreg.compat.composites import composite_key
from flagreg.compat.ops import Op
from flagreg.rules.table import Route, RuleTable

# The ops through which an out-of-tree backend implements these.
_HOOKS = {
    "copy_.default": "_copy_from.default",
    "convolution.default": "convolution_overrideable.default",
    "convolution_backward.default": "convolution_backward_overrideable.default",
}


def has_kernel(key: str, backend: str) -> bool:
    """Whether the backend implements an op, or the op that PyTorch hands its calls to."""
    op = ops.op(key)
    if op.has_kernel(backend) or (key in _HOOKS and ops.op(_HOOKS[key]).has_kernel(backend)):
        return True
    outs = (other for other in ops.relatives(key) if any(a.is_out for a in other.arguments))
    inputs = [argument.name for argument in op.arguments]
    return runs_as_out_form(op) and any(
        other.has_kernel(backend) and inputs == [a.name for a in other.arguments if not a.is_out]
        for other in outs
    )


def runs_as_out_form(op: Op) -> bool:
    """Whether an op is structured: a backend that lacks it gets its calls as `out=`."""
    return op.has_kernel("CPU") and op.has_kernel("CompositeExplicitAutogradNonFunctional")


def is_composite(op: Op, backend: str) -> bool:
    """Whether PyTorch turns an op's calls into other ops on this backend."""
    return bool(composite_key(op)) and not op.has_kernel(backend)


def without_needless_repairs(table: RuleTable, backend: str) -> RuleTable:
    """Leaves a composite op to PyTorch where a repair would only turn it into other ops too."""

    def pruned(route: Route) -> Route:
        if not (route.repairs and is_composite(ops.op(route.key), backend)):
            return route
        direct = {
            rule: tuple(r for r in found if r.key == route.key and r.remedy.name != "decompose")
            for rule, found in route.repairs.items()
        }
        return replace(route, repairs={rule: found for rule, found in direct.items() if found})

    others = {key: pruned(route) for key, route in table.other_routes.items()}
    return replace(
        table,
        routes={key: pruned(route) for key, route in table.routes.items()},
        other_routes={key: r for key, r in others.items() if r.repairs or r.vendored},
    )
