"""Makes up arguments for an op from its schema."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from flagreg.aten.schema import Argument
from flagreg.compat.ops import Args, Kwargs, Op

# What these do depends on the build and the machine. Sobol's kernels write out of bounds, and
# `save` and `from_file` write files.
_NEVER = re.compile(
    r"cudnn|cufft|fbgemm|miopen|mkldnn|nnpack|quantized|sobol|vulkan|^(save|from_file)\."
)
_MASKS = ("mask", "condition")
_PLAIN: dict[str, Any] = {
    "float": 0.5,
    "Scalar": 1,
    "str": "",
    "ScalarType": torch.float32,
    "Device": torch.device("cpu"),
    "Layout": torch.strided,
    "MemoryFormat": torch.contiguous_format,
}


class _Choice(NamedTuple):
    dtype: torch.dtype
    rank: int
    length: int
    """Of each list."""
    number: int
    """Each integer's value. Flags are false only with 0, and optionals are given only with 2."""


def rounds(op: Op, known: Kwargs) -> Iterator[Iterator[tuple[Args, Kwargs]]]:
    """Groups of calls to try in turn. They use what fits of a relative's `known` arguments."""
    if _NEVER.search(op.key):
        return
    shapes = itertools.product((torch.float32, torch.int64), (2, 1, 3, 4, 5, 0), (2, 1, 3))
    # Several numbers, since a kernel may return early for one of them.
    numbers = (1,) if known else (1, 2, 0)
    for dtype, rank, length in itertools.islice(shapes, 1 if known else None):
        yield (_call(op, known, _Choice(dtype, rank, length, number)) for number in numbers)


def _call(op: Op, known: Kwargs, choice: _Choice) -> tuple[Args, Kwargs]:
    args, kwargs = [], {}
    for argument in op.arguments:
        name = argument.name
        is_known = name in known and _fits(known[name], argument)
        if argument.position is not None:
            args.append(known[name] if is_known else _value(argument, choice))
        elif is_known or op.is_required(argument):
            kwargs[name] = known[name] if is_known else _value(argument, choice)
    return tuple(args), kwargs


def _fits(value: Any, argument: Argument) -> bool:
    if value is None:
        return argument.is_optional
    is_list = isinstance(value, list | tuple)
    has_tensor = any(isinstance(item, torch.Tensor) for item in (value if is_list else [value]))
    return (is_list, has_tensor) == (argument.is_list, argument.is_tensor)


def _value(argument: Argument, choice: _Choice) -> Any:
    name, shape = argument.name, (2,) * choice.rank

    def one() -> Any:
        if argument.type == "bool":
            return choice.number != 0
        if not argument.is_tensor:
            is_size = argument.is_list and ("size" in name or "shape" in name)
            return _PLAIN.get(argument.type, 2 if is_size else choice.number)
        if argument.is_index:
            return torch.zeros(shape, dtype=torch.int64)
        return torch.ones(shape, dtype=torch.bool if name in _MASKS else choice.dtype)

    if argument.is_optional and choice.number != 2:
        return None
    return [one() for _ in range(choice.length)] if argument.is_list else one()
