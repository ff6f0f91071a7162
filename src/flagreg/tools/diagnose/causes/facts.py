"""The clauses that hold for a call, with some that only a controlled variation can support."""

from collections.abc import Iterator

from flagreg.rules.conditions import Clause, dtypes
from flagreg.testing.calls import Call, dtype_name
from flagreg.testing.proposals.facts import facts
from flagreg.testing.proposals.vocabulary import in_range
from flagreg.testing.trial import Trial

DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "int64", "int32", "bool"),
    *("int16", "int8", "uint8", "complex64"),
)
"""The dtypes that a failing call is tried in."""


def _finer(call: Call) -> Iterator[Clause]:
    for tensor in call.inputs.values():
        if tensor.is_complex():
            yield dtypes("dtypes", "complex")
        elif dtype_name(tensor.dtype) in DTYPES:
            yield dtypes("dtypes", dtype_name(tensor.dtype))
        yield from (in_range("rank", n) for n in range(2, tensor.ndim + 1))
        yield from (in_range("numel", 2**n + 1) for n in range(20, 31) if tensor.numel() > 2**n)


def trial_of(call: Call) -> Trial:
    """A trial of a call, with no verdict yet."""
    dtype = next((dtype_name(tensor.dtype) for tensor in call.data.values()), "float32")
    found = facts(call) | frozenset(_finer(call))
    return Trial(id=call.brief, key=call.key, call=call.brief, dtype=dtype, facts=found)
