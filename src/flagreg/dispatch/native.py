"""What a device can do with no help from flagreg."""

from dataclasses import replace
from functools import cache

from flagreg.compat import ops
from flagreg.compat.composites import composite_key
from flagreg.compat.ops import Op
from flagreg.dispatch import accounting
from flagreg.review.results.verify import Unaided
from flagreg.rules.repairs import Repair
from flagreg.rules.table import Route, RuleTable

# The ops through which an out-of-tree backend implements these.
_HOOKS = {
    "copy_.default": ("_copy_from.default",),
    "convolution.default": ("convolution_overrideable.default",),
    "convolution_backward.default": ("convolution_backward_overrideable.default",),
    "scaled_dot_product_attention.default": (
        "_scaled_dot_product_efficient_attention.default",
        "_scaled_dot_product_fused_attention_overrideable.default",
    ),
}


def has_kernel(key: str, backend: str) -> bool:
    """Whether the backend implements an op, or the op that PyTorch hands its calls to."""
    return any(op.has_kernel(backend) for op in _servers(key))


@cache
def _servers(key: str) -> list[Op]:
    """An op, and the others whose kernels PyTorch may give its calls to."""
    op = ops.op(key)
    inputs = [argument.name for argument in op.arguments]
    outs = [
        other
        for other in (ops.relatives(key) if runs_as_out_form(op) else ())
        if any(a.is_out for a in other.arguments)
        and inputs == [a.name for a in other.arguments if not a.is_out]
    ]
    return [op, *map(ops.op, _HOOKS.get(key, ())), *outs]


def runs_as_out_form(op: Op) -> bool:
    """Whether an op is structured: a backend that lacks it gets its calls as `out=`."""
    return op.has_kernel("CPU") and op.has_kernel("CompositeExplicitAutogradNonFunctional")


def is_composite(op: Op, backend: str) -> bool:
    """Whether PyTorch turns an op's calls into other ops on this backend."""
    return bool(composite_key(op)) and not op.has_kernel(backend)


def unaided(backend: str) -> dict[str, Unaided]:
    """Where each op runs, if it ends in a kernel or is Core ATen. Ask before activation."""
    found: dict[str, Unaided] = {}
    has_fallback = backend == "PrivateUse1"
    kernels = {op.key for op in accounting.computing_ops(backend)}
    for op in ops.everything():
        if op.key not in kernels and not op.is_core:
            continue
        if not accounting.computes(op) or has_kernel(op.key, backend):
            found[op.key] = "native"
        elif composite_key(op):
            found[op.key] = "composite"
        elif has_fallback:
            found[op.key] = "cpu"
    return found


def without_needless_repairs(table: RuleTable, backend: str) -> RuleTable:
    """Drops the repairs that would only turn a composite op into other ops, as PyTorch does."""

    def pruned(route: Route) -> Route:
        if not route.repairs:
            return route
        decomposes = is_composite(ops.op(route.key), backend)

        def helps(repair: Repair) -> bool:
            is_direct = repair.key == route.key and repair.remedy.name != "decompose"
            return is_direct or not decomposes

        kept = {rule: tuple(filter(helps, found)) for rule, found in route.repairs.items()}
        return replace(route, repairs={rule: found for rule, found in kept.items() if found})

    others = {key: pruned(route) for key, route in table.other_routes.items()}
    return replace(
        table,
        routes={key: pruned(route) for key, route in table.routes.items()},
        other_routes={key: r for key, r in others.items() if r.repairs or r.vendored},
    )
