"""Writes a translated list as an overlay, in which every entry is an op or else a comment."""

import re
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from flagreg.aten.names import family
from flagreg.manifest.loading import reference_to
from flagreg.manifest.models import SCHEMA_VERSION
from flagreg.review.lists.listing import Item
from flagreg.review.lists.translation import Translated, Translation
from flagreg.rules import composites
from flagreg.rules.check import NO_REASON, is_placeholder
from flagreg.text import inert, inert_json, one_line, printable, unused, wrap

_LINK = re.compile(r"https?://[^\s<>\"'()]*[\w/]")
_LATER = "# PyTorch turns these into other ops, which stay on FlagGems. See `flagreg explain`.\n"


@dataclass
class Group:
    """The entries that share a reason, which become one exclusion."""

    reason: str
    names: dict[str, list[Item]] = field(default_factory=dict)
    """aten names, and the entries that each came from."""
    versions: str | None = None
    """The FlagGems releases that it is limited to."""


@dataclass
class Overlay:
    groups: list[Group]
    left_out: dict[Item, str]
    """The entries that add no name, and why."""
    composites: dict[str, list[str]]
    """The names that this FlagGems never sees, and their parts that stay on it."""


def arrange(translation: Translation) -> Overlay:
    """Groups the names by reason. Each goes in once, unless it is excluded already."""
    inventory, listing = translation.inventory, translation.listing
    by_reason: dict[str, list[Translated]] = {}
    for entry in translation.excluded:
        by_reason.setdefault(_reason(entry.item), []).append(entry)

    claims: list[tuple[str, str, Item | None]] = []
    for reason, entries in by_reason.items():
        keys = [name for entry in entries for name in entry.names if "." in name]
        best = inventory.names_for(keys, translation.backend)
        claims += [(best.get(name, name), reason, e.item) for e in entries for name in e.names]
    reason = f"{NO_REASON} {listing.source} lists the ops to enable, and these are not among them."
    listed = {key for entry in translation.excluded for key in entry.matched}
    unlisted = [key for key in translation.not_included if key not in listed]
    rest = inventory.names_for(unlisted, translation.backend)
    claims += [(name, reason, None) for name in rest.values()]

    groups = {reason: Group(reason) for _, reason, _ in claims}
    owners = {key: f"{translation.manifest.name}'s {e}" for key, e in translation.inherited.items()}
    covered: dict[Item | None, str] = {}
    # Families go first, since one makes its overloads redundant. Then the entries with reasons.
    for name, reason, item in sorted(
        claims, key=lambda c: ("." in c[0], c[1].startswith(NO_REASON))
    ):
        keys, names = inventory.resolve(name), groups[reason].names
        if name in names or not all(key in owners for key in keys):
            items = names.setdefault(name, [])
            items += [item] if item and item not in items[-1:] else []
            owners |= {key: f"`{name}` in the overlay" for key in keys if key not in owners}
        else:
            covered[item] = f"{owners[keys[0]]} excludes it already"

    composite = _composites(groups.values(), owners.keys(), translation)
    arranged = [
        part
        for group in groups.values()
        for part in _split(group, composite, translation, covered)
        if part.names
    ]
    placed = {item for group in arranged for items in group.names.values() for item in items}
    unknown = "it names no aten op, and no function in FlagGems' table"
    left_out = {
        entry.item: covered.get(entry.item, unknown)
        for entry in translation.excluded
        if entry.item not in placed
    }
    return Overlay(arranged, left_out, composite)


def _composites(
    groups: Iterable[Group], excluded: Collection[str], translation: Translation
) -> dict[str, list[str]]:
    """The names that `check` would call ineffective."""
    found = {}
    for name in (name for group in groups for name in group.names):
        parts = composites.of_name(name, translation.inventory, translation.backend)
        if (routed := [key for key in parts.keys if key not in excluded]) or parts.is_unknown:
            found[name] = routed
    return found


def _split(
    group: Group, later: Collection[str], translation: Translation, covered: dict[Item | None, str]
) -> tuple[Group, Group]:
    """Limits the names in `later` to the releases that may have a kernel for them.

    The list's runtime left their parts on FlagGems, so the overlay does too.
    """
    versions = composites.later_releases(translation.inventory)
    inherited = translation.inherited_for({"flag_gems": versions}) if versions else {}
    now, then = Group(group.reason), Group(group.reason, versions=versions)
    for name, items in group.names.items():
        keys = translation.inventory.resolve(name)
        if name not in later:
            now.names[name] = items
            continue
        forms = [key for key in translation.rows((name,)) if key not in translation.inherited]
        now.names |= dict.fromkeys(forms, items)  # an `out=` form may have a kernel today
        if all(key in inherited for key in keys):
            owner = f"{translation.manifest.name}'s {inherited[keys[0]]}"
            covered |= dict.fromkeys(items, f"{owner} excludes it already")
        else:
            then.names[name] = items
    return now, then


def _reason(item: Item) -> str:
    if item.reason and not is_placeholder(item.reason):
        return printable(item.reason)
    said = f' It says only "{one_line(item.reason)}".' if item.reason else ""
    return printable(f"{NO_REASON} Imported from {item.source}.{said}")


def render(overlay: Overlay, translation: Translation, folder: Path, inventory: Path | None) -> str:
    """The overlay's text, for a file in `folder`. It names the `inventory` that it was made for."""
    listing, parent = translation.listing, translation.manifest
    head = [_comment(f"Imported from {listing.source} by `flagreg import`.")]
    head += [_comment(note) for note in listing.notes if note.startswith("INCOMPLETE")]
    head += [_comment(f"The list says: {comment}") for comment in listing.comments]
    if listing.included:
        head.append(_comment(f"It enables only: {', '.join(map(_cited, listing.included))}"))
    top: dict[str, object] = {
        "schema": SCHEMA_VERSION,
        "extends": reference_to(parent.path, folder),
    }
    if inventory:
        top["provider"] = {"inventory": reference_to(inventory, folder)}
    blocks = ["\n#\n".join(head) + "\n" + tomlkit.dumps(top)]

    taken = {entry.label for entry in (*parent.exclusions, *parent.patches)}
    for group in overlay.groups:
        stem = "unexplained" if group.reason.startswith(NO_REASON) else family(min(group.names))
        stem = f"imported-{stem.strip('_').replace('_', '-').lower()}"
        stem += "-later" * bool(group.versions)
        taken.add(handle := unused(stem, taken))
        blocks.append(_LATER * bool(group.versions) + f"[[exclude]]\n{_table(handle, group)}")
    if overlay.left_out:
        lines = [_comment(f"{_cited(item)}: {why}.") for item, why in overlay.left_out.items()]
        blocks.append("\n".join(["# Entries of the list that add nothing here", "#", *lines, ""]))
    return "\n".join(blocks)


def _comment(text: str) -> str:
    return wrap(one_line(text), "# ", "#   ")


def _cited(item: Item) -> str:
    return f'{item}, "{item.reason}"' if item.reason else str(item)


def _table(handle: str, group: Group) -> str:
    ops = tomlkit.array()
    for name, items in sorted(group.names.items()):
        # An entry is named again only where it was spelt otherwise.
        own = {name, name.removesuffix(".default")}
        origins = (item.place if item.name in own else str(item) for item in items)
        comment = inert(one_line(", ".join(filter(None, origins))))
        ops.add_line(name, indent="  ", comment=comment or None)
    ops.add_line(indent="")
    table = tomlkit.table()
    table.update(id=handle, ops=ops, reason=tomlkit.value(_string(group.reason)))
    if group.versions:
        table["versions"] = tomlkit.value(f'{{ flag_gems = "{group.versions}" }}')
    if link := _LINK.search(group.reason):
        table["evidence"] = tomlkit.value(f'{{ status = "reported", url = {_quoted(link[0])} }}')
    return table.as_string()


def _quoted(text: str) -> str:
    return inert_json(text, only_ascii=False)


def _string(text: str) -> str:
    """Quotes text for TOML, and folds it if it is long and folding changes nothing."""
    lines = textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)
    if len(text) < 90 or " ".join(lines) != text or any(x.startswith("::") for x in lines):
        return _quoted(text)
    return '"""\n' + " \\\n".join(_quoted(line)[1:-1] for line in lines) + '"""'
