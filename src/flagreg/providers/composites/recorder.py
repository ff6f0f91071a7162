"""Records the calls that composite ops make."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from flagreg.aten.names import family
from flagreg.compat import composites, ops
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.torch_runtime import tree_map
from flagreg.providers.composites import guesses

Calls = dict[str, set[str]]
"""The keys that each composite op calls directly."""

_RUNS_PER_OP = 48
_TRIES_PER_FAMILY = 3


class Recorder:
    def __init__(self) -> None:
        self._new: Calls = {}
        self._known: set[str] = set()
        self._kinds: set[object] = set()
        self._runs: Counter[str] = Counter()
        self._tries: Counter[str] = Counter()

    @property
    def has_met_composite(self) -> bool:
        """Whether a new kind of call has been made to one since the last `take`."""
        return bool(self._runs)

    def take(self) -> Calls:
        """What has been recorded since the last `take`."""
        new, self._new = self._new, {}
        self._runs.clear()
        return new

    def call(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call on the CPU. First it looks inside the op, and its relatives that need it."""
        if op.overload.namespace != "aten":
            return op.dispatch(*args, **kwargs)
        if composites.composite_key(op):
            kind = _kind([op.key, args, *kwargs.items()])
            if kind not in self._kinds and self._runs[op.key] < _RUNS_PER_OP:
                self._kinds.add(kind)
                self._runs[op.key] += 1
                self._record(op, args, kwargs)
        if self._tries[op.key] < _TRIES_PER_FAMILY:
            self._tries[op.key] += 1
            for other in filter(composites.composite_key, ops.relatives(op.key)):
                if other.key not in self._known:
                    self.guess(other, op.bind(args, kwargs))
        result = op.dispatch(*args, **kwargs)
        if "empty" in family(op.key).split("_") and result.layout is torch.strided:
            result.untyped_storage().fill_(0)  # or a guess that reads it would pass by chance
        return result

    def guess(self, op: Op, known: Kwargs) -> None:
        """Tries rounds of made-up calls to an op, until one of them has been recorded."""
        for calls in guesses.rounds(op, known):
            recorded = [self._record(op, *call) for call in calls]
            if any(recorded):
                return

    def _record(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        # A kernel that reads memory itself cannot run on the accelerator, which has none.
        for on_accelerator in (True, False)[: 1 if op.key in self._known else 2]:
            with suppress(Exception):
                called = self._called(op, args, kwargs, on_accelerator=on_accelerator)
                self._new.setdefault(op.key, set()).update(called)
                self._known.add(op.key)
                return True
        return False

    def _called(self, op: Op, args: Args, kwargs: Kwargs, *, on_accelerator: bool) -> set[str]:
        called: set[str] = set()

        def handler(inner: Op, args: Args, kwargs: Kwargs) -> Any:
            if composites.composite_key(inner) or not inner.is_view:
                called.add(inner.key)
            return self.call(inner, args, kwargs)

        if op.mutates:
            args, kwargs = tree_map(_copy, (args, kwargs))
        try:
            composites.decompose(op, args, kwargs, handler, on_accelerator=on_accelerator)
        except Exception as error:
            # These two have reached the op that does the work. Any other may have stopped short.
            needs_device = isinstance(error, NotImplementedError) and "backend" in str(error)
            forwarded = op.mutates and family(op.key) in map(family, called)
            if not (needs_device or forwarded):
                raise
        return called - {op.key}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _kind(value: Any) -> object:
    """What a kernel is likely to branch on, so that calls which are alike are run once."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and value.is_contiguous()
        return value.ndim, value.dtype, is_dense, value.numel() > 0
    if isinstance(value, list | tuple):
        return tuple(map(_kind, value))
    if isinstance(value, float):
        return value if value in (0, 1, 2) or abs(value) == float("inf") else "fraction"
    if isinstance(value, int):
        return min(max(value, -1), 3)
    return value if isinstance(value, str | torch.dtype) else type(value)
