"""Traces a stock call, provided that it does nothing but allocate, view and launch.

Anything else, such as another op or a look at a tensor's values, means that there is no trace.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime, triton_hooks, triton_launch
from flagreg.compat.ops import Args, Kwargs, Op, op_of
from flagreg.compat.torch_runtime import DispatchMode
from flagreg.compat.triton_launch import Launch, Pointer
from flagreg.dispatch.operands import finder
from flagreg.dispatch.replay.trace import Trace, TracedLaunch, Use

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_QUESTIONS = {"is_non_overlapping_and_dense", "is_same_size", "result_type", "promote_types"}
_MOST_BYTES = 2**26
"""A trace allocates before it launches. Beyond this much scratch, a launch is cheap anyway."""


class _NotReplayable(Exception):
    """A call did something that a replay cannot repeat."""


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class _Tracer(DispatchMode):
    def __init__(
        self, operands: list[Tensor], passed: Mapping[int, Any], device: torch.device, has_out: bool
    ) -> None:
        super().__init__()
        self._device, self._operands, self._tensors = device, len(operands), list(operands)
        self._stream = triton_hooks.stream_getter()(device.index)
        self._passed = passed
        self._launches: list[TracedLaunch] = []
        self._replayable = all(t.device == device and not t.is_complex() for t in operands)
        # By `id`, with the tensor, so that its `id` is not reused. A tensor that is given twice
        # takes the number under which it is returned: its last for `out=`, and else its first.
        numbered = list(enumerate(operands))
        self._numbers = {id(t): (n, t) for n, t in (numbered if has_out else reversed(numbered))}

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Notes that the call cannot be replayed, and lets it go on."""
        try:
            yield
        except _NotReplayable:
            self._replayable = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = op_of(func).dispatch(*args, **(kwargs or {}))
        if self._replayable:
            with self._noting():
                self._ran(op_of(func), args, kwargs or {}, result)
        return result

    def _ran(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        name = op.key.partition(".")[0]
        if op.mutates:
            raise _NotReplayable
        if name in _ALLOCATIONS and result.device == self._device:
            self._numbers[id(result)] = len(self._tensors), result
            self._tensors.append(result)
        elif name not in _QUESTIONS:
            inputs = finder(op.arguments)(args, kwargs)
            for view in result if isinstance(result, list | tuple) else [result]:
                storage = view.untyped_storage() if isinstance(view, Tensor) else None
                bases = [t for t in inputs if t is view or t.untyped_storage() is storage]
                if len(bases) != 1:
                    raise _NotReplayable
                self._numbers.setdefault(id(view), (self._number(bases[0]), view))

    def _number(self, tensor: Tensor | None) -> int:
        if tensor is None:
            raise _NotReplayable
        if id(tensor) in self._numbers:
            return self._numbers[id(tensor)][0]
        # A factory may hand on a new object for what it has allocated.
        for number in range(self._operands, len(self._tensors)):
            if self._tensors[number].untyped_storage() is tensor.untyped_storage():
                return number
        raise _NotReplayable

    def launched(self, launch: Launch) -> None:
        if self._replayable:
            with self._noting():
                self._launches.append(self._traced(launch))

    def _traced(self, launch: Launch) -> TracedLaunch:
        if launch.stream != self._stream or launch.needs_scratch:
            raise _NotReplayable
        arguments, pointers = list(launch.arguments), list[tuple[int, Use]]()
        if any(at >= len(arguments) or arguments[at] is not n for at, n in self._passed.items()):
            raise _NotReplayable
        for position, argument in enumerate(arguments):
            if triton_launch.is_descriptor(argument):
                number, view = self._pointer(argument.base)
                if view:
                    raise _NotReplayable
                pointers.append((position, (number, triton_launch.rebaser(argument))))
            elif hasattr(argument, "data_ptr"):
                pointers.append((position, self._pointer(argument)))
            elif position not in self._passed:
                self._require_constant(argument)
        for position, _ in pointers:
            arguments[position] = None
        return TracedLaunch(
            triton_launch.relauncher(launch), arguments, tuple(pointers), (*self._passed,)
        )

    def _pointer(self, argument: Any) -> Use:
        number = self._number(triton_launch.tensor_behind(argument))
        tensor = self._tensors[number]
        offset = argument.data_ptr() - tensor.data_ptr()
        if offset == 0 and argument.dtype is tensor.dtype:
            return number, None
        return number, partial(Pointer, offset=offset, dtype=argument.dtype)

    def _require_constant(self, argument: Any) -> None:
        if hasattr(argument, "data_ptr") or triton_launch.is_descriptor(argument):
            raise _NotReplayable
        for item in argument if isinstance(argument, list | tuple) else ():
            self._require_constant(item)
        for tensor in self._tensors if type(argument) is int and argument >= 2**32 else ():
            storage = tensor.untyped_storage()
            if 0 <= argument - storage.data_ptr() <= storage.nbytes():  # an address, as a number
                raise _NotReplayable

    def _result(self, result: Any) -> Use | None:
        if result is None:
            return None
        number = self._number(result if isinstance(result, Tensor) else None)
        tensor = self._tensors[number]
        if number < self._operands and result is not tensor:
            raise _NotReplayable
        if result.dtype is not tensor.dtype or (number >= self._operands and result.requires_grad):
            raise _NotReplayable
        same = _layout(result) == _layout(tensor)
        return number, None if same else methodcaller("as_strided", *_layout(result))

    def finish(self, returned: Any) -> Trace:
        container = type(returned) if type(returned) in (list, tuple) else None
        if not (self._replayable and self._launches):
            raise _NotReplayable
        results = tuple(map(self._result, returned if container else [returned]))
        allocated = dict(list(enumerate(self._tensors))[self._operands :])
        kept = {use[0] for use in results if use}
        if sum(t.nbytes for number, t in allocated.items() if number not in kept) > _MOST_BYTES:
            raise _NotReplayable
        allocations = tuple(map(torch_runtime.allocator, allocated.values()))
        return Trace(allocations, tuple(self._launches), results, container)


def trace(
    call: Callable[[], Any],
    operands: list[Tensor],
    passed: Mapping[int, Any],
    device: torch.device,
    *,
    has_out: bool,
) -> tuple[Any, Trace | None]:
    """Makes a call on the stock path. Returns its result, and a trace if it has one.

    `passed` has the numbers that the trace leaves open. Each must reach the launch untouched, at
    the position that it has in the call.
    """
    tracer = _Tracer(operands, passed, device, has_out)
    with triton_launch.watching(tracer.launched), tracer:
        result = call()
    with suppress(_NotReplayable):
        return result, tracer.finish(result)
    return result, None
