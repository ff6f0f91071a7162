"""Compares two rule tables' vendored kernels: declarations, envelopes and routes."""

from collections.abc import Iterator, Sequence

from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Declaration, Manifest
from flagreg.manifest.source import Location
from flagreg.review.diff import settings
from flagreg.review.diff.model import Change, Fact
from flagreg.rules import envelope
from flagreg.rules.envelope import Limit
from flagreg.rules.table import RuleTable

_Kernel = Declaration[Kernel] | None
_VERBS = {
    (True, False): "is widened",
    (False, True): "is narrowed",
    (True, True): "is widened in one way, and narrowed in another",
    (False, False): "changes",
}


def changes(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    was, now = ({kernel.path: kernel for kernel in p.manifest.kernels} for p in (old, new))
    for path in sorted(was.keys() | now.keys()):
        before, after = was.get(path), now.get(path)
        yield from _declaration(path, before, after, old.manifest, new.manifest)
        if before and after:
            yield from _envelope(before, after, old.manifest, new.manifest)
        yield from _route(path, before, after, old.manifest, new.manifest)
    yield from _order(old, new)


def _label(path: tuple[str, ...]) -> str:
    return ".".join(path[1:])


def _facts(limits: Sequence[Limit], manifest: Manifest, table: Location) -> list[Fact]:
    def place(limit: Limit) -> Location:
        exact = (*table, *limit.at)
        is_bare = type(manifest.sources[-1].get(exact[:-1])) is int  # one integer for both bounds
        return exact[:-1] if is_bare else exact

    return [Fact.at(f"requires that {limit}", manifest, place(limit)) for limit in limits]


def _differing(these: Sequence[Limit], those: Sequence[Limit]) -> list[Limit]:
    def is_same(one: Limit, other: Limit) -> bool:
        return one.implies(other) and other.implies(one)

    return [limit for limit in these if not any(is_same(limit, other) for other in those)]


def _declaration(
    path: tuple[str, ...], before: _Kernel, after: _Kernel, old: Manifest, new: Manifest
) -> Iterator[Change]:
    earlier, later = (
        settings.values(kernel.spec, without=("envelope", "route")) if kernel else {}
        for kernel in (before, after)
    )
    if earlier != later:
        limits = envelope.of_kernel(after) if after and not before else []
        yield Change(
            kind="kernel",
            title=f"Kernel {_label(path)} {settings.verb(before, after)}",
            before=settings.facts(earlier, later, old, path),
            after=settings.facts(later, earlier, new, path)
            + _facts(limits, new, (*path, "envelope")),
        )


def _envelope(
    before: Declaration[Kernel], after: Declaration[Kernel], old: Manifest, new: Manifest
) -> Iterator[Change]:
    was, now = envelope.of_kernel(before), envelope.of_kernel(after)
    wider, narrower = bool(envelope.unenforced(was, now)), bool(envelope.unenforced(now, was))
    if wider or narrower:
        yield Change(
            kind="envelope",
            title=f"The envelope of {after.label} {_VERBS[wider, narrower]}",
            callouts=["envelope widened"] if wider else [],
            before=_facts(_differing(was, now), old, (*before.path, "envelope")),
            after=_facts(_differing(now, was), new, (*after.path, "envelope")),
        )


def _route(
    path: tuple[str, ...], before: _Kernel, after: _Kernel, old: Manifest, new: Manifest
) -> Iterator[Change]:
    def read(kernel: _Kernel) -> tuple[set[str], list[Limit], settings.Values]:
        if not (kernel and kernel.spec.route and kernel.spec.route.ops):
            return set(), [], {}
        route = kernel.spec.route
        keys = {key for name in route.ops for key in kernel.interface.routes[name]}
        return keys, envelope.limits(route.within), settings.values(route, without=("within",))

    (old_keys, was, earlier), (new_keys, now, later) = read(before), read(after)
    wider = bool(new_keys - old_keys or (new_keys and envelope.unenforced(was, now)))
    narrower = bool(old_keys - new_keys or (old_keys and envelope.unenforced(now, was)))
    if wider or narrower or earlier != later:
        verb = _VERBS[wider, narrower] if earlier and later else settings.verb(earlier, later)
        table = (*path, "route")
        yield Change(
            kind="route",
            title=f"The route to {_label(path)} {verb}",
            callouts=["route widened"] if wider else [],
            ops=sorted(old_keys | new_keys),
            before=settings.facts(earlier, later, old, table)
            + _facts(_differing(was, now), old, (*table, "within")),
            after=settings.facts(later, earlier, new, table)
            + _facts(_differing(now, was), new, (*table, "within")),
        )


def _order(old: RuleTable, new: RuleTable) -> Iterator[Change]:
    """Finds calls whose kernels are tried in another order. The first that is declared wins."""

    def candidates(plan: RuleTable) -> dict[str, list[str]]:
        found = {
            key: [kernel.label for kernel in kernels] for key, kernels in plan.vendored.items()
        }
        for kernel in plan.manifest.kernels:
            if not kernel.spec.opt_in:
                found.setdefault(f"flagreg.{kernel.path[1]}", []).append(kernel.label)
        return found

    was, now = candidates(old), candidates(new)
    for call in sorted(was.keys() & now.keys()):
        before = [label for label in was[call] if label in now[call]]
        after = [label for label in now[call] if label in was[call]]
        if before != after:
            yield Change(
                kind="kernel",
                title=f"{call} tries its kernels in another order",
                before=[Fact(text=", ".join(before))],
                after=[Fact(text=", ".join(after))],
            )
