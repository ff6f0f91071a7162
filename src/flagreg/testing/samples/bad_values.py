"""Values that PyTorch refuses: indices out of range, labels that are no class, bad probabilities.

A GPU's own kernels answer these with an assertion that ends the process, so only the CPU is asked.
"""

import bisect
import re
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, indices

_FARTHEST = 2**12
_FLOATS = ("-0.5", "1.5", "nan", "inf")
_NO_POSITIONS = re.compile("offset|lengths|seed|cum_seq")
_TRUSTING = re.compile("backward|_unsafe_|ctc_loss")


def has_bad_values(kinds: Collection[str]) -> bool:
    return "bad-index" in kinds or "bad-value" in kinds


def cpu_checks(call: Call) -> bool:
    """Whether the CPU's kernel checks indices. One that does not must never get a bad one."""
    return not _TRUSTING.search(call.key)


def steps(call: Call) -> Iterator[str]:
    name = family(call.key)
    places = [place for place in indices.places(call) if not _NO_POSITIONS.search(place)]
    for place in places[:2] + ["self"] * (name in ("one_hot", "bincount")):
        yield from (f"bad-index:{place}={how}" for how in ("past-end", "negative", "past-32-bits"))
    if forms.is_random(call) or name == "binary_cross_entropy":
        numbers = [a.name for a in call.op.arguments if a.type == "float" and not a.is_list]
        read = [at for at, t in call.data.items() if t.is_floating_point() and not call.writes(at)]
        for place in numbers + read * (not name.endswith(("_like", "dropout"))):
            yield from (f"bad-value:{place}={value}" for value in _FLOATS)
        yield from ["bad-value:self=0"] * (name == "multinomial")


def _is_refused(call: Call) -> bool:
    try:
        call.run_on_copies()
    except (IndexError, RuntimeError, ValueError):
        return True
    return False


def _ending_in(call: Call, place: str, value: float) -> Call:
    changed = call.inputs[place].clone()
    changed[(-1,) * changed.ndim] = value
    return call.having({place: changed})


def bad_index(call: Call, target: str) -> Call:
    """Ends an operand in the nearest index that is refused, or one that is valid in 32 bits."""
    place, _, how = target.partition("=")
    sign, last = -1 if how == "negative" else 1, int(call.inputs[place].flatten()[-1])
    if cpu_checks(call):
        nearest = bisect.bisect(
            range(_FARTHEST), False, key=lambda n: _is_refused(_ending_in(call, place, sign * n))
        )
        if nearest == _FARTHEST:  # any value is valid, and may size the result
            raise forms.Inapplicable
    else:
        sizes = [value for value in call.arguments.values() if type(value) is int]
        nearest = max(2, *sizes, *(tensor.numel() for tensor in call.operands.values()))
    return _ending_in(call, place, last + 2**32 if how == "past-32-bits" else sign * nearest)


def bad_value(call: Call, target: str) -> Call:
    """Gives a parameter this value, in its last element. A weight of 0 is given to them all."""
    place, _, text = target.partition("=")
    value, given = float(text), call.value(place)
    if not isinstance(given, Tensor):
        return call.having({place: value})
    return (
        _ending_in(call, place, value) if value else call.having({place: torch.zeros_like(given)})
    )
