"""What all manifest models share."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictStr, WithJsonSchema
from pydantic_core import PydanticCustomError

from flagreg.text import choose_from


class Model(BaseModel):
    """A frozen table with kebab-case keys and no others."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        defer_build=True,
    )


def invalid(message: str, suggestion: str) -> PydanticCustomError:
    """A validation error that says what to do about it."""
    return PydanticCustomError(
        "flagreg", "{message}", {"suggestion": suggestion, "message": message}
    )


def one_of(
    noun: str, choices: Collection[str], suggest: Callable[[str, list[str]], str] = choose_from
) -> tuple[AfterValidator, WithJsonSchema]:
    """Annotations for a string that must be among `choices`."""

    def validate(value: str) -> str:
        if value not in choices:
            raise invalid(f"unknown {noun} `{value}`", suggest(value, list(choices)))
        return value

    return AfterValidator(validate), WithJsonSchema({"enum": list(choices)})


def _is_word(value: str, extra: str) -> bool:
    return bool(value) and all(char.isalnum() or char in "_" + extra for char in value)


def is_id(value: str) -> bool:
    return _is_word(value, "-.")


def _word(what: str, example: str, *, extra: str = "") -> AfterValidator:
    def validate(value: str) -> str:
        if not _is_word(value, extra):
            raise invalid(f"`{value}` is not {what}", f'write it like "{example}"')
        return value

    return AfterValidator(validate)


def _dotted(value: str) -> str:
    if not all(part.isidentifier() for part in value.split(".")):
        raise invalid(f"`{value}` is not a dotted Python name", 'write it like "package.module"')
    return value


Name = Annotated[StrictStr, _word("a plain name", "flagos")]
Id = Annotated[StrictStr, _word("a valid id", "float-modulo", extra="-.")]
Dotted = Annotated[StrictStr, AfterValidator(_dotted)]
NonEmpty = Annotated[StrictStr, Field(min_length=1)]
Reason = Annotated[
    StrictStr,
    WithJsonSchema({"type": "string", "minLength": 1}),
    Field(description="Why this entry exists, for the reviewer who has to decide on it."),
]


def optional_in_overlays(schema: dict[str, Any]) -> None:
    """Marks a table's keys as optional in the JSON Schema, since overlays inherit them."""
    schema.pop("required", None)
