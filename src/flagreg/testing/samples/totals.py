"""Data whose sums, products and counts leave its own dtype's range."""

from contextlib import suppress

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, values


def combines_elements(call: Call) -> bool:
    """Whether an op computes on several elements at once, and does not just move or pick them."""
    if forms.is_pointwise(call.key) or forms.is_random(call) or not call.data:
        return False
    if (
        "backward" in call.key
        or call.op.arguments[0].is_written
        or len(call.data) < len(call.inputs)
    ):
        return True  # it may add up only where indices repeat or windows overlap
    with suppress(Exception):
        result = forms.with_outputs(call).run_on_copies()
        first = result if isinstance(result, Tensor) else result[0]
        given = torch.cat([torch.zeros(1), *(t.flatten() for t in call.data.values())])
        return not (first.dtype is given.dtype and torch.isin(first, given).all())
    return False


def along(call: Call, target: str) -> Call:
    """Makes every operand three-dimensional and long in one dimension, which becomes `dim`."""
    dim, length = map(int, target.split("="))
    shape = [2, 3]
    shape.insert(dim, length)

    def drawn(tensor: Tensor) -> Tensor:
        return tensor.flatten()[torch.randint(tensor.numel(), shape)]

    return call.mapped(drawn).having({"dim": [dim] if call.argument("dim").is_list else dim})


def has_one_dimension(call: Call) -> bool:
    """Whether `along` suits a call."""
    is_alike = len({tensor.shape for tensor in call.inputs.values()}) == 1
    return is_alike and any(argument.name == "dim" for argument in call.op.arguments)


def near_limit(call: Call, target: str) -> Call:
    """Makes data positive, and over half of its dtype's largest value."""
    place, tensor = values.first_data(call)
    if tensor.dtype is torch.bool:
        return call.having({place: torch.ones_like(tensor)})
    if tensor.is_floating_point():
        if tensor.dtype is not torch.float16:  # its total has no wider range to be kept in
            raise forms.Inapplicable
        most = torch.finfo(tensor.dtype).max
        return call.having({place: torch.empty_like(tensor).uniform_(0.6 * most, 0.9 * most)})
    # Odd numbers keep a product that wraps from becoming 0.
    least = torch.iinfo(tensor.dtype).max * 3 // 5 | 1
    return values.shifted(call, values.integers(call), least, lambda each: each % 8 * 2)


def returning(call: Call, target: str) -> Call:
    """Gives floats whose running total along a dimension overflows, and then comes back."""
    place, tensor = values.first_data(call)
    dim, most = int(target), torch.finfo(tensor.dtype).max
    length = tensor.size(dim)
    if "prod" in call.key:
        row = torch.ones(length)
        row[:2], row[-2:] = 2 * most**0.5, 0.5 / most**0.5
    else:
        row = torch.full((length,), 0.6 * most)
        row[(length + 1) // 2 :] *= -1
    cells = torch.empty_like(tensor)
    cells.movedim(dim, -1).copy_(row)
    factors = {at: torch.ones_like(t) for at, t in values.floats(call).items()}
    return call.having(factors | {place: cells})
