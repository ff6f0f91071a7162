"""How far a floating-point result may be from the reference's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.exact import sensitivity
from flagreg.testing.samples.forms import is_pointwise, without_outputs

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5}
_SLACK = 4
"""How many times the reference's own error, or the call's sensitivity, a kernel may be off by."""
_COARSE_FACTOR, _COARSE_LEAST = 8, 2**-6  # the second is well past TF32's error
_PIECES = 32

smallest_piece = 2**18
"""A process that has memory to spare raises this, to wait for the device less often."""
_scales = WeakKeyDictionary[Call, float]()


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that is always allowed: for the narrow floats, two roundings."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return _TOLERANCES.get(dtype.to_real(), 2 * torch.finfo(dtype).eps)


def pieces(*tensors: Tensor, most: int = 0) -> Iterator[tuple[Tensor, ...]]:
    """Splits tensors of one shape alike, so that arithmetic on them needs little memory."""
    shape, numel = tensors[0].shape, tensors[0].numel()
    most = most or max(numel // _PIECES, smallest_piece)
    if numel <= most:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    step = max(shape[dim] * most // numel, 1)
    for parts in zip(*(tensor.split(step, dim) for tensor in tensors), strict=True):
        yield from pieces(*parts, most=most)


def widened(tensor: Tensor) -> Tensor:
    """Casts to float64, or to float32 on a device, which may lack float64."""
    return tensor.double() if tensor.is_cpu or tensor.dtype is torch.float64 else tensor.float()


def _magnitudes(tensor: Tensor, below: float = math.inf) -> tuple[float, float]:
    """The largest magnitude and the root mean square, leaving out those that are not `below`."""
    found = []
    for (piece,) in pieces(tensor) if tensor.numel() else ():
        magnitude = (
            widened(piece.abs() if piece.is_complex() else piece).abs().nan_to_num(0, math.inf)
        )
        counted = magnitude < below
        magnitude = magnitude.where(counted, 0)
        found.append(torch.stack([magnitude.max(), magnitude.square().sum(), counted.sum()]))
    tops, squares, counts = torch.stack(found).T.tolist() if found else ([0], [0], [0])
    typical = math.sqrt(sum(squares) / max(sum(counts), 1))
    return max(tops), typical if math.isfinite(typical) else 0.0


def _scale(call: Call) -> float:
    """The largest magnitude in a call's data. It is cached, as a call may have many results."""
    if call not in _scales:
        tops = (_magnitudes(tensor)[0] for tensor in call.data.values() if tensor.numel())
        _scales[call] = max(tops, default=1.0)
    return _scales[call]


def _tolerance_of_arithmetic(call: Call) -> float:
    """That of the dtype which a pointwise call would give with no `out=`."""
    inputs = {name: v for name, v in call.arguments.items() if not call.argument(name).is_out}
    with suppress(Exception):
        return tolerance(without_outputs(Call(call.key, inputs)).run_on_meta().dtype)
    return 0


class Tolerance:
    """The error allowed in one result of one call. A `coarse` one catches only gross errors."""

    def __init__(self, call: Call, name: str, native: Tensor, *, coarse: bool = False) -> None:
        self._call, self._name, self._pointwise = call, name, is_pointwise(call.key)
        self._relative, self._largest = tolerance(native.dtype), torch.finfo(native.dtype).max
        if self._pointwise and len(call.inputs) < len(call.operands):
            # It computes in its inputs' common dtype, and only then casts to that of `out=`.
            self._relative = max(self._relative, _tolerance_of_arithmetic(call))
        if coarse:
            self._relative = max(_COARSE_FACTOR * self._relative, _COARSE_LEAST)
        top, typical = _magnitudes(native, self._largest)
        biggest = _scale(call)
        unit = min(1.0, biggest)
        if self._pointwise:
            self._floor, self._absolute = max(unit, min(1.0, top)), 0.0
            self._nan_given = any(tensor.isnan().any() for tensor in call.data.values())
        else:
            # A result that cancels to nothing keeps the rounding errors of its terms.
            self._floor = max(typical, 1e-3 * unit) if typical else min(biggest, 10.0)
            # Some ops that lack the pointwise tag pass through values near 1, as log(1 + x) does.
            self._absolute = unit * min(self._relative, torch.finfo(torch.float32).eps)

    def exceeded(self, ours: Tensor, native: Tensor, exact: Tensor | None) -> Tensor:
        """Marks the elements that are wrong. With no `exact`, these may be pieces of the result."""
        if ours.dtype.itemsize == 1:  # few ops take float8
            ours, native = ours.float(), native.float()
        truth = native if exact is None else exact
        excused = ours.isnan() & (native.isnan() | truth.isnan())
        if not self._pointwise:
            # Where a sum meets an infinity, the order of its terms decides between that and NaN.
            excused |= ~ours.isfinite() & ~native.isfinite()
        elif not self._nan_given:
            excused |= ours.isinf() & native.isnan()

        mine, theirs = self._bounded(ours), self._bounded(native)
        error = (mine - theirs).abs()
        size = theirs.where(~theirs.isnan(), self._bounded(truth)).abs().nan_to_num(0)
        allowed = self._relative * (size + self._floor)
        allowed += _SLACK * self._absolute
        if exact is not None:
            error = torch.fmin(error, (mine - self._bounded(exact)).abs())
            own_error = (native.double() - exact.double()).abs().nan_to_num(0, 0, 0)
            allowed += _SLACK * (own_error if self._pointwise else own_error.max())
        wrong = ~(error <= allowed) & ~excused
        if exact is not None and wrong.any():
            with suppress(Exception):  # a result that has been rewritten has no slope to take
                moves = sensitivity(self._call, self._name)
                if not self._pointwise:
                    moves = moves.max()
                elif moves.ndim < native.ndim:  # a complex result is compared as pairs
                    moves = moves[..., None]
                wrong &= ~(error <= allowed + _SLACK * moves)
        return wrong

    def _bounded(self, tensor: Tensor) -> Tensor:
        """Clamps an infinity to the largest float, so that rounding up to it is a small error."""
        return widened(tensor).clamp(-self._largest, self._largest)
