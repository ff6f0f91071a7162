"""Validates one file, and turns pydantic's errors into problems with a line and a suggestion."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from flagreg.errors import Problem
from flagreg.manifest.base import Model
from flagreg.manifest.conditions import When
from flagreg.manifest.entries import Drop, Exclusion, Supply
from flagreg.manifest.models import SCHEMA_VERSION, Document
from flagreg.manifest.patches import Patch
from flagreg.manifest.source import Location, Source
from flagreg.text import choose_from, closest, one_line

_PATCHES: dict[str, type[Model]] = {
    get_args(model.model_fields["name"].annotation)[0]: model
    for model in get_args(get_args(Patch)[0])
}
_EXPECTED = {
    "bool_type": ("true or false", "write true or false, with no quotes"),
    "int_type": ("an integer", "write a whole number, with no quotes"),
    "string_type": ("text", "put it in quotes"),
    "tuple_type": ("a list", "put it in square brackets"),
    "dict_type": ("a table", "write { key = value }"),
    "model_type": ("a table", "write { key = value }"),
    "model_attributes_type": ("a table", "write { key = value }"),
}
_IF_MISSING = {
    "schema": f"start the file with schema = {SCHEMA_VERSION}",
    "reason": 'add reason = "..." to say what goes wrong, and when',
    "entry": 'add entry = "folder.module:function", for a module under vendor/',
    "instead": 'add instead = ["decompose"], or other remedies',
    "ops": 'add ops = ["..."] with aten names',
}


def validate(source: Source) -> tuple[Document | None, list[Problem]]:
    """Validates a file, apart from the tables that are merged with inherited ones.

    Those go through `validate_section`.
    """
    merged = ("device", "provider", "kernel", "aten-kernel", "workspace")
    return validate_as(Document, source, {k: v for k, v in source.data.items() if k not in merged})


def validate_as(model: type[Model], source: Source, data: Any) -> tuple[Any, list[Problem]]:
    try:
        return model.model_validate(data), []
    except ValidationError as error:
        return None, [_problem(source, e, e["loc"], model) for e in _distinct(error.errors())]


def validate_section(
    source: Source, path: Location, model: type[Model], merged: Any, *, final: bool
) -> tuple[Any, list[Problem]]:
    """Validates a merged section. Only the last file of a chain has to make it complete."""
    try:
        return model.model_validate(merged), []
    except ValidationError as error:

        def blamed(details: ErrorDetails) -> bool:
            if details["type"] == "missing":
                return final
            keys = takewhile(lambda part: isinstance(part, str) and part != "[key]", details["loc"])
            return source.get((*path, *keys)) is not None

        errors = _distinct([details for details in error.errors() if blamed(details)])
        return None, [_problem(source, e, (*path, *e["loc"]), Document) for e in errors]


def salvage(source: Source, name: str) -> Iterator[tuple[int, Any, bool]]:
    """Recovers the valid parts of an invalid file's entries, so that they are checked too.

    Yields each entry's index, its model without its invalid keys, and whether none were left out.
    """
    models: dict[str, Any] = {"exclude": Exclusion, "supply": Supply, "patch": Patch, "drop": Drop}
    adapter = TypeAdapter[Any](models[name])
    entries = source.data.get(name)
    for index, entry in enumerate(entries if isinstance(entries, list) else ()):
        if not isinstance(entry, dict):
            continue
        try:
            yield index, adapter.validate_python(entry), True
        except ValidationError as error:
            bad = {part for details in error.errors() for part in details["loc"][:2]}
            kept = {k: v for k, v in entry.items() if k not in bad}
            try:
                yield index, adapter.validate_python({"reason": "(invalid)"} | kept), False
            except ValidationError:
                continue


def _distinct(errors: list[ErrorDetails]) -> list[ErrorDetails]:
    """Leaves out errors that only follow from others."""
    unknown: dict[Location, list[str]] = {}
    for error in errors:
        if error["type"] == "extra_forbidden":
            unknown.setdefault(error["loc"][:-1], []).append(str(error["loc"][-1]))

    def follows(error: ErrorDetails) -> bool:
        if error["type"] == "missing":  # the key is there, misspelt
            return closest(str(error["loc"][-1]), unknown.get(error["loc"][:-1], ())) is not None
        return error["type"] == "too_short" and bool(error["input"])  # its items are invalid

    return [error for error in errors if not follows(error)]


def _keys(model: type[Model], location: Location) -> list[str]:
    """The keys of the table at `location`."""

    def models(annotation: Any) -> Iterator[type[Model]]:
        if get_args(annotation):
            for argument in get_args(annotation):
                yield from models(argument)
        elif isinstance(annotation, type) and issubclass(annotation, Model):
            yield annotation

    def depth(annotation: Any) -> int:
        return 1 + depth(get_args(annotation)[1]) if get_origin(annotation) is dict else 0

    parts = (part for part in location if isinstance(part, str))
    for part in parts:
        fields = {field.alias: field for field in model.model_fields.values()}
        annotation = fields[part].annotation if part in fields else _PATCHES[part]
        model = next(models(annotation))
        for _ in range(depth(annotation)):  # the names that the user gave
            next(parts)
    return [field.alias or name for name, field in model.model_fields.items()]


def _problem(source: Source, error: ErrorDetails, path: Location, root: type[Model]) -> Problem:
    # pydantic puts a patch's name, and a marker for invalid keys, into the path.
    location = path[:2] + path[3:] if path[0] == "patch" else path
    location = tuple(part for part in location if part != "[key]")
    key = next(part for part in reversed(location) if isinstance(part, str))
    kind, value, context = error["type"], error["input"], error.get("ctx", {})

    if kind == "flagreg":
        message, suggestion = context["message"], context["suggestion"]
    elif kind == "extra_forbidden":
        message, suggestion = f"unknown key `{key}`", choose_from(key, _keys(root, path[:-1]))
        if key in _keys(root, ()):
            suggestion = "move it above the first table"
        elif len(path) == 3 and path[0] == "exclude" and key in _keys(When, ()):
            suggestion = f"it is a condition: write when = {{ {key} = ... }}"
    elif kind == "missing":
        message, suggestion = f"`{key}` is missing", _IF_MISSING.get(key, f"add `{key}`")
    elif kind == "union_tag_not_found":
        message, suggestion = "this patch has no `name`", choose_from("", list(_PATCHES))
    elif kind == "union_tag_invalid":
        location += ("name",)
        message = f"unknown patch `{context['tag']}`"
        suggestion = choose_from(context["tag"], list(_PATCHES))
    elif kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        message = f"`{key}` cannot be `{one_line(str(value), 60)}`"
        same = [choice for choice in choices if choice.lower() == str(value).lower()]
        suggestion = choose_from(str(value), choices) if not same else f"did you mean `{same[0]}`?"
    elif kind == "tuple_type" and len(location) == 1:
        message = f"[{key}] is a single table, and a manifest has a list of them"
        if not isinstance(value, dict):
            message = f"`{key}` must be a list of tables"
        suggestion = f"write [[{key}]] for each entry"
    elif len(location) == 2 and kind in _EXPECTED and isinstance(location[1], int):
        message, suggestion = f"`{key}` must be a list of tables", f"write [[{key}]] for each entry"
    elif kind in _EXPECTED:
        expected, suggestion = _EXPECTED[kind]
        subject = f"each item of `{key}`" if isinstance(location[-1], int) else f"`{key}`"
        message = f"{subject} must be {expected}"
    elif kind in ("too_short", "string_too_short"):
        message, suggestion = f"`{key}` is empty", "fill it in, or delete it"
    else:
        message, suggestion = f"`{key}` is invalid", error["msg"][0].lower() + error["msg"][1:]
    return source.problem(location, message, suggestion)
