"""Compares two rule tables' versions, [device], [provider], patches and workspaces."""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from flagreg.manifest.base import Model
from flagreg.manifest.conditions import Range
from flagreg.manifest.entries import Justified
from flagreg.manifest.models import Entry, Manifest
from flagreg.manifest.patches import PatchEntry
from flagreg.manifest.source import Location
from flagreg.review.diff import entries
from flagreg.review.diff.model import Callout, Change, Fact
from flagreg.rules.table import RuleTable

Values = dict[tuple[str, ...], str]
"""A table's keys, however deep, and their values as text."""


def changes(old: RuleTable, new: RuleTable, *, is_new: bool) -> Iterator[Change]:
    """Yields the changes. With `is_new`, all of [device] and [provider] counts as added."""
    was, now = (plan.inventory.versions.items() for plan in (old, new))
    if was != now:
        before, after = (
            [Fact(text=" ".join(v)) for v in sorted(d)] for d in (was - now, now - was)
        )
        yield Change(kind="versions", title="The versions change", before=before, after=after)
    for name in ("device", "provider"):
        earlier = {} if is_new else values(getattr(old.manifest, name))
        later = values(getattr(new.manifest, name))
        if earlier != later:
            yield Change(
                kind=name,
                title=f"[{name}] {verb(earlier, later)}",
                before=facts(earlier, later, old.manifest, (name,)),
                after=facts(later, earlier, new.manifest, (name,)),
            )
    yield from _patches(old, new)
    yield from _workspaces(old.manifest, new.manifest)


def verb(before: object, after: object) -> str:
    return "changes" if before and after else "is added" if after else "is removed"


def values(model: Model, *, without: Collection[str] = ()) -> Values:
    """Flattens a model into keys and text, ignoring sets' order and reasons' line breaks."""

    def walk(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], str]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk((*path, key), inner)
        elif path == ("choices",):
            for choice in value:
                name = f"{choice['kernel']} {choice['dtype']} {list(choice['sizes'])}"
                yield (*path, name), json.dumps(choice["config"], sort_keys=True)
        elif path[0] == "tiles":
            for number, tile in enumerate(value, 1):  # the first that holds wins, so order counts
                bounds = sorted(f"{name} {Range(**ends)}" for name, ends in tile["when"].items())
                launch = f"{list(tile['block'])}, {tile['warps']} warps, {tile['stages']} stages"
                yield (*path, str(number)), f"{launch}, for {' and '.join(bounds) or 'any call'}"
        elif path == ("reason",) and value:
            yield path, f'"{" ".join(value.split())}"'
        elif value not in (None, ()) or (path, value) == (("libdevice",), ()):
            is_set = isinstance(value, tuple) and path != ("grid-limits",)
            value = sorted(set(value)) if is_set else value
            yield path, json.dumps(value, ensure_ascii=False)

    return dict(walk((), model.model_dump(by_alias=True, exclude=set(without))))


def facts(these: Values, those: Values, manifest: Manifest, table: Location | None) -> list[Fact]:
    """The keys of `these` that `those` lack or set otherwise, with their places in `table`."""
    lines = {path: f"{'.'.join(path)} = {v}" for path, v in these.items() if those.get(path) != v}
    if table is None:
        return [Fact(text=line) for line in lines.values()]
    # A tile's place is that of its template.
    places = {path: path[:2] if path[0] == "tiles" else path for path in lines}
    return [Fact.at(line, manifest, (*table, *places[path])) for path, line in lines.items()]


def _workspaces(old: Manifest, new: Manifest) -> Iterator[Change]:
    was, now = ({table.name: values(table.spec) for table in m.workspaces} for m in (old, new))
    for name in sorted(was.keys() | now.keys()):
        earlier, later = was.get(name, {}), now.get(name, {})
        if earlier != later:
            yield Change(
                kind="workspace",
                title=f"Workspace {name} {verb(earlier, later)}",
                before=facts(earlier, later, old, ("workspace", name)),
                after=facts(later, earlier, new, ("workspace", name)),
            )


def _parameters(entry: Entry[PatchEntry] | None) -> Values:
    return values(entry.spec, without=("name", *Justified.model_fields)) if entry else {}


def _patches(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    def content(entry: Entry[PatchEntry], plan: RuleTable) -> Hashable:
        spec, applies = entry.spec, entry not in plan.lapsed
        parameters = frozenset(_parameters(entry).items())
        return spec.name, parameters, applies, entries.versions(spec), entries.rationale(spec)

    def unmatched(this: RuleTable, that: RuleTable) -> list[Entry[PatchEntry]]:
        known = {content(entry, that) for entry in that.manifest.patches}
        return [entry for entry in this.manifest.patches if content(entry, this) not in known]

    gone, come = unmatched(old, new), unmatched(new, old)
    # A patch is paired with one of the same label, or else with any other of its name.
    labelled = {(entry.spec.name, entry.label): entry for entry in come}
    pairs = {before: labelled.pop((before.spec.name, before.label), None) for before in gone}
    spare, paired = defaultdict[str, list[Entry[PatchEntry]]](list), set(pairs.values())
    for entry in (entry for entry in reversed(come) if entry not in paired):
        spare[entry.spec.name].append(entry)
    fates = entries.Fates(old, new)
    for before, after in pairs.items():
        if after is None and (alike := spare[before.spec.name]):
            paired.add(after := alike.pop())
        yield _patch(before, after, old, new, fates)
    yield from (_patch(None, after, old, new, fates) for after in come if after not in paired)


def _patch(
    before: Entry[PatchEntry] | None,
    after: Entry[PatchEntry] | None,
    old: RuleTable,
    new: RuleTable,
    fates: entries.Fates,
) -> Change:
    earlier, later = _parameters(before), _parameters(after)
    callouts: list[Callout] = []
    what = verb(before, after)
    if before and before not in old.lapsed and (not after or after in new.lapsed):
        callouts.append("patch dropped")
        what = "no longer applies" if after else what
    elif (
        before and after and not entries.machines(after.spec).covers(entries.machines(before.spec))
    ):
        callouts.append("patch dropped")
    elif before and after and before.spec.evidence and not after.spec.evidence:
        callouts.append("evidence removed")
    return Change(
        kind="patch",
        title=f"Patch {next(entry.label for entry in (after, before) if entry)} {what}",
        callouts=callouts,
        before=facts(earlier, later, old.manifest, None),
        after=facts(later, earlier, new.manifest, None),
        removed=fates.removed(filter(None, [before])),
        added=entries.added(filter(None, [after]), new),
    )
