"""The kinds of variation. A step is `kind` or `kind:target`, and makes a new call from an old."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.samples import (
    bad_values,
    indices,
    layouts,
    numbers,
    rarities,
    shapes,
    totals,
    values,
)
from flagreg.testing.samples.forms import Inapplicable

_NUMBERS = {
    "float": 2.3,
    "int": 3,
    "bool": True,
    "fraction": 0.5,
    "negative": -3,
    "-inf": -math.inf,
    "j": 2j,
}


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
    may_be_refused: bool = False
    """If PyTorch refuses an ordinary call that is varied in this way, a kernel must too."""
    is_invalid: bool = False
    """It is there to be refused, and shows nothing if PyTorch accepts it."""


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


def _mixed(call: Call, target: str) -> Call:
    place, _, name = target.partition("=")
    dtype = getattr(torch, name)
    if place == "statistics":
        return call.having(
            {at: t.to(dtype) for at, t in call.data.items() if values.STATISTICS.fullmatch(at)}
        )
    if place not in call.operands:
        return call.having({place: dtype})
    tensor = call.operands[place]
    if tensor.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex):
        tensor = tensor.abs().ceil() * tensor.sign()  # no new zeros to divide by
    return call.having({place: tensor.to(dtype)})


def _wrong_dtype(call: Call, target: str) -> Call:
    """Gives all the data another dtype, which keeps masks as they are."""
    dtype = getattr(torch, str(call.dtype))
    for place, tensor in call.operands.items():
        if tensor.dtype is dtype and (place in call.data or call.writes(place)):
            call = _mixed(call, f"{place}={target}")
    return call


def _number(call: Call, target: str) -> Call:
    """Passes a Python number, for a tensor or for a Scalar of another type."""
    place, _, kind = target.partition("=")
    return call.having({place: _NUMBERS[kind]})


def _fractions(call: Call, target: str) -> Call:
    scalars = [a.name for a in call.op.arguments if a.type == "Scalar"]
    given = {name: value for name, value in call.arguments.items() if name in scalars}
    return call.having({k: v * 0.75 for k, v in given.items() if type(v) in (int, float)})


def _cpu_scalar(call: Call, target: str) -> Call:
    if call.writes(target) or len(call.inputs) < 2 or call.on_cpu:
        raise Inapplicable
    return replace(_each(shapes.first_element)(call, target), on_cpu=frozenset({target}))


def _wider_scalar(call: Call, target: str) -> Call:
    """Passes a 0-dim tensor of a wider dtype, which does not take part in type promotion."""
    return call.having({target: shapes.first_element(call.inputs[target]).double()})


def _defaults(call: Call, target: str) -> Call:
    """Leaves out one argument that has a default, or with no target all of them."""
    optional = {a.name for a in call.op.arguments if not call.op.is_required(a)}
    gone = optional & {target} if target else optional
    return replace(call, arguments={k: v for k, v in call.arguments.items() if k not in gone})


def _memory_format(call: Call, target: str) -> Call:
    return call.having({"memory_format": getattr(torch, target)})


def _captured(call: Call, target: str) -> Call:
    call.run_on_meta()  # raises if a shape depends on values
    return replace(call, captured=True)


def _invalid(stage: Stage, apply: Callable[[Call, str], Call]) -> Kind:
    return Kind(stage, apply, may_be_refused=True, is_invalid=True)


def _as_it_is(call: Call, target: str) -> Call:
    return call


KINDS = {
    # These stand for a whole call, which the generator looks up.
    "model": Kind(Stage.SHAPE, _as_it_is),
    "program": Kind(Stage.SHAPE, _as_it_is),
    "error-input": _invalid(Stage.SHAPE, _as_it_is),
    "empty": Kind(Stage.SHAPE, _resize),
    "size-1": Kind(Stage.SHAPE, _resize),
    "several-blocks": Kind(Stage.SHAPE, _resize),
    "long": Kind(Stage.SHAPE, _resize),
    "new-size": Kind(Stage.SHAPE, _resize),
    "smaller": Kind(Stage.SHAPE, _resize),
    "broadcasting": Kind(Stage.SHAPE, shapes.broadcast, may_be_refused=True),
    "lower-rank": Kind(Stage.SHAPE, shapes.lower_rank),
    "higher-rank": Kind(Stage.SHAPE, shapes.batched),
    "0-dim": Kind(Stage.SHAPE, _each(shapes.first_element)),
    "along": Kind(Stage.SHAPE, totals.along),
    "rare-event": Kind(Stage.TYPE, rarities.rare_event),
    "beyond-range": Kind(Stage.TYPE, numbers.meeting, may_be_refused=True),
    "between-values": Kind(Stage.TYPE, numbers.meeting, may_be_refused=True),
    "mask-index": Kind(Stage.TYPE, indices.as_mask),
    "inner-index": Kind(Stage.TYPE, indices.on_dimension),
    "cpu-scalar": Kind(Stage.TYPE, _cpu_scalar),
    "wider-scalar": Kind(Stage.TYPE, _wider_scalar),
    "python-scalar": Kind(Stage.TYPE, _number, may_be_refused=True),
    "fractions": Kind(Stage.TYPE, _fractions),
    "mixed-dtypes": Kind(Stage.TYPE, _mixed, may_be_refused=True),
    "conversion": Kind(Stage.VALUE, lambda call, to: _mixed(values.fractional(call, to), to)),
    "scale-factor": Kind(Stage.TYPE, shapes.with_scale_factors),
    "absent": Kind(Stage.TYPE, lambda call, name: call.having({name: None})),
    "default": Kind(Stage.TYPE, _defaults),
    "dim": Kind(Stage.TYPE, lambda call, dim: call.having({"dim": int(dim)})),
    "flag": Kind(Stage.TYPE, lambda call, name: call.having({name: not call.value(name)})),
    "memory-format": Kind(Stage.TYPE, _memory_format),
    "generator": Kind(Stage.TYPE, lambda call, _: call.having({"generator": torch.Generator()})),
    "exact-multiples": Kind(Stage.VALUE, values.multiples),
    "large": Kind(Stage.VALUE, values.large),
    "tiny": Kind(Stage.VALUE, values.tiny),
    "positive": Kind(Stage.VALUE, values.positive),
    "cancelling": Kind(Stage.VALUE, values.cancelling),
    "near-limit": Kind(Stage.VALUE, totals.near_limit),
    "many-terms": Kind(Stage.VALUE, lambda call, _: values.positive(call, "1")),
    "returning": Kind(Stage.VALUE, totals.returning),
    "neighbours": Kind(Stage.VALUE, values.neighbours),
    "uniform": Kind(Stage.VALUE, values.uniform),
    "one-cell": Kind(Stage.VALUE, values.one_cell),
    "ignored-target": Kind(Stage.VALUE, values.ignored_target),
    "ignored-nan": Kind(Stage.VALUE, values.ignored_nan),
    "ties": Kind(Stage.VALUE, values.rounded),
    "nan": Kind(Stage.VALUE, values.planted([math.nan])),
    "infinity": Kind(Stage.VALUE, values.planted([math.inf, -math.inf])),
    "negative-index": Kind(Stage.VALUE, indices.negative),
    "repeated-index": Kind(Stage.VALUE, indices.repeated),
    "end-index": Kind(Stage.VALUE, indices.at_ends),
    "out-dtype": Kind(Stage.LAYOUT, _mixed, may_be_refused=True),
    "out-shape": Kind(Stage.LAYOUT, layouts.out_of_shape),
    "transposed": Kind(Stage.LAYOUT, _each(layouts.transposed)),
    "channels-last": Kind(Stage.LAYOUT, _each(layouts.channels_last)),
    "permuted": Kind(Stage.LAYOUT, _each(layouts.permuted)),
    "sliced": Kind(Stage.LAYOUT, _each(layouts.sliced)),
    "narrowed": Kind(Stage.LAYOUT, _each(layouts.narrowed)),
    "padded": Kind(Stage.LAYOUT, _each(layouts.padded)),
    "expanded": Kind(Stage.LAYOUT, layouts.expanded),
    "misaligned": Kind(Stage.LAYOUT, _each(layouts.misaligned)),
    "conjugate-view": Kind(Stage.LAYOUT, _each(layouts.conjugate)),
    "negative-view": Kind(Stage.LAYOUT, _each(layouts.negative)),
    "same-view": Kind(Stage.LAYOUT, layouts.aliased),
    "captured": Kind(Stage.LAYOUT, _captured),
    "overlapping": _invalid(Stage.LAYOUT, layouts.aliased),
    "overlapping-itself": _invalid(Stage.LAYOUT, layouts.overlapping_itself),
    "bad-index": Kind(Stage.LAYOUT, bad_values.bad_index),
    "bad-value": Kind(Stage.LAYOUT, bad_values.bad_value),
    "wrong-dtype": _invalid(Stage.LAYOUT, _wrong_dtype),
    "mismatched": _invalid(Stage.LAYOUT, shapes.mismatched),
    "dim-out-of-range": _invalid(Stage.LAYOUT, shapes.dim_out_of_range),
}
