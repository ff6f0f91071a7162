"""Ranks the calls that left the device, as text."""

from flagreg.review.results.usage import Usage, total
from flagreg.review.usage.causes import Causes
from flagreg.rules.table import RuleTable
from flagreg.text import count, duration, size, table

_MOST_SHOWN = 20


def as_text(usage: Usage, rules: RuleTable) -> str | None:
    if not (on_host := usage.on_host):
        return None
    causes, shown, rest = Causes(rules), on_host[:_MOST_SHOWN], on_host[_MOST_SHOWN:]
    rows = [
        (
            *(duration(calls.seconds), size(calls.bytes), calls.count, calls.op),
            *(calls.source or "", (cause := causes.of(calls)).entry, cause.advice),
        )
        for calls in shown
    ]
    seconds, moved = sum(c.seconds for c in on_host), sum(c.bytes for c in on_host)
    lines = [
        f"what left the device, the slowest first: {total(on_host)} of "
        f"{count(total(usage.calls), 'call')}, in {duration(seconds)}, with {size(moved)}",
        table([("time", "operands", "calls", "op", "line", "because", "to bring it back"), *rows]),
    ]
    if rest:
        lines.append(
            f"and {count(len(rest), 'more row')}, with {count(total(rest), 'call')} in "
            f"{duration(sum(calls.seconds for calls in rest))}; --usage FILE lists them all"
        )
    return "\n".join(lines)
