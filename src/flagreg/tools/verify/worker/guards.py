"""Puts guard cells after the memory that a kernel allocates, where an overrun lands and shows."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, op_of
from flagreg.compat.torch_runtime import DispatchMode
from flagreg.dispatch.operands import span
from flagreg.testing.calls import dtype_name
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import filler, same_bits

_GUARD_CELLS = 2**12
_MOST_CELLS = 2**23
"""Guarded memory is kept to a trial's end, and a tuner takes a large buffer for each timing."""
_ALLOCATING = frozenset({"empty", "zeros", "ones", "full"})


class AllocationGuards(DispatchMode):
    """No guard comes before a tensor, since a kernel may take a new one's offset to be 0."""

    def __init__(self, unobserved: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__()
        self._unobserved = unobserved
        self._guarded: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op = op_of(func)
        made = op.dispatch(*args, **(kwargs or {}))
        words = op.key.partition(".")[0].split("_")
        if op.mutates or _ALLOCATING.isdisjoint(words) or made.device.type in ("cpu", "meta"):
            return made
        if (length := span(made.shape, made.stride())) > _MOST_CELLS:
            return made
        with self._unobserved():
            memory = made.new_empty(length + _GUARD_CELLS)
            memory[length:].fill_(filler(made.dtype))
            tensor = made.new_empty(0).set_(memory.untyped_storage(), 0, made.shape, made.stride())
            if "empty" not in words:
                tensor.copy_(made)
        self._guarded.append((tensor, memory[length:]))
        return tensor

    def overrun(self) -> Mismatch | None:
        """The first allocation whose guard has changed."""
        for tensor, guard in self._guarded:
            grown = span(tensor.shape, tensor.stride()) - int(guard.storage_offset())
            cells = guard[max(grown, 0) :].cpu()
            if len(cells) and not same_bits(
                cells, cells.new_full(cells.shape, filler(cells.dtype))
            ):
                which = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
                return Mismatch("overrun", "result", f"it writes past the end of its own {which}")
        return None
