"""Writes proposed exclusions into a new overlay, or into an existing manifest."""

import codecs
import datetime
import json
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from flagreg import files
from flagreg.aten.names import family
from flagreg.errors import Problem
from flagreg.manifest import loading, source
from flagreg.manifest.entries import Evidence, Symptom
from flagreg.manifest.models import SCHEMA_VERSION
from flagreg.manifest.repairs import Remedy
from flagreg.manifest.tiles import Tile
from flagreg.review.results.verify import Platform
from flagreg.rules.check import Checked, check
from flagreg.rules.conditions import Condition, InRange
from flagreg.text import unused

_WIDTH = 100
_FIRST_EXCLUSION = re.compile(r"^(#.*\n+)*\[\[\s*exclude\s*\]\]", re.MULTILINE)


@dataclass(frozen=True)
class Proposal:
    id: str
    keys: tuple[str, ...]
    when: Condition
    symptom: Symptom
    reason: str
    evidence: Evidence
    instead: tuple[Remedy, ...] = ()
    is_of_repair: bool = False
    """Whether it was a repair that failed, so that an exclusion with `instead` is no cover."""
    is_of_generated: bool = False
    """Whether a kernel of `torch.compile` failed, which only an entry about the chip covers."""
    repairs_always: bool = False
    goes_first: bool = False
    """Whether it must come before the file's own entries, which would take some of its calls."""


Tiles = Mapping[str, Sequence[tuple[Tile, str]]]
"""By template, new rows of `[device.tiles]`, each with a comment."""


def evidence_from(platform: Platform) -> Evidence:
    status: Any = "simulated" if platform.simulated else "reproduced"
    return Evidence(status=status, where=str(platform), date=datetime.date.today())


def check_target(path: Path, base: Checked) -> None:
    """Raises now, rather than after a long run, if proposals could not be written to `path`."""
    if not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder does not exist, or is read-only")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot write {path}: it is read-only")
    if path.exists() and check(path).manifest.provider.backend != base.manifest.provider.backend:
        raise ValueError(f"{path} is a manifest for another vendor than {base.manifest.name}")


def write(
    path: Path, base: Checked, proposals: Sequence[Proposal], tiles: Tiles | None = None
) -> tuple[int, list[Problem]]:
    """Adds the proposals that the file does not cover already.

    Returns how many entries were added, and any of the file's own that they make redundant.
    """
    original = path.read_bytes() if path.exists() else b""
    text = source.read(path).text if original else _overlay(path, base)
    known = check(path) if original else base
    taken = {entry.spec.id for entry in known.manifest.exclusions} | {
        e.spec.handle for e in known.manifest.patches
    }
    entries, text = [], _with_tiles(text, tiles, known) if tiles else text
    for proposal in proposals:
        if keys := _uncovered(proposal, known):
            entries.append(replace(proposal, id=unused(proposal.id, taken), keys=keys))
            taken.add(entries[-1].id)

    with files.staged(path) as draft:
        while True:
            names = [_names(entry.keys, base) for entry in entries]
            rendered = _render(text, entries, names)
            rendered = rendered.replace("\n", "\r\n") if b"\r\n" in original else rendered
            bom = codecs.BOM_UTF8 if original.startswith(codecs.BOM_UTF8) else b""
            draft.write_bytes(bom + rendered.encode())
            checked = check(draft)
            redundant = [
                p for p in checked.problems if p.severity == "redundant" and p.path == draft
            ]
            by_id = {entry.spec.id: entry for entry in checked.manifest.exclusions}
            added = [by_id[entry.id] for entry in entries]
            covered = {
                (number, name)
                for number, entry in enumerate(added)
                for index, name in enumerate(entry.spec.ops)
                for problem in redundant
                if problem.line == entry.source.line((*entry.location, "ops", index))
                and problem.message.startswith(f"`{name}` ")
            }
            if not covered:
                return len(entries), [replace(problem, path=path) for problem in redundant]
            kept = [
                replace(e, keys=tuple(k for k in e.keys if not {(n, k), (n, family(k))} & covered))
                for n, e in enumerate(entries)
            ]
            entries = [entry for entry in kept if entry.keys]


def _uncovered(proposal: Proposal, known: Checked) -> tuple[str, ...]:
    """The ops for which no entry keeps these calls off the kernel yet, whatever its remedies."""

    def is_covered(key: str) -> bool:
        route = known.table.routes.get(key)
        rules = route.all_exclusions if route and not proposal.is_of_repair else ()
        holding = (r for r in rules if r.entry.is_about_chip or not proposal.is_of_generated)
        return any(rule.condition.covers(proposal.when) for rule in holding)

    return tuple(key for key in proposal.keys if not is_covered(key))


def _overlay(path: Path, base: Checked) -> str:
    parent = loading.reference_to(base.manifest.path, path.resolve().parent)
    return tomlkit.dumps({"schema": SCHEMA_VERSION, "extends": parent})


def _names(keys: Sequence[str], base: Checked) -> list[str]:
    named = base.inventory.names_for(keys, base.manifest.provider.backend)
    return list(dict.fromkeys(named.values()))


def _with_tiles(text: str, tiles: Tiles, known: Checked) -> str:
    """Puts new rows in front of a template's own, or of a copy of those that it inherits."""

    def row(tile: Tile) -> Any:
        when = ", ".join(InRange(name, bounds).toml() for name, bounds in tile.when.items())
        rest = f"block = {list(tile.block)}, warps = {tile.warps}, stages = {tile.stages}"
        return tomlkit.value(f"{{ {f'when = {{ {when} }}, ' if when else ''}{rest} }}")

    document: Any = tomlkit.parse(text.replace("\r\n", "\n").rstrip("\n") + "\n")
    table = document.setdefault("device", tomlkit.table(is_super_table=True))
    is_inline = isinstance(table, tomlkit.items.InlineTable)
    table = table.setdefault("tiles", tomlkit.inline_table() if is_inline else tomlkit.table())
    for template, added in tiles.items():
        # A table within a line has no room for comments.
        has_room = not (is_inline or isinstance(table, tomlkit.items.InlineTable))
        lines = [f"{row(tile).as_string()},  # {comment}" for tile, comment in added]
        own = table.get(template)
        if isinstance(own, tomlkit.items.Array) and has_room:
            lines.append(own.as_string().strip()[1:-1].strip())
        else:
            rows = known.manifest.device.tiles.get(template, ())
            lines += [f"{row(tile).as_string()}," for tile in rows]
        if has_room:
            table[template] = tomlkit.value("[\n  " + "\n  ".join(lines) + "\n]")
        else:
            table[template] = tomlkit.value(f"[{' '.join(x.partition('  #')[0] for x in lines)}]")
    return tomlkit.dumps(document)


def _render(text: str, entries: Sequence[Proposal], names: Sequence[list[str]]) -> str:
    document: Any = tomlkit.parse(text.replace("\r\n", "\n").rstrip("\n") + "\n")
    inline = isinstance(document.get("exclude"), tomlkit.items.Array)
    tables = []
    for entry, ops in zip(entries, names, strict=True):
        table = tomlkit.inline_table() if inline else tomlkit.table()
        table.update(id=entry.id, ops=ops if inline else _listed(ops))
        if entry.when:
            table["when"] = tomlkit.value(f"{{ {entry.when.toml} }}")
        if entry.instead:
            table["instead"] = tomlkit.value(f"[{', '.join(map(_as_toml, entry.instead))}]")
        if entry.repairs_always:
            table["repairs"] = "always"
        # tomlkit drops the space after a date that ends a table.
        evidence = {"status": None, "date": None} | entry.evidence.model_dump()
        pairs = ", ".join(
            f"{key} = {tomlkit.item(value).as_string()}" for key, value in evidence.items() if value
        )
        reason = entry.reason if inline else _wrapped(entry.reason)
        table.update({"about": "chip"} if entry.is_of_generated else {})
        table.update(symptom=entry.symptom, reason=reason, evidence=tomlkit.value(f"{{ {pairs} }}"))
        tables.append(table)
    goes_first = any(entry.goes_first for entry in entries)
    if inline:
        for at, table in enumerate(tables, 0 if goes_first else len(document["exclude"])):
            document["exclude"].insert(at, table)
        return tomlkit.dumps(document)
    text, added = tomlkit.dumps(document), [f"[[exclude]]\n{t.as_string()}" for t in tables]
    # No comment is parted from the table that it stands above.
    if goes_first and (first := _FIRST_EXCLUSION.search(text)):
        return "\n".join([text[: first.start()] + "\n".join(added), text[first.start() :]])
    return "\n".join([text, *added])


def _listed(names: Sequence[str]) -> Any:
    if len(one := json.dumps(list(names))) <= _WIDTH - len("ops = "):
        return tomlkit.value(one)
    lines = textwrap.wrap(f"{one[1:-1]},", _WIDTH, initial_indent="  ", subsequent_indent="  ")
    return tomlkit.value("\n".join(["[", *lines, "]"]))


def _wrapped(text: str) -> Any:
    """Text over several lines, if it is long and breaking it at its spaces loses nothing."""
    lines = textwrap.wrap(text, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    if len(text) <= _WIDTH - len('reason = ""') or " ".join(lines) != text:
        return text
    escaped = (tomlkit.string(line).as_string()[1:-1] for line in lines)
    return tomlkit.value('"""\n' + " \\\n".join(escaped) + '"""')


def _as_toml(remedy: Remedy) -> str:
    return f'{{ kernel = "{remedy.kernel}" }}' if remedy.kernel else f'"{remedy.name}"'


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
