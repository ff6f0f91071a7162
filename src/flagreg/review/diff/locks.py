"""Compares two manifests' locks, and the kernels that they keep off."""

from collections import defaultdict
from collections.abc import Iterator

from flagreg.manifest.lock import Lock, Release
from flagreg.review.diff.model import Change, Fact
from flagreg.rules import call_forms
from flagreg.rules.table import RuleTable
from flagreg.text import count


def changes(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    was, now = old.manifest.lock, new.manifest.lock
    if was and now:
        for release, keys in _only_in(now, was):
            yield Change(
                kind="lock",
                title=f"The lock lets in {_kernels(keys, release)}",
                callouts=["kernel let in"],
                ops=keys,
                after=[*_reviews(release), *_consequences(keys, release, old, new)],
            )
        for release, keys in _only_in(was, now):
            yield Change(kind="lock", title=f"The lock loses {_kernels(keys, release)}", ops=keys)
    elif now:
        facts = [Fact(text=_kernels(list(r.kernels), r)) for r in now.releases]
        yield Change(kind="lock", title="A lock is added", after=facts)
    elif was:
        title = "The lock is removed, so any kernel is registered"
        yield Change(kind="lock", title=title, callouts=["lock removed"])
    if now and was and _registers(new) and not _registers(old):
        title = "Kernels that the lock does not hold are registered"
        yield Change(kind="lock", title=title, callouts=["lock removed"], ops=[*new.unreviewed])

    yield from _envelopes(old, new)
    routed = {key for key, route in old.routes.items() if route.routed}
    if left := [key for key in new.unreviewed if key in routed and not new.routes[key].routed]:
        title = f"{count(len(left), 'op')} {'leaves' if len(left) == 1 else 'leave'} FlagGems"
        yield Change(kind="unreviewed", title=f"{title} until reviewed", ops=left)


def _envelopes(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    """One change for the envelopes that grow, and one for those that shrink."""
    pairs = {
        key: (set(before.envelope.tested.passed), set(after.envelope.tested.passed))
        for key, after in new.routes.items()
        if (before := old.routes.get(key)) and before.envelope and after.envelope
    }
    # The locks also speak of kernels that are not in this inventory, such as another release's.
    was, now = (plan.manifest.lock.envelopes if plan.manifest.lock else {} for plan in (old, new))
    for key, digest in sorted(was.keys() & now.keys()):
        if key not in new.routes or new.routes[key].row.digest != digest:
            sides = set(was[key, digest].passed), set(now[key, digest].passed)
            pairs[f"{key} (kernel {digest})"] = sides
    for verb, side in (("grow", 1), ("shrink", 0)):
        by_words = defaultdict[tuple[str, ...], list[str]](list)
        for key, pair in pairs.items():
            if words := call_forms.in_order(pair[side] - pair[1 - side]):
                by_words[words].append(key)
        if keys := sorted(key for some in by_words.values() for key in some):
            facts = [
                Fact(text=f"{', '.join(some)}: {'gains' if side else 'loses'} {', '.join(words)}")
                for words, some in by_words.items()
            ]
            yield Change(
                kind="envelope",
                title=f"{count(len(keys), 'envelope')} {verb}{'s' * (len(keys) == 1)}",
                callouts=["envelope widened"] if side else [],
                ops=list(dict.fromkeys(key.partition(" ")[0] for key in keys)),
                after=facts,
            )


def _registers(plan: RuleTable) -> bool:
    return plan.manifest.provider.unreviewed == "register"


def _only_in(this: Lock, that: Lock) -> Iterator[tuple[Release, list[str]]]:
    for release in this.releases:
        if keys := [key for key, digest in release.kernels.items() if not that.holds(key, digest)]:
            yield release, sorted(keys)


def _kernels(keys: list[str], release: Release) -> str:
    return f"{count(len(keys), 'kernel')} of FlagGems {release.version}"


def _reviews(release: Release) -> Iterator[Fact]:
    return (Fact(text=f"accepted by {review}") for review in release.reviews)


def _consequences(
    keys: list[str], release: Release, old: RuleTable, new: RuleTable
) -> Iterator[Fact]:
    """What is known of the ops, if the inventory is of the build that the release is."""
    notes: dict[str, list[str]] = {}
    for key in keys:
        before, after = old.routes.get(key), new.routes.get(key)
        if not (before and after and after.row.digest == release.kernels[key]):
            continue
        if not after.reaches_kernel:
            notes.setdefault("the manifest excludes every call", []).append(key)
        for rule in before.precautions:
            if rule not in old.implied:
                note = f"the vendor's own kernel, so {rule.entry.label} no longer applies"
                notes.setdefault(note, []).append(key)
    return (Fact(text=f"{', '.join(listed)}: {note}") for note, listed in notes.items())
