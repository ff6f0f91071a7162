"""Prints a diff for a terminal, as Markdown, and as JSON."""

from collections.abc import Iterator

from flagreg.review import markdown as md
from flagreg.review.diff.model import Change, Comparison, Diff, Fact, Rationale
from flagreg.text import count, inert, inert_json, wrap

_STATES = {
    "unchanged": "no change in effect",
    "changed": "changed",
    "added": "new",
    "deleted": "deleted",
    "invalid": "invalid",
}


def as_json(diff: Diff) -> str:
    return inert_json(diff.model_dump(mode="json"), indent=2) + "\n"


def _summary(comparison: Comparison) -> str:
    parts = [_STATES[comparison.state]]
    if comparison.renamed_from:
        parts.insert(0, f"renamed from {comparison.renamed_from}")
    before, after = comparison.counts_before, comparison.counts_after
    if before and not after:
        parts.append(f"it had {count(before['registered'], 'op')} on FlagGems")
    elif before and after and comparison.state != "unchanged":
        was, now = before["registered"], after["registered"]
        parts.append(
            f"{count(now, 'op')} on FlagGems, {'as before' if was == now else f'from {was}'}"
        )
    return "; ".join(parts)


def _verdict(diff: Diff) -> str:
    if not diff.comparisons:
        return "There is no manifest to compare."
    changes = sum(len(comparison.changes) for comparison in diff.comparisons)
    parts = [count(changes, "change"), count(len(diff.callouts), "callout")]
    for state in ("added", "deleted", "invalid"):
        if found := sum(comparison.state == state for comparison in diff.comparisons):
            parts.append(f"{count(found, 'manifest')} {state}")
    summary = ", ".join(parts) if changes or parts[2:] else "No change in effect"
    return f"{summary}. This compares {diff.new} with {diff.old}."


def _place(item: Fact | Rationale) -> str:
    return f"{'inherited from ' * item.inherited}{item.origin}"


def _stated(fact: Fact) -> str:
    return f"{fact.text} ({_place(fact)})" if fact.origin else fact.text


def _details(entry: Rationale) -> Iterator[tuple[str, str]]:
    ranges = ", ".join(f"{package} {wanted}" for package, wanted in entry.versions.items())
    details = {
        "now": entry.fate,
        "when": entry.when,
        "versions": ranges,
        "symptom": entry.symptom,
        "reason": entry.reason,
        "owner": entry.owner,
        "review-by": entry.review_by.isoformat() if entry.review_by else None,
    }
    return ((name, value) for name, value in details.items() if value)


def _sides(change: Change) -> Iterator[tuple[str, list[Rationale], list[Fact]]]:
    yield "-", change.removed, change.before
    yield "+", change.added, change.after


def as_text(diff: Diff) -> Iterator[tuple[str, str | None]]:
    """Blocks of lines, each with its colour."""
    for comparison in diff.comparisons:
        yield wrap(f"{comparison.name}: {_summary(comparison)}", "", "    "), "cyan"
        if comparison.note:
            yield wrap(comparison.note, "  ", "    "), None
        yield from ((inert(problem), "red") for problem in comparison.problems)
        for change in comparison.changes:
            yield "", None
            yield from _text(change)
        if comparison.changes or comparison is diff.comparisons[-1]:
            yield "", None
    yield wrap(_verdict(diff)), None


def _text(change: Change) -> Iterator[tuple[str, str | None]]:
    yield wrap(change.title + f": {', '.join(change.ops)}" * bool(change.ops), "  ", " " * 6), None
    yield from ((f"    ! {callout}", "yellow") for callout in change.callouts)
    for sign, entries, facts in _sides(change):
        colour = "red" if sign == "-" else "green"
        for entry in entries:
            yield wrap(f"{entry.id or 'exclusion'} ({_place(entry)})", f"    {sign} "), colour
            for name, value in (*_details(entry), ("evidence", str(entry.evidence or "none"))):
                yield wrap(f"{name}: {value}", " " * 8, " " * 12), None
        yield from ((wrap(_stated(fact), f"    {sign} ", " " * 8), colour) for fact in facts)


def as_markdown(diff: Diff) -> str:
    blocks = ["## Changes in effect", md.text(_verdict(diff))]
    callouts = [
        f"> - **{callout.capitalize()}** in {md.code(comparison.name)}: {_brief(change)}"
        for comparison in diff.comparisons
        for change in comparison.changes
        for callout in change.callouts
    ]
    if callouts:
        blocks.append("\n".join(["> [!WARNING]", *callouts]))
    for comparison in diff.comparisons:
        if comparison.state == "unchanged" and not comparison.renamed_from:
            continue
        summary = _summary(comparison)
        blocks.append(f"### {md.code(comparison.name)}")
        blocks.append(md.text(f"{summary[0].upper()}{summary[1:]}. {comparison.note or ''}"))
        if comparison.problems:
            blocks.append("\n".join(f"- At {md.text(problem)}" for problem in comparison.problems))
        blocks += [block for change in comparison.changes for block in _markdown(change)]
    quiet = [c.name for c in diff.comparisons if c.state == "unchanged" and not c.renamed_from]
    if quiet:
        blocks.append(f"No change in effect for {md.codes(quiet)}.")
    return "\n\n".join(blocks) + "\n"


def _brief(change: Change) -> str:
    more = f" and {len(change.ops) - 3} more" * (len(change.ops) > 3)
    return md.text(change.title) + f" ({md.codes(change.ops[:3])}{more})" * bool(change.ops)


def _markdown(change: Change) -> Iterator[str]:
    yield f"#### {':warning: ' * bool(change.callouts)}{md.text(change.title)}"
    if change.ops:
        yield f"Ops: {md.codes(change.ops)}"
    items, lines = [], []
    for sign, entries, facts in _sides(change):
        for entry in entries:
            name = md.code(entry.id) if entry.id else "exclusion"
            side = "Before" if sign == "-" else "After"
            items.append(f"- **{side}:** {name} ({md.text(_place(entry))})")
            items += [f"  - {key.capitalize()}: {md.text(text)}" for key, text in _details(entry)]
            items.append(f"  - Evidence: {md.evidence(entry.evidence)}")
        # Every line starts with its sign, so none can close the fence.
        lines += [wrap(_stated(fact), f"{sign} ", f"{sign}     ") for fact in facts]
    if items:
        yield "\n".join(items)
    if lines:
        yield "\n".join(["```diff", *lines, "```"])
