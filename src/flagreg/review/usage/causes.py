"""Names the entry that sent a call off the device, and says what would bring it back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flagreg.aten.names import family
from flagreg.manifest.models import Entry
from flagreg.manifest.patches import ActionPatch
from flagreg.manifest.repairs import DECOMPOSE, NORMALISE, Remedy
from flagreg.review.results.usage import Calls
from flagreg.rules import ordinary, precautions, repairs
from flagreg.rules.conditions import ALWAYS, Condition
from flagreg.rules.table import RuleTable

_OWN_KERNEL = "give it a kernel of your own, with [aten-kernel.NAME]"
_DEAD_ENDS = {
    *("frexp", "gcd", "igamma", "igammac", "lcm", "logspace", "nextafter", "polygamma"),
    *("linalg_eigvals", "linalg_lstsq", "_scaled_dot_product_flash_attention_for_cpu"),
    *(f"special_{name}" for name in ("bessel_j0", "bessel_j1", "erfcx", "i0e", "i1", "i1e")),
    *(f"special_{name}" for name in ("log_ndtr", "ndtri", "spherical_bessel_j0", "zeta")),
    *("binary_cross_entropy.out", "binary_cross_entropy_backward.grad_input", "i0"),
}
"""torch decomposes these into themselves, or into other ops that the portable kernels lack."""


@dataclass(frozen=True)
class Cause:
    entry: str
    """Its id and its place, or what stands in for one."""
    advice: str


class Causes:
    def __init__(self, table: RuleTable) -> None:
        self._table, self._provider = table, table.manifest.provider
        manifest = table.manifest
        entries = (*manifest.patches, *manifest.exclusions, *manifest.supplies)
        self._entries = {entry.label: entry for entry in entries}

    @cached_property
    def _remedies(self) -> repairs.Remedies:
        inventory = self._table.inventory
        kernels = repairs.overloads(self._table.manifest.aten_kernels, inventory)
        routes = self._table.routes.items()
        idle = {key for key, route in routes if ordinary.place(self._table, route) != "flaggems"}
        return repairs.Remedies(inventory, inventory.table(self._provider.backend), kernels, idle)

    def of(self, calls: Calls) -> Cause:
        key, label = calls.op, self._label(calls)
        if label == precautions.UNREVIEWED:
            return Cause(label, "review its kernel, with `flagreg verify --unreviewed --accept`")
        if label == precautions.NO_COMPILER:
            return Cause(label, "install a Triton driver for the device")
        if label == precautions.LEFT_OUT:
            return Cause(label, f"let the program's own call to {self._provider.title} enable it")
        if label == precautions.OUTSIDE:
            return Cause(label, self._if_repairing(self._outside(key)))
        if entry := self._entries.get(label or ""):
            return Cause(f"{entry.label} ({entry.origin})", self._advice(entry, key))
        if label:
            return Cause(label, "this manifest no longer has the entry; run the program again")
        if (route := self._table.routes.get(key)) and route.routed:
            return Cause("its kernel raised", f"find out why, with `flagreg verify --ops {key}`")
        remedy = self._remedy(key, ALWAYS)
        supply = (
            remedy and f'add a [[supply]] with ops = ["{family(key)}"] and instead = [{remedy}]'
        )
        return Cause(self._provider.lacking, self._if_repairing(supply))

    def _outside(self, key: str) -> str:
        route = self._table.routes.get(key)
        if route and route.envelope and route.envelope.origin != "lock":
            return f"test its kernel on more calls, with `flagreg verify --accept --ops {key}`"
        return f"its kernel has not passed such calls and no repair takes them, so {_OWN_KERNEL}"

    def _label(self, calls: Calls) -> str | None:
        """The last reason, unless that only explains the call which this one is a part of."""
        route = self._table.all_routes.get(calls.op)
        if precautions.OUTSIDE in calls.why[-1:] and not (route and route.envelope):
            return None
        if not calls.why or not (entry := self._entries.get(label := calls.why[-1])):
            return next(reversed(calls.why), None)
        rules = (*route.diversions, *route.repairs) if route else ()
        is_own = isinstance(entry.spec, ActionPatch) or any(rule.entry is entry for rule in rules)
        return label if is_own else None

    def _advice(self, entry: Entry[Any], key: str) -> str:
        spec = entry.spec
        if isinstance(spec, ActionPatch):
            return f"avoid calls where {Condition.of(spec.condition.items())}, or drop the patch"
        if getattr(spec, "instead", ()):
            return self._if_repairing(f"its repairs decline this call, so {_OWN_KERNEL}")
        remedy = self._remedy(key, Condition.of(getattr(spec, "when", None)))
        return self._if_repairing(remedy and f"try an exclusion with instead = [{remedy}]")

    def _remedy(self, key: str, condition: Condition) -> str | None:
        """The cheapest remedy that can serve an op, as TOML."""
        if key not in self._table.inventory.aten or _is_about_rare_dtypes(condition):
            return None
        # With no condition, a normalised call would reach the very kernel that is excluded.
        candidates = [NORMALISE] * bool(condition or key not in self._table.routes)
        candidates += [
            Remedy("kernel", name) for name, keys in self._remedies.kernels.items() if keys
        ]
        candidates += [DECOMPOSE] * _DEAD_ENDS.isdisjoint((key, family(key)))
        for remedy in candidates:
            if self._remedies.repair(remedy, condition, key):
                return remedy.toml
        return None

    def _if_repairing(self, advice: str | None) -> str:
        if not self._provider.is_repairing(self._table.manifest.device):
            return f'repairs are off, since provider.repairs is "{self._provider.repairs}"'
        return advice or _OWN_KERNEL


def _is_about_rare_dtypes(condition: Condition) -> bool:
    """The bundled remedies compute on complex numbers and float8 in only some ops."""
    dtypes = [clause.value for clause in condition if clause.key in ("dtypes", "all-dtypes")]
    return any(all(name.startswith(("complex", "float8")) for name in each) for each in dtypes)
