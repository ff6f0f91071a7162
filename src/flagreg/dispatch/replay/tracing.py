"""Traces a stock call, provided that it only allocates, takes views, launches and calls other ops.

Anything else, such as a look at a tensor's values, means that there is no trace.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import cuda_launch, torch_runtime, triton_hooks, triton_launch
from flagreg.compat.ops import Args, Kwargs, Op, Step, op_of
from flagreg.compat.torch_runtime import DispatchMode, tree_leaves
from flagreg.compat.triton_launch import Launch
from flagreg.dispatch import synchronising
from flagreg.dispatch.operands import finder
from flagreg.dispatch.replay.trace import (
    Address,
    Allocation,
    Descriptor,
    Held,
    Trace,
    TracedCall,
    TracedLaunch,
    TracedStep,
    Use,
    flattened,
    layout_of,
)

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_QUESTIONS = {"is_non_overlapping_and_dense", "is_same_size", "result_type", "promote_types"}
_MOST_BYTES = 2**26
"""A replay keeps its scratch to the end. Beyond this much, a launch is cheap anyway."""


class _NotReplayable(Exception):
    """A call did something that a replay cannot repeat."""


class _Thread(threading.local):
    tracer: "_Tracer | None" = None


_thread = _Thread()


def refuse(*, at_any_depth: bool = False) -> None:
    """Marks the call that is being traced as not replayable, unless this is in a call of its."""
    if (tracer := _thread.tracer) and (at_any_depth or not tracer.in_call):
        tracer.is_replayable = False


def hold(tensors: Iterable[Tensor]) -> None:
    """Lets the call that is being traced use tensors which outlast it. Its key has the stream."""
    if (tracer := _thread.tracer) and not tracer.in_call:
        for tensor in tensors:
            tracer.add(tensor)
            tracer.steps.append(Held(tensor))


def launches() -> int | None:
    """How many launches the call that is being traced has made. None in a call of its, too."""
    tracer = _thread.tracer
    if tracer is None or tracer.in_call:
        return None
    return sum(isinstance(step, TracedLaunch) for step in tracer.steps)


def launching(kernel: Step) -> Step:
    """Refuses a trace in which a kernel launched nothing. It may have called PyTorch's, unseen."""

    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        before, result = launches(), kernel(keyset, args, kwargs)
        if before is not None and before == launches():
            refuse()
        return result

    return run


class _Tracer(DispatchMode):
    def __init__(
        self,
        operands: list[Tensor],
        written: list[Tensor],
        passed: Mapping[int, Any],
        device: torch.device,
        has_out: bool,
    ) -> None:
        super().__init__()
        self._written = {tensor.untyped_storage() for tensor in written}
        self._harmless: int | None = None
        self._device, self._operands, self._tensors = device, len(operands), list(operands)
        self._layouts = list(map(layout_of, operands))
        self._stream = triton_hooks.stream_getter()(device.index)
        self._backend = torch_runtime.dispatch_key(device)
        self._passed, self._constants = passed, dict[int, Any]()
        self.steps: list[TracedStep] = []
        self.is_replayable, self.in_call = all(map(self._is_plain, operands)), False
        # By `id`, with the tensor, so that its `id` is not reused. A tensor that is given twice
        # takes the number under which it is returned: its last for `out=`, and else its first.
        numbered = list(enumerate(operands))
        self._numbers = {id(t): (n, t) for n, t in (numbered if has_out else reversed(numbered))}

    def _is_plain(self, tensor: Tensor) -> bool:
        is_own = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device == self._device
        return is_own and not (tensor.is_complex() or tensor.is_neg())

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Notes that the call cannot be replayed, and lets it go on."""
        try:
            yield
        except _NotReplayable:
            self.is_replayable = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        is_composite = op.has_kernel("CompositeImplicitAutograd")
        if self.is_replayable and is_composite and not op.has_kernel(self._backend):
            with self:  # only its parts tell whether it reads values
                return op.decompose(*args, **kwargs)
        inputs = finder(op.arguments)(args, kwargs) if self.is_replayable else []
        layouts = [(layout_of(each), each.dtype) for each in inputs]
        self.in_call = True
        try:
            result = op.dispatch(*args, **kwargs)
        except BaseException:
            self.is_replayable = False
            raise
        finally:
            self.in_call = False
        if self.is_replayable:
            with self._noting():
                if layouts != [(layout_of(each), each.dtype) for each in inputs]:
                    raise _NotReplayable
                self._ran(op, args, kwargs, inputs, result)
        return result

    def _ran(self, op: Op, args: Args, kwargs: Kwargs, inputs: list[Tensor], result: Any) -> None:
        name, results = op.key.partition(".")[0], flattened(result)
        made = [each for each in results if each is not None]
        if name in _QUESTIONS or (made and all(getattr(each, "is_meta", False) for each in made)):
            return
        if self._is_constant(op, inputs, made):
            self._constants.update((id(each), each) for each in made)
            return
        if not all(isinstance(each, Tensor) and each.device == self._device for each in made):
            raise _NotReplayable
        if name in _ALLOCATIONS:
            self.steps.append(self._new(result))
            return
        bases = [[t for t in inputs if torch_runtime.shares_storage(t, each)] for each in made]
        if made and not op.mutates and all(bases):
            for view, (base, *others) in zip(made, bases, strict=True):
                if others:
                    raise _NotReplayable
                self._numbers.setdefault(id(view), (self._number(base), view))
            return
        is_opaque = op.has_kernel("CompositeImplicitAutograd") or op.overload.namespace != "aten"
        if is_opaque or op.is_view or op.is_random or synchronising.reads_values(op, args, kwargs):
            raise _NotReplayable
        if self._passed or (op.returns and result is None):  # an open number may have gone into it
            raise _NotReplayable
        values = op.with_defaults(op.bind(args, kwargs))
        arguments = [self._used(value) for value in values.values()]
        fresh = [None if self._is_old(each, inputs) else self._new(each) for each in results]
        self._may_write(finder(op.written)(args, kwargs))
        self.steps.append(TracedCall(op, arguments, tuple(fresh)))

    def _may_write(self, tensors: Iterable[Tensor]) -> None:
        """Notes that the next step may change these."""
        if self._harmless is None and any(t.untyped_storage() in self._written for t in tensors):
            self._harmless = len(self.steps)

    def _is_constant(self, op: Op, inputs: list[Tensor], made: list[Any]) -> bool:
        """Whether a call is the CPU's arithmetic on the signature's numbers, such as rounding."""
        is_known = op.key == "lift_fresh.default" or all(id(t) in self._constants for t in inputs)
        on_cpu = all(each.is_cpu for each in (*inputs, *made) if isinstance(each, Tensor))
        is_defined = not (op.is_random or op.key.partition(".")[0] in _ALLOCATIONS)
        return is_known and on_cpu and is_defined and not self._passed

    def _is_old(self, result: Tensor | None, inputs: list[Tensor]) -> bool:
        return result is None or any(result is each for each in inputs)

    def _new(self, tensor: Tensor) -> Allocation:
        is_shared = any(torch_runtime.shares_storage(tensor, each) for each in self._tensors)
        if is_shared or tensor.storage_offset() or not self._is_plain(tensor):
            raise _NotReplayable
        self.add(tensor)
        return Allocation.like(tensor)

    def add(self, tensor: Tensor) -> None:
        self._numbers[id(tensor)] = len(self._tensors), tensor
        self._tensors.append(tensor)
        self._layouts.append(layout_of(tensor))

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

    def _used(self, value: Any) -> Any:
        """An argument of a call or a result, with a `Use` for each tensor."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._used, value))
        if isinstance(value, torch.Generator | torch.UntypedStorage):
            raise _NotReplayable
        if not isinstance(value, Tensor):
            self._require_constant(value)
            return value
        number = self._number(value)
        if value.dtype is not self._tensors[number].dtype or not self._is_plain(value):
            raise _NotReplayable
        layout = layout_of(value)
        return Use(number, None if layout == self._layouts[number] else layout)

    def launched(self, launch: Launch) -> None:
        if self.is_replayable and not self.in_call:
            with self._noting():
                self.steps.append(self._traced(launch))

    def _traced(self, launch: Launch) -> TracedLaunch:
        given, passed = launch.arguments, self._passed
        if launch.stream != self._stream or launch.needs_scratch:
            raise _NotReplayable
        if any(at >= len(given) or given[at] is not number for at, number in passed.items()):
            raise _NotReplayable
        arguments = [None if at in passed else self._pointed(a) for at, a in enumerate(given)]
        pointers = [at for at, a in enumerate(given) if any(map(_is_pointer, tree_leaves(a)))]
        packed = None if passed else cuda_launch.pack(launch, lambda a: self._address(a)[:2])
        relaunch = triton_launch.relauncher(launch, self._device.index)
        return TracedLaunch(relaunch, launch.grid, arguments, tuple(pointers), (*passed,), packed)

    def _pointed(self, argument: Any) -> Any:
        """An argument of a launch, with a place for each pointer."""
        if type(argument) is tuple:
            return tuple(map(self._pointed, argument))
        if triton_launch.is_descriptor(argument):
            if (base := self._address(argument.base)).dtype:
                raise _NotReplayable
            return Descriptor(base.number, triton_launch.rebaser(argument))
        if hasattr(argument, "data_ptr"):
            return self._address(argument)
        self._require_constant(argument)
        return argument

    def _address(self, argument: Any) -> Address:
        number = self._number(triton_launch.tensor_behind(argument))
        self._may_write([tensor := self._tensors[number]])
        offset = argument.data_ptr() - tensor.data_ptr() if argument.data_ptr() else 0
        if offset == 0 and argument.dtype is tensor.dtype:
            return Address(number)
        return Address(number, offset, argument.dtype)

    def _require_constant(self, argument: Any) -> None:
        if _is_pointer(argument):
            raise _NotReplayable
        for item in argument if isinstance(argument, list | tuple) else ():
            self._require_constant(item)
        for tensor in self._tensors if type(argument) is int and argument >= 2**32 else ():
            storage = tensor.untyped_storage()
            if 0 <= argument - storage.data_ptr() <= storage.nbytes():  # an address, as a number
                raise _NotReplayable

    def finish(self, returned: Any) -> Trace:
        results = [each for each in flattened(returned) if each is not None]
        if not (self.is_replayable and all(isinstance(each, Tensor) for each in results)):
            raise _NotReplayable
        if self._layouts != list(map(layout_of, self._tensors)):
            raise _NotReplayable
        kept = set(map(self._number, results))
        for result in results:
            number = self._number(result)
            is_operand = number < self._operands
            if result is not self._tensors[number] if is_operand else result.requires_grad:
                raise _NotReplayable
        made = enumerate(self._tensors[self._operands :], self._operands)
        if sum(tensor.nbytes for number, tensor in made if number not in kept) > _MOST_BYTES:
            raise _NotReplayable
        harmless = len(self.steps) if self._harmless is None else self._harmless
        steps = tuple(self.steps)
        return Trace(self._device, self._operands, steps, self._used(returned), harmless)


def _is_pointer(argument: Any) -> bool:
    return hasattr(argument, "data_ptr") or triton_launch.is_descriptor(argument)


def trace(
    call: Callable[[], Any],
    operands: list[Tensor],
    written: list[Tensor],
    passed: Mapping[int, Any],
    device: torch.device,
    *,
    has_out: bool,
) -> tuple[Any, Trace | None]:
    """Makes a call on the stock path. Returns its result, and a trace if it has one.

    `passed` has the numbers that the trace leaves open. Each must reach the launch untouched, at
    the position that it has in the call.
    """
    _thread.tracer = tracer = _Tracer(operands, written, passed, device, has_out)
    try:
        with triton_launch.watching(tracer.launched), tracer:
            result = call()
    finally:
        _thread.tracer = None
    with suppress(_NotReplayable):
        return result, tracer.finish(result)
    return result, None
