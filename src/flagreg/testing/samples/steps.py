"""Lists the single variations that suit a call."""

from collections.abc import Collection, Iterator

import torch

from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, indices
from flagreg.testing.samples.values import DATA_SCALARS, STATISTICS

_PLACEMENT = ("device", "layout", "pin_memory")
_OF_EACH_KIND = {torch.float64: "float32", torch.int64: "int32", torch.bool: "bool"}


def checks_arguments(call: Call) -> bool:
    """Whether an op validates its arguments. Private and backward ops do not."""
    private = call.key.startswith(("_", "native_")) or "backward" in call.key
    return forms.is_pointwise(call.key) or not private


def layouts(call: Call) -> Iterator[str]:
    inputs, outs = list(call.inputs)[:3], [a.name for a in call.op.arguments if a.is_out]
    if inputs:
        yield from ("transposed", "sliced", "narrowed", "misaligned")
    if inputs and checks_arguments(call):
        yield "0-dim"
    yield from (f"expanded:{place}" for place in inputs)
    if len(inputs) + len(outs) > 1:
        yield from (f"transposed:{place}" for place in (*inputs[:2], *outs))
    if len(inputs) > 1 and checks_arguments(call):
        yield from (f"broadcasting:{place}" for place in inputs)
        yield from (f"0-dim:{place}" for place in inputs)
        yield f"lower-rank:{inputs[-1]}"
    if outs:
        yield from ("out-shape:empty", "out-shape:wrong", f"out-dtype:{outs[0]}=float64")


def types(call: Call) -> Iterator[str]:
    data = [
        at for at, t in call.data.items() if not STATISTICS.fullmatch(at) and t.dtype != torch.bool
    ]
    if len(data) > 1:
        yield from (f"mixed-dtypes:{data[0]}=float16", f"mixed-dtypes:{data[0]}=int32")
        yield from (f"mixed-dtypes:{data[-1]}=float16", f"mixed-dtypes:{data[-1]}=int64")
    yield from (f"mixed-dtypes:{at}=int32" for at in call.inputs if at not in call.data)
    for place in list(call.data)[:3] if len(call.inputs) > 1 else ():
        if forms.is_pointwise(call.key) or place == "value":
            yield f"cpu-scalar:{place}"
        if forms.is_pointwise(call.key) and place == list(call.data)[-1]:
            yield f"wider-scalar:{place}"
        if call.op.takes_numbers and not call.writes(place):
            yield from (f"python-scalar:{place}=float", f"python-scalar:{place}=int")
    for argument in call.op.arguments:
        name = argument.name
        # PyTorch's own kernels crash without what the forward pass saved.
        needed = "backward" in call.key and STATISTICS.fullmatch(name)
        if argument.is_optional and not needed and name not in _PLACEMENT:
            yield f"absent:{name}"
        if name in call.arguments and not (needed or call.op.is_required(argument)):
            yield f"default:{name}"
        if argument.type == "ScalarType" and argument.is_optional:
            yield from (f"mixed-dtypes:{name}=float64", f"mixed-dtypes:{name}=float16")
        if argument.type == "Scalar" and call.inputs:
            yield from (f"python-scalar:{name}=float", f"python-scalar:{name}=int")
        flag = argument.type == "bool" and not argument.is_list and name != "pin_memory"
        # Batch norm's gradient reads other operands in each mode, and trusts them to be there.
        is_mode = name == "train" and len(call.inputs) == sum(
            a.is_tensor for a in call.op.arguments
        )
        if flag and (checks_arguments(call) or name == "half_to_float" or is_mode):
            yield f"flag:{name}"


def index_values(call: Call) -> Iterator[str]:
    # PyTorch's gradient kernels do not check indices, and one out of range would corrupt memory.
    for place in indices.places(call)[:2]:
        yield f"repeated-index:{place}"
        if "backward" not in call.key:
            yield from (f"negative-index:{place}", f"end-index:{place}")
    if isinstance(call.arguments.get("indices"), list):
        yield from ("mask-index:1", "mask-index:2", "inner-index:0", "inner-index:1")


def numbers(call: Call) -> list[str]:
    """The arguments in which a Python number stands for data."""
    named = [a.name for a in call.op.arguments if a.type == "Scalar" and a.name in DATA_SCALARS]
    wrapped = call.op.takes_numbers and "other" in call.inputs
    return named + ["other"] * wrapped


def invalid(call: Call, accepted: Collection[torch.dtype]) -> Iterator[str]:
    """Variations that PyTorch should refuse. `accepted` has a dtype of each kind that it takes."""
    read = [place for place in call.data if not call.writes(place)]
    for target in call.op.written[:1]:
        yield f"overlapping-itself:{target.name}"
        yield from (f"overlapping:{place}=1" for place in dict.fromkeys(read[:1] + read[-1:]))
        if target.is_out:
            yield from (f"out-dtype:{target.name}={name}" for name in ("int32", "bool"))
    if call.data and checks_arguments(call):
        yield from (f"wrong-dtype:{n}" for kind, n in _OF_EACH_KIND.items() if kind not in accepted)
    if len(call.inputs) > 1 and checks_arguments(call):
        yield f"mismatched:{list(call.inputs)[-1]}"
    for argument in call.op.arguments if call.inputs and "backward" not in call.key else ():
        if argument.name in ("dim", "dims"):
            yield f"dim-out-of-range:{argument.name}"
