"""The rules that no manifest spells out.

They are for unreviewed kernels, for calls outside an envelope, and for ops that a host refuses.
"""

import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from flagreg.manifest import loading
from flagreg.manifest.entries import Exclusion
from flagreg.manifest.lock import Lock, Verdicts
from flagreg.manifest.models import Entry, Manifest
from flagreg.manifest.repairs import NORMALISE
from flagreg.manifest.source import Source
from flagreg.rules import call_forms
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.inventory import Inventory, Row
from flagreg.rules.rule import PREVIOUS_KERNEL, EnvelopeRule, ExclusionRule
from flagreg.text import count, one_line

UNREVIEWED = "unreviewed"
LEFT_OUT = "left-out"
OUTSIDE = "outside-envelope"
NO_COMPILER = "no-compiler"


def is_reviewed(lock: Lock, key: str, row: Row, version: str | None) -> bool:
    return lock.holds(key, row.digest or lock.digest_in(version, key) or "")


class Envelopes:
    """Finds the envelope of each of a manifest's kernels."""

    def __init__(self, manifest: Manifest, inventory: Inventory) -> None:
        self._manifest, self._inventory = manifest, inventory
        self._version = inventory.versions.get(manifest.provider.name)
        reason = "A kernel gets only the dtypes and forms of call that it has passed."
        spec = Exclusion.model_construct(id=OUTSIDE, ops=(), reason=reason, instead=(NORMALISE,))
        self._entry = Entry(
            spec, manifest.lock.source if manifest.lock else manifest.sources[-1], ()
        )

    def rule(self, key: str, row: Row) -> EnvelopeRule:
        origin: Any = "lock"
        if not (tested := self._recorded([self._manifest.lock], key, row)):
            # Another vendor's record stands in only where there is none for this one.
            bundled = loading.bundled_locks()
            own = bundled.get(self._manifest.provider.backend)
            tested = self._recorded([own], key, row) or self._recorded(bundled.values(), key, row)
            origin = "bundled" if tested else "untested"
        tested = tested or call_forms.PLAIN
        forms = call_forms.possible(self._inventory.arguments_of(key))
        return EnvelopeRule(
            call_forms.outside(tested.passed, forms),
            PREVIOUS_KERNEL,
            entry=self._entry,
            why="outside the kernel's envelope",
            tested=tested,
            origin=origin,
        )

    def _recorded(self, locks: Iterable[Lock | None], key: str, row: Row) -> Verdicts | None:
        found = (
            lock.envelopes.get((key, row.digest or lock.digest_in(self._version, key) or ""))
            for lock in filter(None, locks)
        )
        return Verdicts.common(records) if (records := list(filter(None, found))) else None


def for_unreviewed(keys: Collection[str], lock: Lock) -> ExclusionRule:
    reason = "Its kernel is new or changed since the manifest was reviewed."
    return _outright(UNREVIEWED, keys, reason, lock.source)


def for_left_out(keys: Collection[str], manifest: Manifest) -> ExclusionRule:
    reason = f"The program enabled {manifest.provider.title} itself, without this op."
    return _outright(LEFT_OUT, keys, reason, manifest.sources[-1])


def for_faulty(keys: Collection[str], manifest: Manifest) -> ExclusionRule:
    """What stands in for envelopes, where only whole ops can be excluded."""
    reason = "Its kernel has failed some dtypes or forms of call."
    return _outright(OUTSIDE, keys, reason, manifest.sources[-1])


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
