"""Reads and writes files of recorded calls, with no torch. docs/record.md describes the format."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AllowInfNan,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from flagreg import files
from flagreg.text import one_line

FORMAT = 1
DEVICE = "device"
"""The constant that stands for any device."""

_LONGEST_HEADER = 1000
_DTYPE = r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64)|complex(32|64|128)|float8_e\dm\d[a-z]*"
_CONSTANT = rf"{_DTYPE}|{DEVICE}|strided|(contiguous|preserve)_format|channels_last(_3d)?"

_Size = Annotated[int, Field(ge=0, lt=2**63)]
_Float = Annotated[float, AllowInfNan(False)]
_Number = Annotated[int, Field(ge=-(2**63), lt=2**64)] | _Float


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Operand(_Model):
    """A tensor's layout, and what is needed to draw values like its own."""

    dtype: Annotated[str, Field(pattern=f"^({_DTYPE})$")]
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...] | None = None
    """None for those of a new tensor."""
    offset: Annotated[int, Field(ge=0, lt=256)] = 0
    """The elements past an aligned address."""
    cpu: bool = False
    conj: bool = False
    neg: bool = False
    range: tuple[_Number, _Number] | None = None
    """Of the values that `counts` leaves out. None if the op does not read them."""
    normal: tuple[_Float, Annotated[_Float, Field(gt=0)]] | None = None
    """Their mean and standard deviation. None for whole numbers, and for a constant."""
    counts: dict[Annotated[str, Field(pattern=r"^(-?\d{1,18}|-?inf|min|max)$")], _Size] = {}
    """How many cells hold each value that has a meaning of its own, such as a mask's."""
    ascending: bool = False
    """Along the last axis."""
    distinct: tuple[_Size, ...] = ()
    """The axes over which no value repeats."""

    @property
    def cells(self) -> tuple[int, ...]:
        """The shape, with each expanded axis counted once."""
        strides = self.strides or [1] * len(self.shape)
        return tuple(n if s else min(n, 1) for n, s in zip(self.shape, strides, strict=True))

    @model_validator(mode="after")
    def _is_consistent(self) -> "Operand":
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise ValueError("`strides` and `shape` differ in length")
        low, high = self.range or (0, math.inf)
        if low > high:
            raise ValueError("`range` ends before it starts")
        if sum(self.counts.values()) > math.prod(self.cells):
            raise ValueError("`counts` has more cells than the tensor")
        if list(self.distinct) != sorted(set(self.distinct) & set(range(len(self.shape)))):
            raise ValueError("`distinct` must list axes of the tensor, in order")
        if self.distinct and math.prod(self.cells[n] for n in self.distinct) > high - low + 1:
            raise ValueError("`range` has too few values for `distinct`")
        return self


class Constant(_Model):
    """A dtype, layout, memory format or device."""

    torch: Annotated[str, Field(pattern=f"^({_CONSTANT})$")]


class Special(_Model):
    """A number that JSON lacks."""

    number: Literal["inf", "-inf", "nan"] | tuple[_Float, _Float]
    """A pair is a complex number."""


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return next((tag for tag in ("torch", "number") if tag in value), "tensor")
    forms: dict[type, str] = {Operand: "tensor", Constant: "torch", Special: "number", list: "list"}
    return forms.get(type(value), "value")


Item = Annotated[
    Annotated[Operand, Tag("tensor")]
    | Annotated[Constant, Tag("torch")]
    | Annotated[Special, Tag("number")]
    | Annotated[bool | _Number | str | None, Tag("value")],
    Discriminator(_form),
]
Value = Annotated[
    Annotated[Item, Tag("item")] | Annotated[list[Item], Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "item"),
]


class Line(_Model):
    """One call."""

    op: Annotated[str, Field(pattern=r"^\w+\.\w+$")]
    args: dict[str, Value]
    """By their names in the schema."""
    calls: Annotated[int, Field(ge=1)] = 1
    """How many of the program's calls it stands for."""

    def items(self) -> Iterator[tuple[str, Item]]:
        """Each argument with its name, and each of a list's items."""
        for name, value in self.args.items():
            yield from ((name, item) for item in (value if isinstance(value, list) else [value]))

    def __str__(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True), separators=(",", ":"))


def check_target(path: Path) -> None:
    """Raises `ValueError` if writing to a path would fail, or would destroy some other file."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a file")
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                _check_header(path, file.readline(_LONGEST_HEADER))
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, lines: Iterable[Line]) -> None:
    text = "".join(f"{line}\n" for line in (json.dumps({"format": FORMAT}), *lines))
    files.replace(path, text.encode())


@cache
def read(path: Path) -> dict[str, dict[int, Line]]:
    """Each op's calls, by line number. Raises `ValueError`, with the file and the cause."""
    found: dict[str, dict[int, Line]] = {}
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline(_LONGEST_HEADER))
            for number, text in enumerate(file, 2):
                if text.strip():
                    line = _parse(f"{path}:{number}", text)
                    found.setdefault(line.op, {})[number] = line
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return found


def read_all(paths: Iterable[Path]) -> list[Line]:
    return [line for path in paths for lines in read(path).values() for line in lines.values()]


def keys(path: Path) -> list[str]:
    """Validates a file, and lists its ops. Raises `ValueError`, with the file and the cause."""
    return sorted(read(path))


class _Header(BaseModel):
    format: Annotated[int, Field(strict=True, ge=1)]


def _check_header(path: Path, text: bytes) -> None:
    try:
        version = _Header.model_validate_json(text).format
    except ValidationError:
        cause = 'its first line is not {"format": 1}'
        raise ValueError(f"{path} is not from `flagreg record`: {cause}") from None
    if version > FORMAT:
        raise files.NewerFormat(
            f"{path}: its format {version} is newer than this release, which reads {FORMAT}"
        )


def _parse(where: str, text: bytes) -> Line:
    try:
        return Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if part not in ("item", "list"))
        cause = ": ".join(filter(None, [place, first["msg"].removeprefix("Value error, ")]))
        raise ValueError(f"{where}: not a recorded call: {one_line(cause, 300)}") from None
