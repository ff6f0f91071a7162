"""Tells Inductor what a manifest lets it generate."""

import hashlib
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import torch

from flagreg.compat import inductor
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Op
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.accounting import computes
from flagreg.dispatch.checks.allowed import describer, division_describer
from flagreg.dispatch.observer import Observer
from flagreg.dispatch.traits import Trait, traits
from flagreg.dispatch.usage import Usage
from flagreg.rules import generation, installed
from flagreg.rules.conditions import Condition
from flagreg.rules.table import RuleTable


class Generation:
    """Decides, for each call in a compiled graph, between a generated kernel and the routed one."""

    def __init__(self, table: RuleTable, accelerator: Accelerator, tool: Observer | None) -> None:
        self._table, self._accelerator, self._tool = table, accelerator, tool

    def install(self, usage: Usage, changes: Changes) -> None:
        def counting(name: str, arguments: object) -> AbstractContextManager[None]:
            if self._tool:
                self._tool.launches_generated()
            return usage.calls.generated(name, arguments) if usage.record else nullcontext()

        policy = inductor.Policy(
            self._accelerator.device,
            self._accelerator.host,
            self._key,
            self.runs_eagerly,
            counting if usage.record or self._tool else None,
        )
        inductor.install(policy, changes)

    @cached_property
    def _conditions(self) -> dict[str, list[Condition]]:
        found = generation.exclusions(self._table)
        return {key: [rule.condition for rule in rules] for key, rules in found.items()}

    @cached_property
    def _eager_dtypes(self) -> set[str]:
        return generation.eager_dtypes(self._table)

    def _key(self) -> str | None:
        """A tool has to see each graph being compiled, so it gets no cache."""
        rules = sorted((key, list(map(str, found))) for key, found in self._conditions.items())
        code = installed.fingerprint(Path(__file__).parents[1])
        parts = self._accelerator.device, sorted(self._eager_dtypes), rules, code
        texts = [source.text for source in self._table.manifest.sources]
        return None if self._tool else hashlib.sha256(repr((parts, texts)).encode()).hexdigest()

    def runs_eagerly(self, op: Op, dtypes: Collection[torch.dtype]) -> bool:
        names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
        if not self._eager_dtypes.isdisjoint(names):
            return True
        if op.overload.namespace == "aten" and (
            any(generation.may_hold(each, names) for each in self._conditions.get(op.key, ()))
            or (self._accelerator.device.dispatch_key == "PrivateUse1" and _is_routed(op, dtypes))
        ):
            return True
        return bool(self._tool and computes(op) and not self._tool.lets_generate(op))


def _is_routed(op: Op, dtypes: Collection[torch.dtype]) -> bool:
    """Whether Inductor's code for an op needs a GPU's assertions, atomics, generator or float8."""
    divides_integers = division_describer(op.key) and not any(d.is_floating_point for d in dtypes)
    has_float8 = any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes)
    is_checked = bool(describer(op.key) or divides_integers)
    return is_checked or has_float8 or op.is_random or Trait.NOT_GENERATED in traits(op)
