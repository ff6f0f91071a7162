"""What `Activation.usage` returns, and `flagreg run --usage` writes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from flagreg import files

FORMAT = 1

_MEASURES = ("count", "bytes", "seconds")


class Calls(BaseModel):
    """The calls of one op, from one line, that went the same way."""

    op: str
    where: Literal["device", "host"]
    via: str
    why: tuple[str, ...] = ()
    source: str | None = None
    count: int = Field(ge=0)
    bytes: int = Field(0, ge=0)
    seconds: float = Field(0, ge=0, allow_inf_nan=False)


class Usage(BaseModel):
    format: int = FORMAT
    calls: list[Calls]

    @property
    def on_host(self) -> list[Calls]:
        """The calls that left the device, the most costly first."""
        found = (calls for calls in self.calls if calls.where == "host")
        return sorted(found, key=lambda calls: (-calls.seconds, -calls.bytes, calls.op))


def total(calls: Iterable[Calls]) -> int:
    return sum(each.count for each in calls)


def load(path: Path) -> Usage:
    """Raises `ValueError`, with the cause."""
    try:
        return files.read_json(path, Usage, "from `flagreg run --usage`")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def merge(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Adds up the calls of several processes. With no parts, it gives an empty result."""
    rows: dict[str, dict[str, Any]] = {}
    for call in (call for part in parts for call in part["calls"]):
        site = {name: value for name, value in call.items() if name not in _MEASURES}
        row = rows.setdefault(repr(site), site | dict.fromkeys(_MEASURES, 0))
        row.update({name: row[name] + call[name] for name in _MEASURES})
    return {"format": FORMAT, "calls": list(rows.values())}
