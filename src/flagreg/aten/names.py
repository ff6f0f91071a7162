"""How manifests name ops.

A *key* is always `name.overload`, as in `sort.stable` or `gelu.default`. A *family* is every
overload of a name, with its in-place and `out=` forms.
"""

import re
from functools import cache

_IN_PLACE_OPERATOR = re.compile(r"__i(and|or|xor|lshift|rshift)__")


def to_key(name: str) -> str:
    """The key of an overload as torch or FlagGems spells it: `aten::gelu` is `gelu.default`."""
    name = name.removeprefix("aten::")
    return name if "." in name else f"{name}.default"


def qualified(key: str) -> str:
    """A key as the dispatcher spells it."""
    return f"aten::{key.removesuffix('.default')}"


@cache
def family(name: str) -> str:
    """The family of a key or a bare name: `fill_.Scalar` and `fill.Tensor_out` are in `fill`."""
    base = name.partition(".")[0]
    if base.startswith("__") and base.endswith("__"):
        return _IN_PLACE_OPERATOR.sub(r"__\1__", base)
    return base.removesuffix("_").removesuffix("_functional")


def alphabetical(key: str) -> tuple[str, str]:
    """A sort key that puts `_softmax` beside `softmax`."""
    return key.lstrip("_"), key
