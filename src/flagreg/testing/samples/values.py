"""Variations of a call's values."""

import math
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from flagreg.compat.numbers import NUMBERS
from flagreg.testing.calls import Call
from flagreg.testing.samples.forms import Inapplicable, is_pointwise, with_outputs

# What a forward pass saves for its backward. CUDA keeps these in float32 for half-precision data.
STATISTICS = re.compile(r"mean|rstd|(save|running)_\w+|saved_norms")
# The Scalar arguments that stand for data, unlike `alpha` or `p`.
DATA_SCALARS = (
    "self",
    "other",
    "value",
    "fill_value",
    "s",
    "min",
    "max",
    "element",
    "test_element",
)
# exp() of these overflows float32, and half of it does not.
_EDGES = (89.0, -89.0)


def floats(call: Call) -> dict[str, Tensor]:
    """The operands whose values may change. What a backward saved stays, if it must agree."""
    found = {at: t for at, t in call.data.items() if t.is_floating_point() and t.numel()}
    if "backward" in call.key and not (is_pointwise(call.key) and len(found) == 2):
        return dict(list(found.items())[:1])
    return {at: tensor for at, tensor in found.items() if not STATISTICS.fullmatch(at)}


def large(call: Call, target: str) -> Call:
    """Scales floats until products overflow float16, and takes integers near their limits."""
    changes = {at: t * (400 / t.abs().max().clamp(min=1e-2)) for at, t in floats(call).items()}
    if changes:
        return planted(_EDGES)(call.having(changes), target)
    if not (places := integers(call)):
        raise Inapplicable
    if (dtype := call.data[places[0]].dtype).itemsize < 4:
        return call.having({at: call.data[at] * (torch.iinfo(dtype).max // 10) for at in places})
    return shifted(call, places, 2**40 if dtype is torch.int64 else 2**20, lambda tensor: tensor)


def cancelling(call: Call, target: str) -> Call:
    """Gives products that overflow float16, with alternating signs so that sums do not."""
    found = floats(call)
    if len(found) < 2:
        raise Inapplicable
    *others, last = found
    signs = torch.ones_like(found[last])
    for dim, size in enumerate(signs.shape):
        signs.movedim(dim, -1).mul_(1 - 2 * (torch.arange(size) % 2))
    return call.having({at: torch.full_like(found[at], 300) for at in others} | {last: signs * 300})


def rounded(call: Call, target: str) -> Call:
    """Rounds to halves, for ties and zeros. In float64, some differ past float32's digits."""

    def halves(tensor: Tensor) -> Tensor:
        return (tensor / 2).round() / 2 * (1 + torch.randint_like(tensor, 2) * 1e-9)

    return call.having({place: halves(tensor) for place, tensor in floats(call).items()})


def planted(values: Iterable[float]) -> Callable[[Call, str], Call]:
    def apply(call: Call, target: str) -> Call:
        changes = {}
        # A transposed convolution may or may not multiply its filter by the zeros of padding.
        count = 1 if call.value("transposed") or "conv_transpose" in call.key else 2
        for number, (place, tensor) in enumerate(list(floats(call).items())[:count]):
            flat = tensor.flatten().clone()
            for order, value in enumerate(values, 1):
                flat[(order * flat.numel() // 3 + number) % flat.numel()] = value
            changes[place] = flat.view(tensor.shape)
        return call.having(changes)

    return apply


def multiples(call: Call, target: str) -> Call:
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


def ignored_target(call: Call, target: str) -> Call:
    """Adds an ignored label, beside the cell that a kernel would hit by taking it for a class."""
    labels, scores = call.arguments["target"].clone(), call.arguments["self"]
    labels[0], labels[1] = scores.size(1) - 1, -1
    return call.having({"target": labels, "ignore_index": -1})


def shifted(call: Call, places: list[str], by: int, base: Callable[[Tensor], Tensor]) -> Call:
    """Gives some integer operands the values `base(operand) + by`."""

    def plus(by: int) -> Call:
        return call.having({place: base(call.data[place]) + by for place in places})

    # Some ops, such as `bincount`, allocate by their operands' values.
    near, far = (with_outputs(plus(by)).run_on_copies() for by in (16, 32))
    if isinstance(near, Tensor) and near.shape != far.shape:
        raise Inapplicable
    return plus(by)


def integers(call: Call) -> list[str]:
    kinds = {at: t.dtype for at, t in call.data.items() if t.dtype is not torch.bool}
    return [at for at, d in kinds.items() if not (d.is_floating_point or d.is_complex)][:2]


def neighbours(call: Call, target: str) -> Call:
    """Gives integers that lie within 3 of a power of two, where floats cannot tell them apart."""
    power = 2 ** int(target)
    numbers = [name for name in DATA_SCALARS if type(call.arguments.get(name)) in NUMBERS]
    if places := integers(call):
        call = shifted(call, places, power, lambda tensor: tensor % 4)
    return call.having(dict.fromkeys(numbers, power + 1))


def tiny(call: Call, target: str) -> Call:
    """Scales floats down, until an epsilon outweighs them and `exp(x) - 1` loses their digits."""
    return call.having({place: tensor * 2**-16 for place, tensor in floats(call).items()})


def fractional(call: Call, target: str) -> Call:
    """Gives zeros, fractions and small numbers, which every dtype has a defined conversion for."""
    cycle = torch.tensor([0.5, 0.0, 2.0, 0.25, 1.75, 37.0, 0.875])

    def filled(tensor: Tensor) -> Tensor:
        return cycle[torch.arange(tensor.numel()) % len(cycle)].view(tensor.shape).to(tensor.dtype)

    inexact = (at for at, t in call.data.items() if t.is_floating_point() or t.is_complex())
    return call.having({place: filled(call.data[place]) for place in inexact})


def first_data(call: Call) -> tuple[str, Tensor]:
    for place, tensor in call.data.items():
        if tensor.numel():
            return place, tensor
    raise Inapplicable


def uniform(call: Call, target: str) -> Call:
    """Makes the first data all 0 or all 1. The cells around it are then the opposite."""
    place, tensor = first_data(call)
    return call.having({place: torch.full_like(tensor, int(target))})


def one_cell(call: Call, target: str) -> Call:
    """As `uniform`, but for the last element, which alone decides `any`, `max` and their like."""
    place, tensor = first_data(uniform(call, target))
    tensor[(-1,) * tensor.ndim] = 1 - int(target)
    return call.having({place: tensor})


def positive(call: Call, target: str) -> Call:
    """Makes floats close to one number, so that a sum grows with its length."""
    found = floats(call).items()
    return call.having({at: torch.empty_like(t).uniform_(0.9, 1) * int(target) for at, t in found})


def ignored_nan(call: Call, target: str) -> Call:
    """Sets a factor such as `beta` to 0, and fills the operand that it scales with NaN."""
    place, tensor = first_data(call)
    return call.having({target: 0, place: torch.full_like(tensor, math.nan)})


def with_imaginary(tensor: Tensor) -> Tensor:
    """Gives a tensor that was cast from a real one an imaginary part."""
    if not tensor.is_complex():
        return tensor
    return torch.complex(tensor.real, tensor.real.flatten().roll(1).view(tensor.shape) / 2)
