"""Calls to random ops in which some outcome has a probability of 1e-4."""

from collections.abc import Iterator

import torch

from flagreg.aten.names import family
from flagreg.testing.calls import Call
from flagreg.testing.samples import shapes
from flagreg.testing.samples.forms import Inapplicable

RARE = 1e-4
_NEARLY_ONE = 1 - 2**-13  # exact in float32, so that dropout's scale is well defined
_PROBABILITIES = ("bernoulli", "native_dropout", "dropout", "_fused_dropout", "geometric")
_STANDARD = {"mean": 0.0, "std": 1.0}


def steps(call: Call, draws: int) -> Iterator[str]:
    forms = {"multinomial": ("replacing", "one", "two")} | dict.fromkeys(
        _PROBABILITIES, ("seldom", "nearly-always")
    )
    yield from (f"rare-event:{form}={draws}" for form in forms.get(family(call.key), ("seldom",)))


def _classes(call: Call, form: str, draws: int) -> Call:
    """The first and the last class are rare. Without replacement, each row makes its own draws."""
    weights = torch.tensor([RARE, 0.5, 0.5, RARE]).to(call.inputs["self"].dtype)
    if form == "replacing":
        return call.having({"self": weights, "num_samples": draws, "replacement": True})
    if form == "two":  # a third common class keeps the rare ones rare in the second draw
        weights = weights[[0, 1, 1, 2, 3]]
    count = {"one": 1, "two": 2}[form]
    rows = weights.repeat(draws // count, 1)
    return call.having({"self": rows, "num_samples": count, "replacement": False})


def rare_event(call: Call, target: str) -> Call:
    """Makes a call draw many times from one distribution, so that its tails can be counted."""
    form, _, count = target.partition("=")
    name, draws = family(call.key), int(count)
    if name == "multinomial":
        return _classes(call, form, draws)
    probability = RARE if form == "seldom" else _NEARLY_ONE
    wanted = {"p": probability, **_STANDARD}
    if name in ("bernoulli", "poisson") and not call.writes("self"):
        wanted["self"] = probability
    if name in ("random", "randint", "randint_like"):  # each end of the range is rare
        wanted = {"from": 0, "low": 0, "to": round(1 / RARE), "high": round(1 / RARE)}
    changes: dict[str, object] = {}
    for argument in call.op.arguments:
        at = argument.name
        if at in call.inputs:
            changes[at] = call.inputs[at].new_full((draws,), wanted.get(at, 1))
        elif at == "size":
            changes[at] = [draws]
        elif at in wanted:
            changes[at] = wanted[at]
    if draws not in shapes.sizes(changed := call.having(changes)):
        raise Inapplicable
    return changed
