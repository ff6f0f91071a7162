"""Works out a call's results without computing them, and whether PyTorch would refuse it."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from flagreg.compat.ops import Kwargs, Op
from flagreg.dispatch import refusals
from flagreg.dispatch.operands import is_expanded
from flagreg.dispatch.repairs.probe import refused_dtypes
from flagreg.dispatch.traits import Trait, traits

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_DTYPES: dict[str, dict[int, Callable[[Kwargs], torch.dtype | None]]] = {
    "native_group_norm_backward.default": {0: lambda v: v["input"].dtype},
    "native_group_norm.default": dict.fromkeys(
        (1, 2), lambda v: getattr(v["weight"], "dtype", None)
    ),
    "threshold_backward.default": {0: lambda v: torch.result_type(v["grad_output"], v["self"])},
    "_weight_norm_interface.default": {
        1: lambda v: torch.promote_types(v["g"].dtype, torch.float32)
    },
}
"""The dtypes that real kernels give some results, by position, where meta kernels give others."""
_NO_BUFFER_ON_CUDA = ("log_sigmoid_forward.default",)
_UNBATCHED_TARGETS = {"multi_margin_loss.default": 0, "multilabel_margin_loss_forward.default": 1}
"""For a target of up to this rank, real kernels give a 0-dim loss and meta kernels a vector."""


class Declined(Exception):
    """A remedy cannot serve a call, and has written nothing."""


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def orders_like(self, tensor: Tensor) -> bool:
        """Whether a tensor of this shape has these strides, wherever a stride matters."""
        pairs = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(size < 2 or wanted == found for size, wanted, found in pairs)


Layouts = tuple[Layout | None, ...] | None
"""One for each result. It is None where shapes depend on values, or a result is no tensor."""


def predict(op: Op, values: Kwargs) -> Layouts:
    """A call's results, as PyTorch lays them out.

    It declines a call that PyTorch refuses. The previous kernel then raises PyTorch's own error.
    """
    found = refusals.remembered(_ask, op, values)
    if isinstance(found, Declined):
        raise Declined(*found.args)
    return found


def _ask(op: Op, values: Kwargs) -> Layouts | Declined:
    values = values | {"generator": None} if "generator" in values else values
    if why := refused_dtypes(op, values):
        return Declined(why)
    try:
        result = refusals.run_on_meta(op, *op.unbind(values))
    except Exception as error:
        return None if refusals.needs_values(op, error) else Declined(str(error))
    results = result if isinstance(result, tuple) else (result,)
    if not all(each is None or isinstance(each, Tensor) for each in results):
        return None
    # A meta kernel may copy the strides of an expanded operand, where a real one cannot.
    distinct = (x.contiguous() if x is not None and is_expanded(x) else x for x in results)
    layouts = [None if each is None else Layout.of(each) for each in distinct]
    return tuple(_corrected(op, values, layouts))


def _corrected(op: Op, values: Kwargs, layouts: list[Layout | None]) -> list[Layout | None]:
    """Follows PyTorch's real kernels where their meta kernels differ from them."""
    for number, dtype in _DTYPES.get(op.key, {}).items():
        if layout := layouts[number]:
            layouts[number] = layout._replace(dtype=dtype(values) or layout.dtype)
    if op.key in _NO_BUFFER_ON_CUDA and layouts[1] and values["self"].is_cuda:
        layouts[1] = Layout(torch.Size([0]), (1,), layouts[1].dtype)
    most = _UNBATCHED_TARGETS.get(op.key)
    if most is not None and layouts[0] and values["target"].ndim <= most:
        layouts[0] = Layout(torch.Size(), (), layouts[0].dtype)
    operands = (values.get(name) for name in ("self", "input", "weight"))
    ranks = {each.ndim for each in operands if _is_channels_last(each)}
    for number, layout in enumerate(layouts if Trait.KEEPS_CHANNELS_LAST in traits(op) else ()):
        if layout and (rank := len(layout.shape)) in ranks:
            blank = torch.empty(layout.shape, device="meta", memory_format=_CHANNELS_LAST[rank])
            layouts[number] = layout._replace(strides=blank.stride())
    return layouts


def _is_channels_last(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or value.ndim not in _CHANNELS_LAST:
        return False
    return (
        value.is_contiguous(memory_format=_CHANNELS_LAST[value.ndim]) and not value.is_contiguous()
    )
