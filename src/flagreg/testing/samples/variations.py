"""The kinds of variation. A step is `kind` or `kind:target`, and makes a new call from an old."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.samples import shapes
from flagreg.testing.samples.forms import Inapplicable, with_outputs

# What a forward pass saves for its backward. CUDA keeps these in float32 for half-precision data.
STATISTICS = re.compile(r"mean|rstd|(save|running)_\w+|saved_norms")
# exp() of these overflows float32, and half of it does not.
_EDGES = (89.0, -89.0)


class Stage(IntEnum):
    """The order that steps are applied in."""

    SHAPE = 1
    TYPE = 2
    VALUE = 3
    LAYOUT = 4
    """`out=` tensors exist from here on."""


@dataclass(frozen=True)
class Kind:
    stage: Stage
    apply: Callable[[Call, str], Call]


def _each(change: Callable[[Tensor], Tensor]) -> Callable[[Call, str], Call]:
    """Changes the operand at the target, or with no target every operand."""

    def apply(call: Call, target: str) -> Call:
        return (
            call.having({target: change(call.operands[target])}) if target else call.mapped(change)
        )

    return apply


def _resize(call: Call, target: str) -> Call:
    pairs = (pair.split("=") for pair in target.split(","))
    return shapes.resized(call, {int(old): int(new) for old, new in pairs})


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    dims = list(reversed(range(tensor.ndim)))
    return tensor.permute(dims).contiguous().permute(dims)


def _sliced(tensor: Tensor) -> Tensor:
    """Lays a tensor out as every other column of a wider one."""
    if not tensor.ndim:
        return tensor
    wider = torch.ones(*tensor.shape[:-1], 2 * tensor.size(-1), dtype=tensor.dtype)
    return wider[..., ::2].copy_(tensor)


def _misaligned(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def _expanded(call: Call, target: str) -> Call:
    """Expands one value to every element, as the gradient of a sum does."""
    if call.writes(target):
        raise Inapplicable
    tensor = call.inputs[target]
    return call.having({target: shapes.first_element(tensor).expand(tensor.shape)})


def _out_of_shape(call: Call, target: str) -> Call:
    def misfit(tensor: Tensor) -> Tensor:
        return tensor.new_ones(0 if target == "empty" else (tensor.numel() + 1, 2))

    return call.having({at: misfit(t) for at, t in call.operands.items() if at not in call.inputs})


def _mixed(call: Call, target: str) -> Call:
    place, _, name = target.partition("=")
    dtype = getattr(torch, name)
    if place == "statistics":
        return call.having(
            {at: t.to(dtype) for at, t in call.data.items() if STATISTICS.fullmatch(at)}
        )
    if place not in call.operands:
        return call.having({place: dtype})
    tensor = call.operands[place]
    if tensor.is_floating_point() and not dtype.is_floating_point:
        tensor = tensor.abs().ceil() * tensor.sign()  # no new zeros to divide by
    return call.having({place: tensor.to(dtype)})


def _number(call: Call, target: str) -> Call:
    """Passes a Python number, for a tensor or for a Scalar of another type."""
    place, _, kind = target.partition("=")
    return call.having({place: {"float": 2.3, "int": 3}[kind]})


def _fractions(call: Call, target: str) -> Call:
    scalars = [a.name for a in call.op.arguments if a.type == "Scalar"]
    given = {name: value for name, value in call.arguments.items() if name in scalars}
    return call.having({k: v * 0.75 for k, v in given.items() if type(v) in (int, float)})


def _cpu_scalar(call: Call, target: str) -> Call:
    if call.writes(target) or len(call.inputs) < 2 or call.on_cpu:
        raise Inapplicable
    return replace(_each(shapes.first_element)(call, target), on_cpu=frozenset({target}))


def _floats(call: Call) -> dict[str, Tensor]:
    """The operands whose values may change. What a backward op was given to save stays as it is."""
    found = {at: t for at, t in call.data.items() if t.is_floating_point() and t.numel()}
    if "backward" in call.key:
        return dict(list(found.items())[:1])
    return {at: tensor for at, tensor in found.items() if not STATISTICS.fullmatch(at)}


def _large(call: Call, target: str) -> Call:
    """Scales floats until products overflow float16, or shifts integers past float32's digits."""
    changes = {at: t * (400 / t.abs().max().clamp(min=1e-2)) for at, t in _floats(call).items()}
    if changes:
        return _planted(_EDGES)(call.having(changes), target)
    integers = [at for at, tensor in call.data.items() if tensor.dtype is torch.int64][:2]

    def shifted(by: int) -> Call:
        return call.having({place: call.data[place] + by for place in integers})

    # Some ops, such as `bincount`, allocate by their operands' values.
    near, far = (with_outputs(shifted(by)).run_on_copies() for by in (16, 32))
    if isinstance(near, Tensor) and near.shape != far.shape:
        raise Inapplicable
    return shifted(2**40)


def _cancelling(call: Call, target: str) -> Call:
    """Gives products that overflow float16, with alternating signs so that sums do not."""
    floats = _floats(call)
    if len(floats) < 2:
        raise Inapplicable
    *others, last = floats
    signs = torch.ones_like(floats[last])
    for dim, size in enumerate(signs.shape):
        signs.movedim(dim, -1).mul_(1 - 2 * (torch.arange(size) % 2))
    return call.having(
        {at: torch.full_like(floats[at], 300) for at in others} | {last: signs * 300}
    )


def _rounded(call: Call, target: str) -> Call:
    """Rounds to halves, for ties and zeros. In float64, some differ past float32's digits."""

    def halves(tensor: Tensor) -> Tensor:
        return (tensor / 2).round() / 2 * (1 + torch.randint_like(tensor, 2) * 1e-9)

    return call.having({place: halves(tensor) for place, tensor in _floats(call).items()})


def _planted(values: Iterable[float]) -> Callable[[Call, str], Call]:
    def apply(call: Call, target: str) -> Call:
        changes = {}
        for number, (place, tensor) in enumerate(list(_floats(call).items())[:2]):
            flat = tensor.flatten().clone()
            for order, value in enumerate(values, 1):
                flat[(order * flat.numel() // 3 + number) % flat.numel()] = value
            changes[place] = flat.view(tensor.shape)
        return call.having(changes)

    return apply


def _multiples(call: Call, target: str) -> Call:
    """Makes `self` an exact multiple of `other`, so a remainder is 0 and a quotient is whole."""
    dividend, divisor = call.arguments.get("self"), call.arguments.get("other")
    if not isinstance(dividend, Tensor) or divisor is None or dividend.dtype is torch.bool:
        raise Inapplicable
    if isinstance(divisor, Tensor):
        divisor = torch.randint(2, 8, divisor.shape).to(divisor.dtype)
    else:
        divisor = type(divisor)(3)
    factors = torch.randint(-30, 31, dividend.shape)
    return call.having({"self": (factors * divisor).to(dividend.dtype), "other": divisor})


def _ignored(call: Call, target: str) -> Call:
    """Adds an ignored label, beside the cell that a kernel would hit by taking it for a class."""
    labels, scores = call.arguments["target"].clone(), call.arguments["self"]
    labels[0], labels[1] = scores.size(1) - 1, -1
    return call.having({"target": labels, "ignore_index": -1})


KINDS = {
    "empty": Kind(Stage.SHAPE, _resize),
    "size-1": Kind(Stage.SHAPE, _resize),
    "several-blocks": Kind(Stage.SHAPE, _resize),
    "smaller": Kind(Stage.SHAPE, _resize),
    "broadcasting": Kind(Stage.SHAPE, shapes.broadcast),
    "lower-rank": Kind(Stage.SHAPE, shapes.lower_rank),
    "0-dim": Kind(Stage.SHAPE, _each(shapes.first_element)),
    "cpu-scalar": Kind(Stage.TYPE, _cpu_scalar),
    "python-scalar": Kind(Stage.TYPE, _number),
    "fractions": Kind(Stage.TYPE, _fractions),
    "mixed-dtypes": Kind(Stage.TYPE, _mixed),
    "absent": Kind(Stage.TYPE, lambda call, name: call.having({name: None})),
    "flag": Kind(Stage.TYPE, lambda call, name: call.having({name: not call.value(name)})),
    "exact-multiples": Kind(Stage.VALUE, _multiples),
    "large": Kind(Stage.VALUE, _large),
    "cancelling": Kind(Stage.VALUE, _cancelling),
    "ignored-target": Kind(Stage.VALUE, _ignored),
    "ties": Kind(Stage.VALUE, _rounded),
    "nan": Kind(Stage.VALUE, _planted([math.nan])),
    "infinity": Kind(Stage.VALUE, _planted([math.inf, -math.inf])),
    "out-dtype": Kind(Stage.LAYOUT, _mixed),
    "out-shape": Kind(Stage.LAYOUT, _out_of_shape),
    "transposed": Kind(Stage.LAYOUT, _each(_transposed)),
    "sliced": Kind(Stage.LAYOUT, _each(_sliced)),
    "expanded": Kind(Stage.LAYOUT, _expanded),
    "misaligned": Kind(Stage.LAYOUT, _each(_misaligned)),
}
