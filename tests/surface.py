"""Describes the public interface as data, so that a release can be compared with a later one."""

import enum
import inspect
import typing

import typer.main

import flagreg
from flagreg.cli import app


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def python_name(name):
    value = getattr(flagreg, name)
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    # Users construct exceptions, and get the other classes from functions.
    special = ("__enter__", "__exit__", *["__init__"] * issubclass(value, Exception))
    own = {k: v for k, v in vars(value).items() if not k.startswith("_") or k in special}
    return {
        "bases": [base.__name__ for base in value.__mro__[1:]],
        "members": {k: parameters(v) if callable(v) else "property" for k, v in own.items()},
    }


def choices(annotation):
    kinds = (annotation, *typing.get_args(annotation))
    return [choice.value for kind in kinds if isinstance(kind, enum.EnumMeta) for choice in kind]


def commands(command=None, name="flagreg"):
    """Each command's parameters: an option by each of its spellings, an argument by position."""
    command, found = command or typer.main.get_command(app), {}
    for position, p in enumerate(command.params):
        default = getattr(p.default, "value", p.default)
        for spelling in p.opts if p.opts[0].startswith("-") else [f"argument {position + 1}"]:
            found[spelling] = {
                "required": p.required,
                "flag": getattr(p, "is_flag", False),
                "repeats": p.multiple or p.nargs == -1,
                "default": None if default is None else str(default),
                "choices": choices(typing.get_type_hints(command.callback)[p.name]),
            }
    yield name, found
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")
