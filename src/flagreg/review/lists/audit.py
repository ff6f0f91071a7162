"""Reports the entries of an imported list that did not do what they seem to."""

from collections.abc import Iterable, Iterator

from flagreg.aten.names import family
from flagreg.review.lists.overlay import Overlay
from flagreg.review.lists.translation import Translated, Translation
from flagreg.rules.check import NO_REASON
from flagreg.text import closest, count, wrap

_MAX_SUGGESTIONS = 200


def text(translation: Translation, overlay: Overlay) -> str:
    listing, version = translation.listing, translation.inventory.versions.get("flag_gems", "")
    entries = len(listing.excluded) + len(listing.included)
    sections = {
        "Entries that excluded nothing": _idle(translation),
        "Entries that enabled nothing, so their ops are excluded": _not_enabled(translation),
        "Blacklisted ops that stay on FlagGems, as the whitelist has them": _overruled(translation),
        "Entries that PyTorch turns into other ops, so they apply only to a later FlagGems": (
            _composites(overlay)
        ),
        "Siblings left registered": _siblings(translation, overlay),
        "Ops dropped as collateral, which the overlay excludes too": _collateral(translation),
        "Entries that are comments in the overlay": _covered(translation, overlay),
        "Notes": listing.notes,
    }
    noun = "entry" if entries == 1 else "entries"
    against = f"FlagGems {version} for {translation.backend}"
    blocks = [wrap(f"Audit of {listing.source}: {entries} {noun}, against {against}.")]
    for title, lines in sections.items():
        if wrapped := [wrap(line, "  - ", "      ") for line in lines]:
            blocks.append("\n".join([f"{title}:", *wrapped]))
    return "\n\n".join([*blocks, wrap(_outcome(translation, overlay))])


def _outcome(translation: Translation, overlay: Overlay) -> str:
    def size(names: Iterable[str]) -> int:
        return len(set(translation.rows(tuple(names))))

    total = size(name for group in overlay.groups for name in group.names)
    bare = size(n for g in overlay.groups if g.reason.startswith(NO_REASON) for n in g.names)
    return (
        f"The overlay has {count(len(overlay.groups), 'exclusion')}, for {count(total, 'op')} that "
        "FlagGems has a kernel for."
        + f" No reason was recorded for {bare} of those, and `flagreg check` warns of it."
        * bool(bare)
    )


def _spelling(translation: Translation, keys: list[str]) -> str:
    """How these ops are spelt in the list's own runtime."""
    if translation.listing.by_key:
        return ", ".join(key.removesuffix(".default") for key in keys)
    return ", ".join(dict.fromkeys(translation.table[key].function for key in keys))


def _idle(translation: Translation) -> Iterator[str]:
    idle = [entry for entry in translation.excluded if not entry.matched]
    dropped = {key for entry in translation.excluded for key in entry.matched}
    for entry in idle:
        if keys := translation.rows(entry.names):
            missed = [key for key in keys if key not in dropped]
            result = f"{', '.join(missed)} stayed registered, and the overlay excludes that"
            yield (
                f"{entry.item}: its runtime knows this op only as {_spelling(translation, keys)}, "
                + (f"so {result}." if missed else "which is listed too.")
            )
    if unknown := [entry.item for entry in idle if not entry.names]:
        functions = {row.function for row in translation.table.values()}
        near = {item.name: closest(item.name, functions) for item in unknown[:_MAX_SUGGESTIONS]}
        hints = ", ".join(f"{name} is like {match}" for name, match in near.items() if match)
        yield (
            f"{', '.join(map(str, unknown))}: neither an aten op nor a function in FlagGems' "
            "table, and so a comment in the overlay. A fused op, or one from another release, "
            "is no mistake." + f" In case of a misspelling: {hints}." * bool(hints)
        )
    if dormant := [e.item.name for e in idle if e.names and not translation.rows(e.names)]:
        yield (
            f"{', '.join(dormant)}: this FlagGems has no kernel to exclude. Each stays excluded, "
            "for a release that has one."
        )


def _composites(overlay: Overlay) -> Iterator[str]:
    for name, keys in overlay.composites.items():
        if keys:
            yield f"{name} leaves {', '.join(keys)} on FlagGems. Exclude any that is at fault."
        else:
            yield f"{name} becomes ops that are not known."


def _not_enabled(translation: Translation) -> Iterator[str]:
    for entry in translation.included:
        if not entry.matched:
            known = _spelling(translation, translation.rows(entry.names))
            yield f"{entry.item}: " + (
                f"FlagGems knows it as {known}." if known else "no such function."
            )


def _overruled(translation: Translation) -> Iterator[str]:
    names = {item.name for item in translation.listing.included}
    return (str(item) for item in translation.listing.overruled if item.name in names)


def _siblings(translation: Translation, overlay: Overlay) -> Iterator[str]:
    entries: dict[str, list[Translated]] = {}
    for entry in translation.excluded:
        for name in dict.fromkeys(map(family, entry.matched)):
            entries.setdefault(name, []).append(entry)
    dropped = {key for entry in translation.excluded for key in entry.matched}
    dropped.update(translation.not_included)
    excluded = set(translation.rows(tuple(n for group in overlay.groups for n in group.names)))
    for name, listed in entries.items():
        rows = translation.rows((name,))
        if left := [k for k in rows if k not in dropped and not translation.table[k].unused]:
            now = [key for key in left if key in excluded or key in translation.inherited]
            fate = "now excluded" if now == left else f"`{name}` names the whole family"
            yield f"{listed[0].item} left {', '.join(left)}; {fate}."


def _collateral(translation: Translation) -> Iterator[str]:
    for entry in translation.excluded:
        families = list(dict.fromkeys(map(family, entry.matched)))
        if len(families) > 1:
            own = max(families, key=lambda name: entry.item.name.startswith(name) * len(name))
            others = [key for key in entry.matched if family(key) != own]
            yield f"{entry.item} is also the function of {', '.join(others)}."


def _covered(translation: Translation, overlay: Overlay) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for entry in translation.excluded:
        if entry.names and entry.item in overlay.left_out:
            by_cause.setdefault(overlay.left_out[entry.item], []).append(entry.item.name)
    return (f"{', '.join(names)}: {why}." for why, names in by_cause.items())
