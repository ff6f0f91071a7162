"""Sends an aten matrix product to a vendored `linear` kernel, when its route allows."""

from collections.abc import Callable

from torch import Tensor

from flagreg import envelope
from flagreg.runtime.admission import Admission
from flagreg.runtime.dispatcher import Args, Kwargs
from flagreg.runtime.graphs import capture_test
from flagreg.runtime.vendored import VendoredKernel

_Operands = tuple[Tensor, Tensor, Tensor | None] | None


def _mm(x: Tensor, right: Tensor) -> _Operands:
    return (x, right.t(), None) if x.ndim == right.ndim == 2 else None


def _addmm(
    bias: Tensor, x: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> _Operands:
    return (x, right.t(), bias) if x.ndim == right.ndim == 2 and alpha == beta == 1 else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Operands:
    return (x.flatten(0, -2), weight, bias) if x.ndim >= 2 and x.is_contiguous() else None


# Each op's arguments as those of `linear`, and the place of the operand that shapes its result.
_FORMS: dict[str, tuple[Callable[..., _Operands], int]] = {
    "mm.default": (_mm, 0),
    "addmm.default": (_addmm, 1),
    "linear.default": (_linear, 0),
}


def to(kernel: VendoredKernel, key: str) -> Callable[[Args, Kwargs], Tensor | None]:
    """A function that runs a call to `key` on the kernel, or else returns None."""
    assert kernel.spec.route is not None
    within, (convert, place) = kernel.spec.route.within, _FORMS[key]
    # Autograd is above this route, and differentiates the aten op.
    limits = [x for x in kernel.limits if not isinstance(x.rule, envelope.ForwardOnly)]
    admission = Admission(kernel.interface, [*limits, *envelope.limits(within)], kernel.stack)
    capturing = capture_test(kernel.host)

    def attempt(args: Args, kwargs: Kwargs) -> Tensor | None:
        if within.capturing and not capturing():  # the usual answer, at the least cost
            return None
        operands = convert(*args, **kwargs)
        if operands is None or admission.objections(operands):
            return None
        result = kernel.launch(operands, (len(operands[0]), len(operands[1])))
        rows = args[place].shape[:-1]
        return result if len(rows) == 1 else result.unflatten(0, rows)

    return attempt
