"""Finds entries that need someone's attention, though they work as they are."""

import datetime
from collections.abc import Iterator

from flagreg.errors import Problem
from flagreg.manifest import dates
from flagreg.manifest.entries import Justified
from flagreg.manifest.loading import Draft
from flagreg.manifest.versions import likely_meant
from flagreg.text import count, one_line


def problems(draft: Draft, versions: dict[str, str], today: datetime.date) -> Iterator[Problem]:
    for entry in (entry for entry in draft.entries if entry not in draft.dropped):
        spec = entry.spec
        name = f"the drop of `{spec.id}`"
        if isinstance(spec, Justified):
            name = f"`{spec.handle}`" if spec.handle else "this entry"
        if spec.review_by and spec.review_by < today:
            late = count((today - spec.review_by).days, "day")
            message = f"{name} is overdue: its review was due by {spec.review_by}, {late} ago"
            ask = f"ask {one_line(spec.owner, 80)}" if spec.owner else "see"
            suggestion = f"{ask} whether it is still needed, then remove it or move `review-by`"
            yield entry.problem(("review-by",), message, suggestion, "warning")
        if not isinstance(spec, Justified):
            continue
        for package, doubt in spec.versions.doubts(versions).items():
            suggestion = "compare the name with `pip list`, or check where it is installed"
            if package in versions:
                suggestion = "use a build whose version follows PEP 440, or delete the range"
            elif meant := likely_meant(package):
                suggestion = f"did you mean `{meant}`?"
            message = f"{doubt}, so {name} stays in force"
            yield entry.problem(("versions", package), message, suggestion, "warning")
        number = entry.source.get((*entry.location, "evidence", "date"))
        if day := dates.of_number(number):
            message = f"`{number}` is a number and not a date, and is read as {day}"
            yield entry.problem(("evidence", "date"), message, f"write date = {day}", "warning")
