"""What `Activation.usage` returns, and `flagreg run --usage` writes."""

from collections.abc import Iterable
from typing import Any

FORMAT = 1

_MEASURES = ("count", "bytes", "seconds")


def merge(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Adds up the calls of several processes. With no parts, it gives an empty result."""
    rows: dict[str, dict[str, Any]] = {}
    for call in (call for part in parts for call in part["calls"]):
        site = {name: value for name, value in call.items() if name not in _MEASURES}
        row = rows.setdefault(repr(site), site | dict.fromkeys(_MEASURES, 0))
        row.update({name: row[name] + call[name] for name in _MEASURES})
    return {"format": FORMAT, "calls": list(rows.values())}
