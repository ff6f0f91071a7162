"""The models of an `instead` list, and of [aten-kernel.NAME]."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainValidator, StrictBool, StrictStr, WithJsonSchema

from flagreg.manifest.base import Model, Reason, invalid, is_id, optional_in_overlays
from flagreg.manifest.conditions import When
from flagreg.manifest.dtypes import DTYPE_GROUPS, DTYPES, suggest_dtype
from flagreg.manifest.kernels import EntryPoint
from flagreg.text import closest, one_line

_FORMS = 'write "normalise", "decompose", { kernel = "NAME" } or { cast = { float64 = "float32" } }'


@dataclass(frozen=True)
class Remedy:
    """One way to keep a call on the device."""

    name: Literal["normalise", "decompose", "kernel", "cast"]
    kernel: str = ""
    casts: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        casts = " and ".join(f"{source} to {target}" for source, target in self.casts)
        return f"{self.name} {self.kernel or casts}".rstrip()

    @property
    def toml(self) -> str:
        """A remedy other than a cast, as it is written in an `instead`."""
        return f'{{ kernel = "{self.kernel}" }}' if self.kernel else f'"{self.name}"'

    def data(self) -> object:
        """The remedy as a manifest spells it."""
        detail = self.kernel or dict(self.casts)
        return {self.name: detail} if detail else self.name


NORMALISE, DECOMPOSE = Remedy("normalise"), Remedy("decompose")


def _casts(table: dict[str, object]) -> tuple[tuple[str, str], ...]:
    casts = tuple((source, str(target)) for source, target in table.items())
    for source, target in casts:
        for name in {source, target}.difference(DTYPES):
            raise invalid(f"unknown dtype `{one_line(name, 60)}`", suggest_dtype(name, DTYPES))
        if not any({source, target} <= set(group) for group in DTYPE_GROUPS.values()):
            message = f"{source} and {target} are different kinds of number"
            raise invalid(message, "cast a float to a float, or an integer to an integer")
        if target in table:
            raise invalid(f"{target} is both cast and cast to", "name a dtype that the chip has")
    return casts


def _remedy(value: object) -> Remedy:
    match value:
        case "normalise" | "decompose":
            return NORMALISE if value == "normalise" else DECOMPOSE
        case {"kernel": str(name), **rest} if is_id(name) and not rest:
            return Remedy("kernel", kernel=name)
        case {"cast": dict(table), **rest} if table and not rest:
            return Remedy("cast", casts=_casts(table))
        case str(name) if meant := closest(name, ["normalise", "decompose"]):
            raise invalid(f"unknown remedy `{one_line(name, 60)}`", f"did you mean `{meant}`?")
    raise invalid("this is not a remedy", _FORMS)


def _table(key: str, value: dict[str, object]) -> dict[str, object]:
    closed = {"additionalProperties": False, "required": [key]}
    return {"type": "object", "properties": {key: value}, **closed}


_DTYPE = {"enum": list(DTYPES)}
_SCHEMAS = [
    {"enum": ["normalise", "decompose"]},
    _table("kernel", {"type": "string"}),
    _table("cast", {"type": "object", "propertyNames": _DTYPE, "additionalProperties": _DTYPE}),
]
Remedies = tuple[
    Annotated[Remedy, PlainValidator(_remedy), WithJsonSchema({"anyOf": _SCHEMAS})], ...
]


class AtenKernel(Model):
    """A kernel under vendor/ that takes an aten op's arguments. An `instead` names it."""

    model_config = ConfigDict(json_schema_extra=optional_in_overlays)

    entry: EntryPoint
    ops: tuple[StrictStr, ...] = Field(
        (), description="The overloads that it has. `entry` may then be a dict with one for each."
    )
    structured: StrictBool = Field(
        False, description="Whether flagreg allocates its result, and passes that first."
    )
    self_checking: StrictBool = Field(
        False, description="Whether it checks a call and makes its results with no meta kernel."
    )
    replayable: StrictBool = Field(
        False, description="Whether it has no state, and only calls torch and launches Triton."
    )
    uses_random_key: StrictBool = Field(
        False, description="Whether all that it draws follows from `flagreg.random_key`."
    )
    stays_in_bounds: StrictBool = Field(
        False, description="Whether an index out of range reaches nothing outside its operands."
    )
    differentiable: StrictBool = Field(
        False, description="Whether it takes a composite op's calls above autograd."
    )
    envelope: When | None = Field(None, description="What a call must meet.")
    reason: Reason | None = None
