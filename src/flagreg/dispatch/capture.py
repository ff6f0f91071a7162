"""Runs a provider's kernel under graph capture, where waiting for the device ruins the graph."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from flagreg.compat import triton_launch, tuners
from flagreg.compat.ops import Args, Kwargs, Op, op_of
from flagreg.compat.torch_runtime import DispatchMode, tree_leaves
from flagreg.dispatch import synchronising
from flagreg.dispatch.operands import finder

_DRAWS_IF = frozenset({"dropout", "dropout_p", "train", "training"})


class WouldSynchronise(BaseException):
    """Stops a kernel. It is no Exception, so that a kernel's own handlers let it through."""


class _HostData(TorchFunctionMode):
    """Stops the copies that `torch.tensor` and its like hide from dispatch modes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if synchronising.uploads_python_data(func, args, kwargs or {}):
            raise WouldSynchronise(func.__name__)
        return func(*args, **(kwargs or {}))


class _Guard(DispatchMode):
    """Stops a kernel just before an op that synchronises, and notes if `targets` were written."""

    def __init__(self, targets: list[Tensor], backend: str) -> None:
        super().__init__()
        self._storages, self._backend = {t.untyped_storage() for t in targets}, backend
        self.may_have_written = False

    def _note(self, tensors: Any) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
        self.may_have_written |= not self._storages.isdisjoint(storages)

    def on_launch(self, launch: triton_launch.Launch) -> None:
        self._note(map(triton_launch.tensor_behind, tree_leaves(launch.arguments)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if op.has_kernel("CompositeImplicitAutograd") and not op.has_kernel(self._backend):
            with self:  # such as `to` or `is_nonzero`, whose parts tell
                return op.decompose(*args, **kwargs)
        if synchronising.synchronises(op, args, kwargs):
            raise WouldSynchronise(op.key)
        if self._storages and not op.is_view:
            self._note(finder(op.written)(args, kwargs))
        return op.dispatch(*args, **kwargs)


def _updated(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The written operands whose old values matter. Any other `out=` can be written again."""
    inputs = finder(a for a in op.arguments if not a.is_out)(args, kwargs)
    written = finder(op.written)(args, kwargs)
    return [w for w in written if any(w.untyped_storage() is i.untyped_storage() for i in inputs)]


def draws(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call draws random numbers. Attention is a random op even with no dropout."""
    if not op.is_random:
        return False
    call = op.with_defaults(op.bind(args, kwargs))
    return all(call[name] is None or call[name] for name in _DRAWS_IF & call.keys())


def run(op: Op, kernel: Callable[..., Any], args: Args, kwargs: Kwargs, backend: str) -> Any:
    """Runs a kernel, with no autotuner timing anything.

    If it is about to synchronise, this raises `WouldSynchronise`, and the call can be made again on
    another kernel: what has been captured of it changes no operand.
    """
    targets = _updated(op, args, kwargs)
    guard = _Guard(targets, backend)
    launches = triton_launch.watching(guard.on_launch) if targets else nullcontext()
    try:
        with tuners.without_timing(), launches, _HostData(), guard:
            return kernel(*args, **kwargs)
    except WouldSynchronise as stop:
        if not guard.may_have_written:
            raise
        raise RuntimeError(
            f"{op.key} cannot be captured: its kernel synchronises in {stop}, after it may have "
            "written an operand. Exclude it with `when = { capturing = true }`"
        ) from None
