"""The dates in a manifest, and the numbers that users write in their place."""

import datetime
import re
from contextlib import suppress
from typing import Annotated

from pydantic import BeforeValidator

from flagreg.manifest.base import invalid
from flagreg.text import one_line


def of_number(value: object) -> datetime.date | None:
    """The day that a number means: 20260331, the same with an hour, or Unix time in seconds."""
    if type(value) is not int:
        return None
    if parts := re.fullmatch(r"(\d{4})(\d\d)(\d\d)|(20\d\d)(\d\d)(\d\d)\d\d", str(value)):
        with suppress(ValueError):
            return datetime.date(*map(int, filter(None, parts.groups())))
    if 10**9 <= value < 10**10:
        return datetime.datetime.fromtimestamp(value, datetime.timezone.utc).date()
    return None


def _day(value: object) -> datetime.date:
    if not isinstance(value, int):
        with suppress(ValueError):
            return datetime.date.fromisoformat(str(value))
    meant = value.date() if isinstance(value, datetime.datetime) else of_number(value)
    suggestion = f"write {meant}" if meant else "write it like 2026-03-31"
    raise invalid(f"`{one_line(str(value), 60)}` is not a date", suggestion)


Day = Annotated[datetime.date, BeforeValidator(_day)]
DayOrNumber = Annotated[datetime.date, BeforeValidator(lambda v: of_number(v) or _day(v))]
"""For a key that stored manifests may have a number for. `check` warns of one."""
