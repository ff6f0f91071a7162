"""The dtype names that a manifest may use, and what other spellings of them mean."""

import re
from collections.abc import Collection

from pydantic import AfterValidator, WithJsonSchema

from flagreg.manifest.base import one_of
from flagreg.text import closest

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
DTYPE_GROUPS = {
    "floating": ("float16", "bfloat16", "float32", "float64", *FLOAT8),
    "integer": ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    "complex": ("complex32", "complex64", "complex128"),
}
DTYPES = ("bool", *(name for group in DTYPE_GROUPS.values() for name in group))

# PyTorch's aliases, and the names that its tensor types and error messages use.
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "boolean": "bool",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "complexhalf": "complex32",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}
_PREFIXES = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_GROUP_OF = {"float": "floating", "int": "integer"}


def expand_dtypes(names: tuple[str, ...]) -> frozenset[str]:
    """The dtypes that these dtype and group names stand for."""
    return frozenset(dtype for name in names for dtype in DTYPE_GROUPS.get(name, (name,)))


def suggest_dtype(name: str, choices: Collection[str]) -> str:
    """Says what to write for a name that is not among `choices`. It never changes the width."""
    word = re.split(r"[.:]", name[:100].strip().lower())[-1].removesuffix("tensor")
    word = re.sub(r"^[a-z]+(?=\d)", lambda m: _PREFIXES.get(m[0], m[0]), word.replace("-", "_"))
    known = [*DTYPES, *DTYPE_GROUPS, *_ALIASES]
    digits = re.findall(r"\d+", word)
    alike = [each for each in known if re.findall(r"\d+", each) == digits]
    # `qint8` is another dtype, and no misspelling.
    match = None if word.startswith("q") else closest(word, alike)
    if (meant := _ALIASES.get(match or "", match)) not in choices:
        longer = [each for each in choices if each.startswith(f"{word}_")]
        return f"use one of: {', '.join(longer or choices)}"
    group = _GROUP_OF.get(match or "")
    wider = f" For every such dtype, write `{group}`" * (group in choices)
    return f"did you mean `{meant}`?{wider}"


def dtype_among(choices: Collection[str]) -> tuple[AfterValidator, WithJsonSchema]:
    """Annotations for a string that must be one of these dtypes."""
    return one_of("dtype", choices, suggest_dtype)
