"""What all manifest models share."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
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


def _specifier(value: str) -> str:
    try:
        if SpecifierSet(value):
            return value
    except InvalidSpecifier:
        pass
    raise invalid(f"`{value}` is not a version range", 'write it like "<5.4" or ">=3.3,<3.7"')


Name = Annotated[StrictStr, _word("a plain name", "flagos")]
Id = Annotated[StrictStr, _word("a valid id", "float-modulo", extra="-.")]
Dotted = Annotated[StrictStr, AfterValidator(_dotted)]
NonEmpty = Annotated[StrictStr, Field(min_length=1)]
VersionRange = Annotated[StrictStr, AfterValidator(_specifier)]
Reason = Annotated[
    StrictStr,
    WithJsonSchema({"type": "string", "minLength": 1}),
    Field(description="Why this entry exists, for the reviewer who has to decide on it."),
]


class Versions(Model):
    """The package versions that an entry applies to. A package left out may have any version."""

    flag_gems: VersionRange | None = Field(None, alias="flag_gems")
    torch: VersionRange | None = None
    triton: VersionRange | None = None

    def ranges(self) -> dict[str, str]:
        return {package: wanted for package, wanted in self if wanted is not None}

    def mismatch(self, installed: dict[str, str]) -> str | None:
        """Why the entry does not apply to these versions, or None if it does.

        Vendor builds and pre-releases count as their base version. A version that cannot be
        read counts as a match, because applying an exclusion is the safe mistake.
        """
        for package, wanted in self.ranges().items():
            try:
                version = Version(installed.get(package, "")).base_version
            except InvalidVersion:
                continue
            if not SpecifierSet(wanted).contains(version):
                return f"needs {package} {wanted}, and this is {installed[package]}"
        return None


def satisfiable(wanted: str) -> bool:
    """Whether any release lies in a range. It tries each bound and the release just above it."""
    specifiers = SpecifierSet(wanted)
    candidates = ["0"]
    for specifier in specifiers:
        try:
            release = Version(specifier.version.removesuffix(".*")).release
        except InvalidVersion:
            continue
        bound = ".".join(map(str, release))
        following = ".".join(map(str, (*release[:-1], release[-1] + 1)))
        candidates += [bound, f"{bound}.0.0.0.1", following]
    return any(map(specifiers.contains, candidates))


def optional_in_overlays(schema: dict[str, Any]) -> None:
    """Marks a table's keys as optional in the JSON Schema, since overlays inherit them."""
    schema.pop("required", None)
