"""One call under repair: its operands rewritten for a remedy, and its results put back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat import ops
from flagreg.compat.ops import Kernel, Kwargs, Op
from flagreg.dispatch.repairs import results
from flagreg.dispatch.repairs.prediction import Declined, Layouts, predict
from flagreg.dispatch.traits import Trait, traits

Rewrite = Callable[[Argument, Any], Any]
"""Takes an argument and its value, or one item of a list of tensors."""


@dataclass(frozen=True)
class Call:
    op: Op
    values: Kwargs
    """The arguments that the caller gave, by name."""
    overhead: Callable[[], AbstractContextManager[object]]
    """Marks copies that only a repair needs, so that they are not counted as calls."""
    keyset: Any = None

    @cached_property
    def device(self) -> torch.device:
        return results.device_of(self.op, self.values)

    @cached_property
    def layouts(self) -> Layouts:
        return predict(self.op, self.values)

    @property
    def writes_results(self) -> bool:
        """Whether it is an in-place or `out=` call. Batch norm writes only on the side."""
        first = self.op.arguments[0]
        return (first.is_written and not first.is_list) or self.op.arguments[-1].is_out

    def targets(self) -> list[Tensor]:
        """The tensors that it writes its results to, checked and resized."""
        functional = next(map(ops.op, ops.siblings(self.op.key)), None)
        with self.overhead():
            return results.targets(self.op, self.values, functional)

    def empty_result(self) -> Any:
        """What the call returns if none of its results has an element, or else None."""
        device, layouts = self.device, [layout for layout in self.layouts or () if layout]
        if not layouts or any(layout.shape.numel() for layout in layouts):
            return None
        empty = self.targets() if self.writes_results else [x.allocate(device) for x in layouts]
        return results.as_returned(self.op, empty) if len(empty) == len(self.op.returns) else None

    def as_sibling(self, sibling: Op, run: Callable[["Call"], Any]) -> Any:
        """Runs the call as a functional overload of its family."""
        if sibling is self.op:
            return run(self)
        written = self.targets() if self.writes_results else None
        result = run(replace(self, op=sibling, values=results.for_sibling(self.op, self.values)))
        with self.overhead():
            if written is None:
                return results.conform(self.op, self.values, result, self.layouts)
            results.write(self.op, written, result)
        return results.as_returned(self.op, written)

    def rewritten(self, rewrite: Rewrite, kernel: Kernel) -> Any:
        """Runs a kernel on rewritten arguments, and gives the caller what the call would have."""
        if self.op.is_view or Trait.UNDECLARED_VIEW in traits(self.op):
            raise Declined("a view of a copy would not share its operand's memory")
        op, written = self.op, self.targets() if self.writes_results else None
        layouts, changed = self.layouts, {}
        with self.overhead():
            for argument in (each for each in op.arguments if each.name in self.values):
                value = self.values[argument.name]
                is_list = argument.is_tensor and argument.is_list
                changed[argument.name] = (
                    [rewrite(argument, v) for v in value] if is_list else rewrite(argument, value)
                )
        args, kwargs = op.unbind(changed)
        result = kernel(*args, **kwargs)
        with self.overhead():
            for name in (argument.name for argument in op.written if argument.name in changed):
                pairs = (results.operands({name: each[name]}) for each in (self.values, changed))
                for own, copy in zip(*pairs, strict=True):
                    results.write(op, [own], copy)
            if written is None:
                return results.conform(op, self.values, result, layouts)
        return results.as_returned(op, written)
