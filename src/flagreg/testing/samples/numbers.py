"""Python numbers that a call's dtype cannot hold, with the data that shows how they were taken."""

import ast
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, shapes
from flagreg.testing.samples.values import STATISTICS

_NUMBERS: dict[str, dict[str, tuple[float, ...]]] = {
    "beyond-range": {
        "float16": (65536, -1e5),
        "bfloat16": (-3.4e38,),
        "float32": (1e39,),
        "int8": (300,),
        "uint8": (300.5, -3),
        "int16": (-70000,),
        "int32": (2**32 + 5,),
        "bool": (256,),
    },
    # Of each pair of fractions, one rounds up and the other down. 3 and 2.0 are exact, but have
    # another kind than the data, which may decide the dtype of the arithmetic.
    "between-values": {
        "float16": (0.1, 0.3, 1e-8, 2049, 3),
        "bfloat16": (0.1, 0.7, 257),
        "float32": (0.1, 2**40 + 2),
        "int32": (2.5,),
        "int64": (2.0,),
    },
}
# The data's dtype, and a number in a 0-dim tensor, whose own dtype does not count in promotion.
# If that is on the device and beyond float16's range, PyTorch's own kernels differ.
_AS_TENSORS = (
    ("beyond-range", "float16", "65536,int64,cpu"),
    ("between-values", "float16", "0.1,float32,device"),
    ("beyond-range", "float16", "65536,float32,cpu"),
    ("between-values", "float16", "0.3,float32,cpu"),
    ("between-values", "bfloat16", "0.1,float32,device"),
    ("beyond-range", "int8", "300,int16,cpu"),
    ("beyond-range", "int8", "300,int16,device"),
)
# These say which function is computed, and meet no data.
_PARAMETERS = ("p", "ord", "correction", "eps", "norm_type")
_FLOAT_DATA = ("value", "nan", "posinf", "neginf")
# By family, the ends of the steps on which PyTorch's kernels differ. Unlike the CPU, a GPU rounds a
# divisor that is on the device, inverts one that is not in float64, checks a fill that is not, and
# keeps the exponent of a list in float32.
_DISPUTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("div", "divide", "true_divide", "floor_divide"), ("device", "1e+39")),
    "fill": ("cpu",),
    "_foreach_pow": ("",),
}
_PRODUCTS = ("kron", "vdot", "matmul", "inner", "linalg_cross")
_SEARCHES = ("isin", "bucketize", "searchsorted")


def _is_elementwise(call: Call) -> bool:
    """Some aliases lack the pointwise tag."""
    if not call.data or call.data.keys() != call.inputs.keys() or call.key.startswith("_foreach"):
        return False
    has_two_sides = "other" in call.arguments and call.inputs.keys() <= {"self", "other"}
    has_two_sides &= family(call.key) not in _PRODUCTS
    return forms.is_pointwise(call.key) or has_two_sides or family(call.key) in _SEARCHES


def steps(call: Call) -> Iterator[tuple[str, ...]]:
    """A dtype and its steps, for each place in which a call can take a number."""
    disputed = _DISPUTED.get(family(call.key), ())
    return (each for each in _all_steps(call) if not each[1].endswith(disputed))


def _all_steps(call: Call) -> Iterator[tuple[str, ...]]:
    single = [argument for argument in call.op.arguments if not argument.is_list]
    named = [
        a.name
        for a in single
        if (a.type == "Scalar" and a.name not in _PARAMETERS)
        or (a.type == "float" and a.name in _FLOAT_DATA)
    ]
    read = [
        at
        for at, tensor in call.data.items()
        if not (call.writes(at) or "[" in at or at in ("mask", "condition"))
    ]
    operands = read if len(call.inputs) > 1 and "backward" not in call.key else []
    for place in named + operands * call.op.takes_numbers:
        for kind, by_dtype in _NUMBERS.items():
            for dtype, numbers in by_dtype.items():
                yield from ((dtype, f"{kind}:{place}={number}") for number in numbers)
    if "alpha" in named and ("other" in named or call.op.takes_numbers):  # they pass 2^31 together
        for dtype in ("float32", "int64"):
            yield dtype, f"beyond-range:other={2**30}", "python-scalar:alpha=int"
    for place in operands if _is_elementwise(call) else [at for at in operands if at == "value"]:
        for kind, dtype, number in _AS_TENSORS if place == operands[-1] else _AS_TENSORS[:2]:
            yield dtype, f"{kind}:{place}={number}"


def _near(number: float, dtype: torch.dtype) -> Tensor:
    """What a dtype makes of a number, its neighbours, and values that keep a result in range."""
    if dtype is torch.bool:
        return torch.tensor([True, False, True])
    if not dtype.is_floating_point:
        most = torch.iinfo(dtype).max
        near = int(number) + torch.tensor([0, 1, -1])
        cells = torch.cat([near, torch.tensor([1, 3, -7, most // 3, most])]).to(dtype)
        return cells.where(cells != 0, 2)  # or an op might divide by it
    large = torch.finfo(torch.float16).max
    held = torch.tensor([number], dtype=torch.float64).to(dtype)
    if abs(number) > 1e38:  # the order of a formula's terms would decide what overflows
        return torch.cat([held, torch.tensor([0, 1, 0.5], dtype=dtype)])
    sides = [held.nextafter(torch.full_like(held, side)) for side in (math.inf, -math.inf)]
    others = [0, 1, 0.001, -0.5 / max(abs(number), 1), 0.6 * large, -0.9 * large]
    return torch.cat([held, -held, 2 * held, *sides, torch.tensor(others, dtype=dtype)])


def _data_for(call: Call, place: str, number: float) -> dict[str, Tensor]:
    """New values for the operands beside the number."""
    data = {at: t for at, t in call.data.items() if at != place and t.numel()}
    if not _is_elementwise(call):
        small = (at for at, t in data.items() if t.is_floating_point() and abs(number) > 1)
        return {at: data[at] / 64 for at in small if not STATISTICS.fullmatch(at)}
    cycles = {at: _near(number, tensor.dtype) for at, tensor in data.items()}
    if family(call.key) in _SEARCHES or not cycles:
        return {at: cells.sort().values for at, cells in cycles.items()}
    # Every combination of values occurs.
    picks = torch.meshgrid(*(torch.arange(len(each)) for each in cycles.values()), indexing="ij")
    return {at: cycles[at][pick] for at, pick in zip(cycles, picks, strict=True)}


def meeting(call: Call, target: str) -> Call:
    """Passes a number, or a 0-dim tensor if its dtype and `cpu` or `device` follow."""
    place, _, text = target.partition("=")
    literal, *held = text.split(",")
    number = ast.literal_eval(literal)
    changes: dict[str, object] = {**_data_for(call, place, number)}
    changes[place] = torch.tensor(number, dtype=getattr(torch, held[0])) if held else number
    call = replace(call.having(changes), on_cpu=frozenset([place] * ("cpu" in held)))
    if not call.inputs and shapes.has_enormous_result(forms.without_outputs(call)):
        raise forms.Inapplicable  # as from `arange`
    return call
