"""Makes a call once more with symbolic sizes and numbers, so that its trace serves other values.

Nothing is allocated or launched. The result is kept only if, at the call's own values, it is the
very trace that the real call left.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime, triton_launch
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.compat.symbolic import identity, numbers, tensors
from flagreg.compat.symbolic.numbers import Unsupported
from flagreg.compat.symbolic.program import Number, Program, Recorder
from flagreg.compat.triton_launch import Argument, Grid, Launch
from flagreg.dispatch import signature
from flagreg.dispatch.operands import finder, span
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.replay.trace import Held, Trace, TracedLaunch, TracedStep

_OPEN = (int, float)


class Diverted(BaseException):
    """Ends a dry run that has reached the op's previous kernel."""


class _DryTracer(tracing.Tracer):
    is_dry = True

    def __init__(self, standins: tensors.Standins, real: Trace | None, *how: Any) -> None:
        super().__init__(*how)
        self._standins = standins
        self._launches = (s for s in (real.steps if real else ()) if type(s) is TracedLaunch)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if tensors.is_device_query(func):
            return args[0].place
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _run(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return self._standins.call(op, args, kwargs, self._device)

    def refuse(self) -> None:
        raise Unsupported("the call cannot be replayed")

    def launched(self, launch: Launch) -> None:
        raise Unsupported("a kernel was about to be launched")

    def would_launch(self, grid: Grid, given: Sequence[Argument]) -> None:
        """Takes the real call's next kernel, with guards for all that Triton compiled it for."""
        if (real := next(self._launches, None)) is None:
            raise Unsupported("the real call made fewer launches")
        if len(real.arguments) < len(given):  # some launchers leave the constants out
            given = [argument for argument in given if not argument.is_constant]
        for argument in given:
            for each in torch_runtime.tree_leaves(argument.value):
                self._specialise(each, argument.is_specialised)
        super().launched(Launch(real.kernel, grid, self._stream, tuple(a.value for a in given)))

    def _specialise(self, argument: Any, is_specialised: bool) -> list[bool]:
        """Asks what Triton does of an argument. Each question leaves a guard."""
        if hasattr(argument, "data_ptr"):
            answers = [argument.data_ptr() % 16 == 0]
            if limit := signature.SMALL_STORAGE:
                whole = self._tensors[self._number(triton_launch.tensor_behind(argument))]
                end = whole.storage_offset() + span(whole.shape, whole.stride())
                answers.append(end * whole.itemsize < limit)
            return answers
        if not (numbers.is_symbolic(argument) and isinstance(argument, int)):
            return []
        is_narrow = -(2**31) <= argument < 2**31
        return [is_narrow, argument == 1, argument % 16 == 0] if is_specialised else [is_narrow]


def _substituted(value: Any, function: Any) -> Any:
    """Part of a trace, with a function of each symbolic number in its place."""
    if numbers.is_symbolic(value):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_substituted(item, function) for item in value]
        is_named = hasattr(value, "_fields")
        return type(value)(*items) if is_named else items if type(value) is list else tuple(items)
    if isinstance(value, Trace | TracedStep):
        names = () if type(value) is Held else (field.name for field in fields(value))
        return replace(value, **{n: _substituted(getattr(value, n), function) for n in names})
    return value


class DryRun:
    """It is made before the real call, which may resize an operand. It raises `Unsupported`."""

    def __init__(
        self,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        given: Sequence[Number],
        varying: Sequence[bool],
        device: torch.device,
    ) -> None:
        self._op, self._device, self._values = op, device, op.bind(args, kwargs)
        self._recorder, self._standins = Recorder(given, varying), tensors.Standins()
        operands = finder(op.arguments)(args, kwargs)
        is_lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in operands)
        self._is_possible = not is_lazy and signature.numbers(op, args, kwargs) == given
        self._ranks = [tensor.ndim for tensor in operands]

    def generalised(self, real: Trace | None, step: Step, keyset: Any) -> Trace:
        """The real call's trace, for all the sizes and numbers that pass its program's guards."""
        if real is None:
            raise Unsupported("the call cannot be replayed")
        with suppress(Diverted), self._running():
            if _substituted(trace := self._trace(real, step, keyset), numbers.sample) == real:
                general: Trace = _substituted(trace, numbers.in_register)
                return replace(general, program=self._recorder.program())
        raise Unsupported("it took other steps than the real call")

    def guards(self, step: Step, keyset: Any) -> Program:
        """The guards under which a step reaches the op's previous kernel."""
        try:
            with self._running():
                self._trace(None, step, keyset)
        except Diverted:
            return self._recorder.program()
        raise Unsupported("it took other steps than the real call")

    @contextmanager
    def _running(self) -> Iterator[None]:
        if not self._is_possible:
            raise Unsupported("its operands have no stand-ins")
        try:
            with numbers.recording(), torch_runtime.below_modes():
                yield
        except Exception as error:
            raise Unsupported(f"it raised {error!r}") from error

    def _trace(self, real: Trace | None, step: Step, keyset: Any) -> Trace | None:
        args, kwargs = self._op.unbind(self._symbolic())
        tracer = _DryTracer(self._standins, real, self._op, args, kwargs, self._device)
        with triton_launch.intercepting(tracer.would_launch), identity.watching():
            return tracer.trace(partial(step, keyset, args, kwargs))[1]

    def _symbolic(self) -> Kwargs:
        """The call's arguments, with the program's inputs in the places of its numbers."""
        inputs, ranks = list(map(numbers.wrap, self._recorder.inputs)), iter(self._ranks)
        ints = (each for each in inputs if isinstance(each, int))
        floats = (each for each in inputs if isinstance(each, float))

        def symbolic(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(symbolic, value))
            if isinstance(value, Tensor):
                sizes, strides = (list(islice(ints, rank)) for rank in [next(ranks)] * 2)
                return self._standins.of(value, sizes, strides, next(ints))
            return next(ints if type(value) is int else floats) if type(value) in _OPEN else value

        values, everything = self._values.copy(), self._op.with_defaults(self._values)
        for name in signature.with_numbers(self._op):
            # The dispatcher leaves a default out, which other calls of the family may give.
            value = symbolic(everything[name])
            if name in values or any(map(numbers.is_symbolic, torch_runtime.tree_leaves(value))):
                values[name] = value
        return values
