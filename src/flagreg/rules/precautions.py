"""Exclusions that no manifest spells out: of unreviewed kernels, and of ops that a host refuses."""

import shlex
from collections.abc import Collection
from pathlib import Path

from flagreg.manifest import loading
from flagreg.manifest.entries import Exclusion
from flagreg.manifest.lock import Lock
from flagreg.manifest.models import Entry, Manifest
from flagreg.manifest.source import Source
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.inventory import Row
from flagreg.rules.rule import PREVIOUS_KERNEL, ExclusionRule
from flagreg.text import count, one_line

UNREVIEWED = "unreviewed"
LEFT_OUT = "left-out"


def is_reviewed(lock: Lock, key: str, row: Row, version: str | None) -> bool:
    if row.digest:
        return lock.holds(key, row.digest)
    # An inventory from before there were locks has only its version to go by.
    builds = (found for release, found in lock.builds() if release.version == version)
    return any(lock.holds(key, found.get(key, "")) for found in builds)


def for_unreviewed(keys: Collection[str], lock: Lock) -> ExclusionRule:
    reason = "Its kernel is new or changed since the manifest was reviewed."
    return _outright(UNREVIEWED, keys, reason, lock.source)


def for_left_out(keys: Collection[str], manifest: Manifest) -> ExclusionRule:
    reason = f"The program enabled {manifest.provider.title} itself, without this op."
    return _outright(LEFT_OUT, keys, reason, manifest.sources[-1])


def _outright(name: str, keys: Collection[str], reason: str, source: Source) -> ExclusionRule:
    spec = Exclusion.model_construct(id=name, ops=tuple(keys), reason=reason)
    each = tuple([key] for key in keys)
    entry, why = Entry(spec, source, ()), f"excluded ({name})"
    return ExclusionRule(ALWAYS, PREVIOUS_KERNEL, entry=entry, why=why, named=each, matched=each)


def notice(manifest: Manifest, number: int, *, simulate: bool = False) -> str:
    """Says how many kernels are unreviewed, what becomes of them, and what to run."""
    name = loading.reference_to(manifest.path, Path())
    proposals = "proposed.toml" if name in loading.bundled() else name
    options = [*["--simulate"] * simulate, "--unreviewed", "--accept", "--propose", proposals]
    verb = "is" if number == 1 else "are"
    fate = {
        "exclude": f"and {verb} not registered",
        "register": f"and {verb} registered all the same",
        "error": 'and provider.unreviewed is "error"',
    }[manifest.provider.unreviewed]
    return one_line(
        f"{count(number, f'{manifest.provider.title} kernel')} {verb} unreviewed (new or changed "
        f"since {manifest.name}'s lock), {fate}. "
        f"Run: {shlex.join(['flagreg', 'verify', name, *options])}"
    )
