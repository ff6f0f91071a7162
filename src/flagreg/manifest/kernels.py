"""The models of [kernel.OP.NAME] and [workspace.NAME]."""

import math
from typing import Annotated, Any, Literal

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

from flagreg.manifest.base import Id, Model, Name, Reason, invalid, optional_in_overlays
from flagreg.manifest.conditions import Conditions, DTypes, Range, When, bare_integer, or_integer
from flagreg.manifest.dtypes import dtype_among

BUILT_IN = "torch"
"""The backend that is PyTorch's own."""
ITEM_BYTES = {
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "float64": 8,
}


_known_dtype, _dtype_schema = dtype_among(list(ITEM_BYTES))


def _term(value: object) -> int | str:
    if (isinstance(value, str) and value.isidentifier()) or (type(value) is int and value >= 0):
        return value
    raise invalid("this is neither a size nor a dimension", 'write it like 256 or "Skv"')


def _power_of_two(value: int) -> int:
    if value < 1 or value & value - 1:
        raise invalid(f"{value} is not a power of two", "give the alignment in bytes, such as 16")
    return value


def _entry(value: str) -> str:
    module, _, function = value.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        raise invalid(
            f"`{value}` is not an entry point",
            'name a module under vendor/ and its function, like "my_kernels.attention:forward"',
        )
    return value


def _number(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    raise invalid("this is not a number", "write it like 0, or leave it out for scratch memory")


EntryPoint = Annotated[
    StrictStr, AfterValidator(_entry), Field(description="`folder.module:function`, under vendor/.")
]
Term = Annotated[
    int | str, PlainValidator(_term), WithJsonSchema({"type": ["integer", "string"], "minimum": 0})
]


class Bounds(Model):
    """Inclusive bounds, each a number or another dimension. A bare integer is both."""

    model_config = ConfigDict(json_schema_extra=or_integer)

    min: Term | None = None
    max: Term | None = None
    multiple_of: Term | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_integer(cls, value: Any) -> Any:
        return bare_integer(value, cls)


class Limits(Conditions):
    """What a call must meet. It takes the keys of `when`, and these."""

    dtypes: DTypes | None = Field(None, description="Every operand has one of these dtypes.")
    rank: Range | None = Field(None, description="Every operand has this many dimensions.")
    dims: dict[Name, Bounds] = Field({}, description="The size of each named dimension.")
    strides: dict[Name, Bounds] = Field({}, description="Its stride, in elements.")
    layouts: Annotated[tuple[Name, ...], Field(min_length=1)] | None = Field(
        None, description="Every operand's axes lie in memory in one of these orders."
    )
    alignment: Annotated[StrictInt, AfterValidator(_power_of_two)] | None = Field(
        None, description="Bytes that divide every address, and every stride but the last."
    )


class Case(Limits):
    """Limits on only some calls."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    when: When


class Training(Limits):
    """Limits on the calls that need a gradient."""

    deterministic: StrictBool = Field(True, description="Whether its gradients' bits repeat.")


class Envelope(Limits):
    """The calls that a kernel accepts."""

    backward: StrictBool = Field(False, description="Whether its entry point is differentiable.")
    training: Training = Training()
    kv_lengths: StrictBool = Field(False, description="Whether attention's entry point takes it.")
    cases: dict[Id, Case] = Field({}, description="Limits on only some calls, by name.")


class Routing(Model):
    """aten calls that go to this kernel, ahead of FlagGems, when they are inside its envelope."""

    ops: tuple[StrictStr, ...] = Field(description="aten names. An empty list turns the route off.")
    reason: Reason
    within: Limits = Field(Limits(), description="Further limits, such as the shapes that win.")


class Kernel(Model):
    """A kernel under vendor/."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    entry: EntryPoint
    backward: EntryPoint | None = Field(None, description="Attention's backward, under vendor/.")
    opt_in: StrictBool = Field(True, description="Whether only a call that names it gets it.")
    reason: Reason | None = None
    workspaces: tuple[Id, ...] = Field((), description="The workspaces that it acquires.")
    replayable: StrictBool = Field(False, description="Whether its only state is its workspaces.")
    envelope: Envelope = Envelope()
    route: Routing | None = None


class Buffer(Model):
    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    dtype: Annotated[StrictStr, _known_dtype, _dtype_schema]
    size: StrictInt = Field(gt=0, le=2**40, description="The number of elements.")
    initial: (
        Annotated[float, PlainValidator(_number), WithJsonSchema({"type": "number"})] | None
    ) = Field(None, description="What a launch finds in every element. Without it, anything.")

    @model_validator(mode="after")
    def _fits(self) -> "Buffer":
        if self.initial is not None and "int" in self.dtype:
            span = 256 ** ITEM_BYTES[self.dtype]
            lowest = 0 if self.dtype.startswith("u") else -span // 2
            if not isinstance(self.initial, int) or not 0 <= self.initial - lowest < span:
                raise invalid(f"{self.dtype} cannot hold {self.initial}", "change one of them")
        return self

    @property
    def nbytes(self) -> int:
        """Its size with padding, so that the next buffer is as aligned as an allocation."""
        return math.ceil(self.size * ITEM_BYTES[self.dtype] / 256) * 256


class CapturePolicy(Model):
    """Where the buffers of a captured launch come from."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    policy: Literal["per-graph", "keep-alive"] = Field(
        description="`per-graph` memory is freed with its graph. `keep-alive` memory never is."
    )
    max_bytes: StrictInt = Field(gt=0, description="The most that graphs may hold on one device.")


class Workspace(Model):
    """Device memory that a kernel needs beside its operands."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    buffers: dict[Name, Buffer] = Field(min_length=1)
    scope: Literal["stream", "launch"] = Field(
        "stream", description="With `stream`, eager launches share buffers, and must restore them."
    )
    capture: CapturePolicy | None = None
    reason: Reason | None = None
