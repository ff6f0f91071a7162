"""Compares two runs of `verify`, or two programs' usage, and writes what moved."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, computed_field

from flagreg.aten.names import alphabetical
from flagreg.review import markdown as md
from flagreg.review.matrix.model import ON_DEVICE, Matrix, Row, State
from flagreg.review.results.usage import Usage, total
from flagreg.review.results.verify import Results
from flagreg.text import count, inert, table

Kind = Literal["broke", "left", "untested", "mended", "returned", "moved"]

_TITLES: dict[Kind, str] = {
    "broke": "Broke",
    "left": "Moved off the device",
    "untested": "No longer tested",
    "mended": "Mended",
    "returned": "Moved onto the device",
    "moved": "Moved to another kernel on the device",
}
_REGRESSIONS = ("broke", "left", "untested")


class Move(BaseModel):
    kind: Kind
    op: str
    dtypes: list[str] = []
    before: str | int
    """A state of the matrix, or a number of calls through the CPU."""
    after: str | int
    detail: str = ""


class Trend(BaseModel):
    format: int = 1
    of: Literal["results", "usage"]
    old: str
    new: str
    changes: list[Move]
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def regressions(self) -> int:
        return sum(move.kind in _REGRESSIONS for move in self.changes)

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
        for kind, title in _TITLES.items():
            if moves := [move for move in self.changes if move.kind == kind]:
                unit = " calls through the CPU" * (self.of == "usage")
                rows = [
                    (m.op, ", ".join(m.dtypes), f"{m.before} -> {m.after}{unit}", m.detail)
                    for m in moves
                ]
                yield title, list(rows)

    def _verdict(self) -> str:
        found = f"{count(len(self.changes), 'change')}, {count(self.regressions, 'regression')}"
        return (
            f"{found if self.changes else 'No change'}. This compares {self.new} with {self.old}."
        )

    def as_text(self) -> str:
        blocks = [f"{title}\n{table([('', *r) for r in rows])}" for title, rows in self._sections()]
        return inert("\n\n".join([*blocks, "\n".join([*self.notes, self._verdict()])])) + "\n"

    def as_markdown(self) -> str:
        blocks = [f"**flagreg:** {md.text(' '.join([self._verdict(), *self.notes]))}"]
        for title, rows in self._sections():
            cells = ([md.code(op), *map(md.text, rest)] for op, *rest in rows)
            blocks += [f"### {title}", md.table(["Op", "Dtypes", "Change", "Detail"], cells)]
        return "\n\n".join(blocks) + "\n"


def of_results(old: Results, new: Results, names: tuple[str, str]) -> Trend:
    before, after = Matrix(old).rows, Matrix(new).rows
    pairs = [(before[key], row) for key, row in after.items() if key in before]
    moves = [move for pair in pairs for move in _moves(*pair, new)]
    notes = [
        f"{name}: {c}" for name, each in zip(names, (old, new), strict=True) for c in each.caveats()
    ]
    if (old.manifest, old.platform) != (new.manifest, new.platform):
        notes.append(
            f"It was {old.manifest} on {old.platform}, and is {new.manifest} on {new.platform}."
        )
    if (old.seed, old.depth) != (new.seed, new.depth):
        notes.append("The seeds or depths differ, so a rare fault may show in one run alone.")
    if skipped := sum(was.was_run and _is_skipped(now) for was, now in pairs):
        notes.append(f"The new run left out {count(skipped, 'op')} that the old one tested.")
    return Trend(of="results", old=names[0], new=names[1], changes=moves, notes=notes)


def _is_skipped(row: Row) -> bool:
    return not row.was_run and "untested" in row.cells.values()


def _moves(was: Row, now: Row, new: Results) -> Iterator[Move]:
    if _is_skipped(now) or (was.is_inferred and now.is_inferred):
        return
    groups = defaultdict[tuple[Kind, str, str], list[str]](list)
    for dtype, state in now.cells.items():
        earlier = was.cells.get(dtype, "untested")
        if kind := _kind(earlier, state):
            groups[kind, earlier, state].append(dtype)
    for (kind, before, after), dtypes in groups.items():
        detail = was.note if kind == "mended" else now.note
        # A file with no places says only that an op was excluded, and of a pass in which dtype.
        result = new.ops.get(now.op)
        if kind == "untested" and result and not new.aten and result.status != "untested":
            if result.status == "excluded":
                kind, after = "mended" if before == "failing" else "left", "excluded"
            elif before == "failing":
                kind, after, detail = "mended", "flaggems", was.note
            else:
                continue
        yield Move(kind=kind, op=now.op, dtypes=dtypes, before=before, after=after, detail=detail)


def _kind(before: State, after: State) -> Kind | None:
    if before == after:
        return None
    if after == "failing":
        return "broke"
    if after == "untested":
        return None if before == "cpu" else "untested"
    if before == "failing":
        return "mended"
    if before in ON_DEVICE:
        return "left" if after == "cpu" else "moved"
    return "returned" if before == "cpu" else None


def of_usage(old: Usage, new: Usage, names: tuple[str, str]) -> Trend:
    """Compares by op, since a program's lines move as it is edited."""
    before, after = _on_host(old), _on_host(new)
    moves = []
    for key in sorted(before.keys() | after.keys(), key=alphabetical):
        if before[key] != after[key]:
            has_left = after[key] > before[key]
            calls = [each for each in (new if has_left else old).on_host if each.op == key]
            reasons = dict.fromkeys(why for each in calls for why in each.why)
            lines = list(dict.fromkeys(f"at {each.source}" for each in calls if each.source))
            detail = ", ".join([*reasons, *lines[:3]])
            kind: Kind = "left" if has_left else "returned"
            moves.append(
                Move(kind=kind, op=key, before=before[key], after=after[key], detail=detail)
            )
    notes = [
        f"{after.total()} of {count(total(new.calls), 'call')} left the device, "
        f"from {before.total()} of {total(old.calls)}."
    ]
    return Trend(of="usage", old=names[0], new=names[1], changes=moves, notes=notes)


def _on_host(usage: Usage) -> Counter[str]:
    counts = Counter[str]()
    for calls in usage.on_host:
        counts[calls.op] += calls.count
    return counts
