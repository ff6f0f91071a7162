"""Finds the tensors in a call, with the places to look worked out from the schema beforehand."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat.ops import Args, Kwargs

Finder = Callable[[Args, Kwargs], list[Tensor]]


def finder(arguments: Iterable[Argument]) -> Finder:
    """Returns what collects the tensors of these arguments, those in lists too."""
    places = [(a.position, a.name) for a in arguments if a.is_tensor]

    def find(args: Args, kwargs: Kwargs) -> list[Tensor]:
        found = []
        for position, name in places:
            value = args[position] if position is not None and position < len(args) else None
            if value is None:
                value = kwargs.get(name)
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, list | tuple):
                found += [item for item in value if isinstance(item, Tensor)]
        return found

    return find


def span(size: Any, stride: Any) -> int:
    """The number of elements from a layout's first to its last."""
    return 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))


def is_expanded(tensor: Tensor) -> bool:
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in layout)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's elements fill its span, in any order."""
    return not is_expanded(tensor) and span(tensor.shape, tensor.stride()) == tensor.numel()


def has_aligned_strides(tensor: Tensor) -> bool:
    size = tensor.element_size()
    return all(stride == 1 or not stride * size % 16 for stride in tensor.stride())
