"""Which of a manifest's rules also hold for the kernels that `torch.compile` generates."""

from collections import defaultdict
from collections.abc import Collection

from flagreg.manifest.patches import ActionPatch
from flagreg.rules.conditions import Condition, DTypes
from flagreg.rules.rule import ExclusionRule
from flagreg.rules.table import RuleTable

_WIDE = {"int64-widening": ("int64",), "64-bit-arguments": ("int64", "uint64", "float64")}


def exclusions(table: RuleTable) -> dict[str, list[ExclusionRule]]:
    """For each overload, the exclusions that are about the chip."""
    found = defaultdict(list)
    for rule in table.exclusions:
        if rule.entry.is_about_chip and rule.entry not in table.lapsed:
            for key in rule.keys:
                found[key].append(rule)
    return found


def eager_dtypes(table: RuleTable) -> set[str]:
    """The dtypes that no generated kernel may touch."""
    found = {
        name for limit in table.manifest.device.compiler_cannot for name in _WIDE.get(limit, ())
    }
    for entry in table.patches:
        if isinstance(entry.spec, ActionPatch):
            clauses = Condition.of(entry.spec.condition.items())
            found |= {name for c in clauses if isinstance(c, DTypes) for name in c.value}
    return found


def may_hold(condition: Condition, dtypes: Collection[str]) -> bool:
    """A graph has no layouts yet, so only dtypes are tested. The router tests the rest."""
    return all(not isinstance(c, DTypes) or not c.value.isdisjoint(dtypes) for c in condition)
