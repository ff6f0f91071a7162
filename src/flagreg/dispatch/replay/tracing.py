"""Traces a stock call, provided that it only allocates, takes views, launches and calls other ops.

Anything else, such as a look at a tensor's values, means that there is no trace.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import cuda_launch, torch_runtime, triton_hooks, triton_launch, tuners
from flagreg.compat.ops import Args, Kwargs, Op, Step, op_of
from flagreg.compat.symbolic.numbers import is_symbolic
from flagreg.compat.symbolic.tensors import Standin
from flagreg.compat.torch_runtime import DispatchMode
from flagreg.compat.triton_launch import Launch
from flagreg.device import random_keys
from flagreg.dispatch import synchronising
from flagreg.dispatch.operands import finder
from flagreg.dispatch.replay.trace import (
    Address,
    Allocation,
    Descriptor,
    Held,
    Release,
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
_RESIZES = {"resize_", "as_strided_"}
_MOST_BYTES = 2**26
"""A replay keeps this much scratch to its end. With more, it frees each after its last use."""


class _NotReplayable(Exception):
    """A call did something that a replay cannot repeat."""


class _Thread(threading.local):
    tracer: "Tracer | None" = None


_thread = _Thread()


def refuse(*, at_any_depth: bool = False) -> None:
    """Marks the call that is being traced as not replayable, unless this is in a call of its."""
    if (tracer := _thread.tracer) and (at_any_depth or not tracer.in_call):
        tracer.refuse()


def is_tracing() -> bool:
    """Whether this thread is in a call that is being traced, and not in a call of its."""
    return (tracer := _thread.tracer) is not None and not tracer.in_call


def is_dry() -> bool:
    """Whether this thread is in a dry run. A cache would then hide a decision from its guards."""
    return (tracer := _thread.tracer) is not None and tracer.is_dry


def hold(tensors: Iterable[Tensor]) -> None:
    """Lets the call that is being traced use tensors which outlast it. Its key has the stream."""
    if (tracer := _thread.tracer) and not tracer.in_call:
        for tensor in tensors:
            tracer.add(tensor)
            tracer.steps.append(Held(tensor))


def _launches() -> int | None:
    return _thread.tracer.launches if _thread.tracer and is_tracing() else None


def launching(kernel: Step) -> Step:
    """Refuses a trace in which a kernel was not seen to launch anything, and had something to do.

    It may have called PyTorch's own kernel, or a vendor's Triton may launch in another way.
    """

    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        before, result = _launches(), kernel(keyset, args, kwargs)
        is_empty = isinstance(result, Tensor) and result.numel() == 0
        if before is not None and before == _launches() and not is_empty:
            refuse()
        return result

    return run


class Tracer(DispatchMode):
    """Traces one call. Unless it `may_tune`, it gives up at an autotuner, to leave timings be."""

    is_dry = False

    def __init__(
        self, op: Op, args: Args, kwargs: Kwargs, device: torch.device, *, may_tune: bool = True
    ) -> None:
        super().__init__()
        operands = finder(op.arguments)(args, kwargs)
        self._written = {t.untyped_storage() for t in finder(op.written)(args, kwargs)}
        self._harmless: int | None = None
        self._device, self._operands, self._tensors = device, len(operands), list(operands)
        self._layouts = list(map(layout_of, operands))
        self._stream = triton_hooks.stream_getter()(device.index)
        self._backend = torch_runtime.dispatch_key(device)
        self._tuned, self._constants = None if may_tune else tuners.thread.runs, dict[int, Any]()
        self.steps: list[TracedStep] = []
        self._last_step: dict[int, int] = {}
        """For each tensor's number, where in `steps` it is last used."""
        self.is_replayable, self.in_call = all(map(self._is_plain, operands)), False
        self.launches = 0
        # By `id`, with the tensor, so that its `id` is not reused. A tensor that is given twice
        # takes the number under which it is returned: its last for `out=`, and else its first.
        numbered, has_out = list(enumerate(operands)), any(a.is_out for a in op.arguments)
        self._numbers = {id(t): (n, t) for n, t in (numbered if has_out else reversed(numbered))}
        self._storages = {t.untyped_storage(): n for n, t in numbered} if self.is_replayable else {}

    def trace(self, call: Callable[[], Any]) -> tuple[Any, Trace | None]:
        """Makes the call on the stock path. Returns its result, and a trace if it has one."""
        _thread.tracer = self
        try:
            with triton_launch.watching(self.launched), self:
                result = call()
        finally:
            _thread.tracer = None
        with suppress(_NotReplayable):
            return result, self._finish(result)
        return result, None

    def refuse(self) -> None:
        self.is_replayable = False

    def _run(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return op.dispatch(*args, **kwargs)

    def _is_plain(self, tensor: Tensor) -> bool:
        is_own = type(tensor) in (Tensor, torch.nn.Parameter, Standin)
        return (
            is_own
            and tensor.device == self._device
            and not (tensor.is_complex() or tensor.is_neg())
        )

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Notes that the call cannot be replayed, and lets it go on."""
        try:
            yield
        except _NotReplayable:
            self.refuse()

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
            result = self._run(op, args, kwargs)
        except BaseException:
            self.is_replayable = False
            raise
        finally:
            self.in_call = False
        if self.is_replayable:
            with self._noting():
                if op.key.partition(".")[0] in _RESIZES and not result.is_meta:
                    self._resized(op, args, kwargs)
                elif layouts != [(layout_of(each), each.dtype) for each in inputs]:
                    raise _NotReplayable
                else:
                    self._ran(op, args, kwargs, inputs, result)
        return result

    def _resized(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        """Notes a new layout of an operand or an allocation, as `out=` may get."""
        if (tensor := args[0]) is not self._tensors[number := self._number(tensor)]:
            raise _NotReplayable
        self._layouts[number], self._storages[tensor.untyped_storage()] = layout_of(tensor), number
        if number < self._operands:  # it may have another storage now
            self._written.add(tensor.untyped_storage())
        self._called(op, args, kwargs, (None,))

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
        is_opaque &= op.name[0] != random_keys.OP
        if is_opaque or op.is_view or op.is_random or synchronising.reads_values(op, args, kwargs):
            raise _NotReplayable
        if op.returns and result is None:
            raise _NotReplayable
        fresh = [None if self._is_old(each, inputs) else self._new(each) for each in results]
        self._called(op, args, kwargs, tuple(fresh))

    def _called(
        self, op: Op, args: Args, kwargs: Kwargs, results: tuple[Allocation | None, ...]
    ) -> None:
        values = op.with_defaults(op.bind(args, kwargs))
        arguments = [self._used(value) for value in values.values()]
        self._may_write(finder(op.written)(args, kwargs))
        self.steps.append(TracedCall(op, arguments, results))

    def _may_write(self, tensors: Iterable[Tensor]) -> None:
        """Notes that the next step may change these."""
        if self._harmless is None and any(t.untyped_storage() in self._written for t in tensors):
            self._harmless = len(self.steps)

    def _is_constant(self, op: Op, inputs: list[Tensor], made: list[Any]) -> bool:
        """Whether a call is the CPU's arithmetic on the signature's numbers, such as rounding."""
        is_known = op.key == "lift_fresh.default" or all(id(t) in self._constants for t in inputs)
        on_cpu = all(each.is_cpu for each in (*inputs, *made) if isinstance(each, Tensor))
        is_defined = not (op.is_random or op.key.partition(".")[0] in _ALLOCATIONS)
        return is_known and on_cpu and is_defined

    def _is_old(self, result: Tensor | None, inputs: list[Tensor]) -> bool:
        return result is None or any(result is each for each in inputs)

    def _new(self, tensor: Tensor) -> Allocation:
        is_shared = tensor.untyped_storage() in self._storages
        if is_shared or tensor.storage_offset() or not self._is_plain(tensor):
            raise _NotReplayable
        self.add(tensor)
        return Allocation.like(tensor)

    def add(self, tensor: Tensor) -> None:
        self._numbers[id(tensor)] = len(self._tensors), tensor
        self._storages[tensor.untyped_storage()] = len(self._tensors)
        self._last_step[len(self._tensors)] = len(self.steps)
        self._tensors.append(tensor)
        self._layouts.append(layout_of(tensor))

    def _number(self, tensor: Tensor | None) -> int:
        if tensor is None:
            raise _NotReplayable
        if id(tensor) in self._numbers:
            number = self._numbers[id(tensor)][0]
        # A factory may hand on a new object for what it has allocated.
        elif (number := self._storages.get(tensor.untyped_storage(), -1)) < self._operands:
            raise _NotReplayable
        self._last_step[number] = len(self.steps)
        return number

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
        if self._tuned not in (None, tuners.thread.runs):
            self.refuse()
        if self.is_replayable and not self.in_call:
            with self._noting():
                self.steps.append(self._traced(launch))
                self.launches += 1

    def _traced(self, launch: Launch) -> TracedLaunch:
        if launch.stream != self._stream or launch.needs_scratch:
            raise _NotReplayable
        arguments = list(map(self._pointed, launch.arguments))
        places = tuple(at for at, each in enumerate(arguments) if _is_filled(each))
        packed = cuda_launch.pack(launch, lambda a: self._address(a)[:2])
        relaunch = triton_launch.relauncher(launch, self._device.index)
        return TracedLaunch(launch.kernel, relaunch, packed, launch.grid, arguments, places)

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
        is_large = isinstance(argument, int) and not self.is_dry and argument >= 2**32
        for tensor in self._tensors if is_large else ():
            storage = tensor.untyped_storage()
            if 0 <= argument - storage.data_ptr() <= storage.nbytes():  # an address, as a number
                raise _NotReplayable

    def _finish(self, returned: Any) -> Trace:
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
        harmless = len(self.steps) if self._harmless is None else self._harmless
        steps = self.steps.copy()
        scratch = {
            n: t for n, t in enumerate(self._tensors) if n >= self._operands and n not in kept
        }
        if sum(t.numel() * t.itemsize for t in scratch.values()) > _MOST_BYTES:
            for last, number in sorted(((self._last_step[n], n) for n in scratch), reverse=True):
                steps.insert(last + 1, Release(number))
                harmless += last < harmless
        return Trace(self._device, self._operands, tuple(steps), self._used(returned), harmless)


def _is_pointer(argument: Any) -> bool:
    return hasattr(argument, "data_ptr") or triton_launch.is_descriptor(argument)


def _is_filled(argument: Any) -> bool:
    """Whether a replay has to put something in a launch's argument."""
    return isinstance(argument, tuple) or is_symbolic(argument)
