"""The custom ops that differentiate an attention kernel which declares a `backward`.

They are two opaque ops, so `torch.compile` traces through both without a break.
"""

from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.dispatch.vendored import last_activated
from flagreg.errors import EnvelopeError

_ROWS = 128
_OPTIONS = "bool causal, float scale, str layout, str backend"
_library = torch.library.Library("flagreg", "FRAGMENT")


def _stats(q: Tensor, layout: str) -> Tensor:
    batch, heads, queries = (q.size(layout.index(axis)) for axis in "bhs")
    return q.new_empty((batch, heads, (queries + _ROWS - 1) // _ROWS * _ROWS), dtype=torch.float32)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, layout: str, backend: str
) -> tuple[Tensor, Tensor]:
    kernel, options = last_activated[backend], (causal, scale, layout)
    if objections := kernel.objections((q, k, v, *options), training=True):
        raise EnvelopeError(kernel.label, objections)
    stats = _stats(q, layout)
    return kernel.run((q, k, v, *options), stats=stats), stats


def _backward(*given: Any) -> tuple[Tensor, ...]:
    *tensors, causal, scale, layout, backend = given
    kernel = last_activated[backend]
    with kernel.on_device(tensors[0].device):
        return tuple(kernel.backward(*tensors, causal=causal, scale=scale, layout=layout))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    found = torch.ops.flagreg.attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *found, None, None, None, None


def _only_once(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("the backward of a vendored attention kernel has no derivative")


def _define(name: str, signature: str, function: Any, fake: Any) -> None:
    _library.define(
        name + signature, tags=(torch.Tag.pt2_compliant_tag, torch_runtime.EXACT_STRIDES)
    )
    _library.impl(name, torch_runtime.untraced(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagreg::{name}", fake, lib=_library)


_define(
    "attention_forward",
    f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    _forward,
    lambda q, k, v, causal, scale, layout, backend: (q.new_empty(q.shape), _stats(q, layout)),
)
_define(
    "attention_backward",
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda grad, *rest: tuple(each.new_empty(each.shape) for each in rest[:3]),
)
torch.library.register_autograd(
    "flagreg::attention_forward", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd("flagreg::attention_backward", _only_once, lib=_library)


def attention(args: tuple[Any, ...], backend: str) -> Tensor:
    """Takes the interface's arguments, with a number for the scale."""
    result: Tensor = torch.ops.flagreg.attention_forward(*args, backend)[0]
    return result
