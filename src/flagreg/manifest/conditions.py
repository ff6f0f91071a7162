"""The keys of a `when` table. `flagreg.rules.conditions` gives them their meaning."""

import json
import re
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    StrictStr,
    WithJsonSchema,
    model_validator,
)

from flagreg.manifest.base import Model, Name, invalid
from flagreg.manifest.dtypes import DTYPE_GROUPS, DTYPES, dtype_among

_known_dtype, _dtype_schema = dtype_among((*DTYPES, *DTYPE_GROUPS))
DTypes = Annotated[
    tuple[Annotated[StrictStr, _known_dtype, _dtype_schema], ...], Field(min_length=1)
]


def or_integer(schema: dict[str, Any]) -> None:
    table = dict(schema)
    schema.clear()
    schema["anyOf"] = [{"type": "integer"}, table]


def bare_integer(value: Any, model: type[Model]) -> Any:
    """Reads an integer as both bounds."""
    if type(value) is int:
        return {"min": value, "max": value}
    if value == {} or not isinstance(value, dict | model):
        raise invalid("this is not a range", "write an integer, or { min = 1, max = 4 }")
    return value


class Range(Model):
    """Inclusive bounds. A bare integer is both."""

    model_config = ConfigDict(json_schema_extra=or_integer)

    min: StrictInt | None = None
    max: StrictInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_integer(cls, value: Any) -> Any:
        return bare_integer(value, cls)

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            float("-inf") if self.min is None else self.min,
            float("inf") if self.max is None else self.max,
        )

    def __str__(self) -> str:
        if self.min is None or self.max is None:
            return f"at most {self.max}" if self.min is None else f"at least {self.min}"
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"


Value: TypeAlias = bool | int | float | str | tuple[int, ...] | Range


def _value(value: object) -> Value:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list) and all(type(item) is int for item in value):
        return tuple(value)
    if (
        isinstance(value, dict)
        and value
        and all(key in ("min", "max") and type(bound) is int for key, bound in value.items())
    ):
        return Range(**value)
    raise invalid(
        "an argument cannot have this value",
        'write a number, a string, true or false, { min = 1 }, or a list of choices: ["a", "b"]',
    )


def _choices(value: object) -> tuple[Value, ...]:
    choices = value if isinstance(value, list) else [value]
    if not choices:
        raise invalid("this list of choices is empty", "to match an empty list, write [[]]")
    return tuple(map(_value, choices))


Choices = Annotated[
    tuple[Value, ...],
    PlainValidator(_choices),
    WithJsonSchema({"type": ["boolean", "number", "string", "array", "object"]}),
]


class Meaning(NamedTuple):
    """How a true-or-false condition reads, and what it depends on beyond shapes and types."""

    true: str
    false: str
    asks_stream: bool = False
    reads_numbers: bool = False


FLAGS = {
    "mixed-dtypes": Meaning("the operands' dtypes differ", "the operands share one dtype"),
    "mixed-devices": Meaning("the operands' devices differ", "the operands share one device"),
    "mixed-shapes": Meaning("the operands' shapes differ", "the operands share one shape"),
    "contiguous": Meaning("every operand is contiguous", "an operand is not contiguous"),
    "expanded": Meaning("an operand is expanded (stride 0)", "no operand is expanded"),
    "aligned": Meaning("every operand is 16-byte aligned", "an operand is not 16-byte aligned"),
    "dense": Meaning(
        "every operand fills the memory that it spans", "an operand has gaps or repeats"
    ),
    "aligned-strides": Meaning(
        "every stride but 1 is a multiple of 16 bytes",
        "a stride other than 1 is not a multiple of 16 bytes",
    ),
    "empty": Meaning("an input is empty", "no input is empty"),
    "broadcasting": Meaning("the inputs' shapes differ", "the inputs share one shape"),
    "scalar": Meaning(
        "a Python number stands for a tensor", "no Python number stands for a tensor"
    ),
    "bool-scalar": Meaning("a Python number is a bool", "no Python number is a bool"),
    "complex-scalar": Meaning("a Python number is complex", "no Python number is complex"),
    "wide-scalar": Meaning(
        "a Python number is beyond the data's range, or is an int that its dtype would round",
        "no Python number is beyond the data's range, or an int that its dtype would round",
        reads_numbers=True,
    ),
    "inexact-scalar": Meaning(
        "the data's dtype would change a Python number",
        "the data's dtype holds every Python number as it is",
        reads_numbers=True,
    ),
    "narrowed-scalar": Meaning(
        "a dtype other than float32 or float64 would change a Python number",
        "no dtype other than float32 or float64 would change a Python number",
        reads_numbers=True,
    ),
    "capturing": Meaning(
        "a graph is being captured", "no graph is being captured", asks_stream=True
    ),
    "lazy-bits": Meaning(
        "an operand is a conjugate or negative view",
        "no operand is a conjugate or negative view",
    ),
    "overlapping": Meaning(
        "a written operand overlaps itself or another operand",
        "no written operand overlaps itself or another operand",
    ),
    "unsafe-cast": Meaning(
        "an input cannot be cast to a written operand's dtype",
        "every input can be cast to each written operand's dtype",
    ),
    "broadcast": Meaning(
        "the inputs of an elementwise op differ in shape", "no input is broadcast"
    ),
    "mixed-data": Meaning(
        "the dtypes of operands other than indices and masks differ",
        "the operands other than indices and masks share one dtype",
    ),
    "odd-index": Meaning(
        "an index is not int64, or a mask is not bool", "indices are int64, and masks are bool"
    ),
    "tensor-options": Meaning(
        "it asks for a memory format, or for another layout or device than its input's",
        "the result is to be laid out and placed as its input is",
    ),
    "resized-out": Meaning(
        "an `out=` tensor has to be resized",
        "each `out=` tensor has its result's shape",
        reads_numbers=True,
    ),
    "refused": Meaning(
        "PyTorch's meta kernel refuses the call",
        "PyTorch's meta kernel accepts the call",
        reads_numbers=True,
    ),
}


def _flag(name: str) -> Any:
    return Field(None, description="True when {}. False when {}.".format(*FLAGS[name]))


class Conditions(Model):
    """The keys that exclusions and envelopes share."""

    dtypes: DTypes | None = Field(None, description="Some operand has one of these dtypes.")
    all_dtypes: DTypes | None = Field(None, description="Every input has one of these dtypes.")
    mixed_dtypes: StrictBool | None = _flag("mixed-dtypes")
    mixed_devices: StrictBool | None = _flag("mixed-devices")
    mixed_shapes: StrictBool | None = _flag("mixed-shapes")
    contiguous: StrictBool | None = _flag("contiguous")
    expanded: StrictBool | None = _flag("expanded")
    aligned: StrictBool | None = _flag("aligned")
    empty: StrictBool | None = _flag("empty")
    broadcasting: StrictBool | None = _flag("broadcasting")
    scalar: StrictBool | None = _flag("scalar")
    capturing: StrictBool | None = _flag("capturing")
    rank: Range | None = Field(None, description="Some input has this many dimensions.")
    numel: Range | None = Field(None, description="The largest input has this many elements.")
    args: dict[Name, Choices] = Field({}, description="Each named argument has this value.")
    absent: tuple[Name, ...] = Field((), description="Each named optional argument is None.")


def _dimension(text: str) -> str:
    if not re.fullmatch(r"0|-?[1-9][0-9]?|numel", text):
        raise invalid(
            f"`{text}` is not a dimension", "write shape.self.0, shape.self.-1 or shape.self.numel"
        )
    return text


_Dimension = Annotated[StrictStr, AfterValidator(_dimension)]


class When(Conditions):
    """Conditions on a call, all of which must hold.

    Operands are the call's tensors, those in lists too. Inputs are the operands other than `out=`.
    """

    dense: StrictBool | None = _flag("dense")
    aligned_strides: StrictBool | None = _flag("aligned-strides")
    bool_scalar: StrictBool | None = _flag("bool-scalar")
    complex_scalar: StrictBool | None = _flag("complex-scalar")
    wide_scalar: StrictBool | None = _flag("wide-scalar")
    inexact_scalar: StrictBool | None = _flag("inexact-scalar")
    narrowed_scalar: StrictBool | None = _flag("narrowed-scalar")
    lazy_bits: StrictBool | None = _flag("lazy-bits")
    overlapping: StrictBool | None = _flag("overlapping")
    unsafe_cast: StrictBool | None = _flag("unsafe-cast")
    refused: StrictBool | None = _flag("refused")
    broadcast: StrictBool | None = _flag("broadcast")
    mixed_data: StrictBool | None = _flag("mixed-data")
    odd_index: StrictBool | None = _flag("odd-index")
    tensor_options: StrictBool | None = _flag("tensor-options")
    resized_out: StrictBool | None = _flag("resized-out")
    size: Range | None = Field(None, description="Some input has a dimension of this size.")
    span: Range | None = Field(
        None, description="Some operand reaches over this many elements, its gaps included."
    )
    shape: dict[Name, Annotated[dict[_Dimension, Range], Field(min_length=1)]] = Field(
        {}, description="Each named operand has this size, as in shape.self.0 or shape.self.numel."
    )
    given: tuple[Name, ...] = Field((), description="Each named optional argument is not None.")

    @model_validator(mode="after")
    def _not_empty(self) -> "When":
        if all(value in (None, (), {}) for _, value in self):
            raise invalid("`when` holds no condition", "leave it out to exclude every call")
        return self


def show_value(value: Value) -> str:
    return str(value) if isinstance(value, Range) else json.dumps(value, ensure_ascii=False)
