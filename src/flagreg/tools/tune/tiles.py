"""Searches the tiles of a template, by trying those next to the one that it has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from flagreg.manifest.conditions import Range
from flagreg.manifest.tiles import Sizes, Tile
from flagreg.review.results.tune import TileChoice
from flagreg.tools.tune.tasks import Problem

_MARGIN = 0.03
_MOST_WARPS = 32
_SMALLEST_SIZE = 16
"""A fact that is less than this, such as `itemsize`, is a kind and no size."""


def neighbours(tile: Sizes) -> Iterator[Sizes]:
    """One size doubled or halved, with the warps or without, or a stage more or less."""
    block, warps, stages = tile
    for by in (2, 0.5):
        resized = [(*block[:at], int(n * by), *block[at + 1 :]) for at, n in enumerate(block)]
        found = [(each, n) for each in resized for n in (warps, int(warps * by))]
        found.append((block, int(warps * by)))
        yield from ((b, n, stages) for b, n in found if all(b) and 0 < n <= _MOST_WARPS)
    if len(block) > 1:  # a template of one size has no pipeline
        yield from ((block, warps, n) for n in (stages - 1, stages + 1) if n)


@dataclass
class Times:
    """What has been measured of one problem."""

    tile: Sizes
    """The manifest's."""
    by_tile: defaultdict[Sizes, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    """For each tile, the device's time for each call that poses the problem, times its count."""
    tried: set[tuple[Sizes, str]] = field(default_factory=set)

    def total(self, tile: Sizes) -> float | None:
        """None unless every call has been timed with the tile."""
        own, found = self.by_tile[self.tile], self.by_tile.get(tile, {})
        return sum(found.values()) if own and found.keys() == own.keys() else None

    @property
    def best(self) -> Sizes:
        """The manifest's own, unless another is faster beyond noise."""
        totals = {tile: total for tile in list(self.by_tile) if (total := self.total(tile))}
        fastest = min(totals, key=totals.__getitem__, default=self.tile)
        return (
            fastest if totals and totals[fastest] < totals[self.tile] * (1 - _MARGIN) else self.tile
        )


def _bounds(problems: Iterable[Problem]) -> dict[str, Range]:
    """The least box that holds some problems, widened to powers of two."""
    columns = defaultdict[str, list[int]](list)
    for problem in problems:
        for name, value in problem.facts:
            columns[name].append(value)

    def widened(low: int, high: int) -> Range:
        if high < _SMALLEST_SIZE:
            return Range(min=low, max=high)
        return Range(min=low and 1 << low.bit_length() - 1, max=1 << (high - 1).bit_length())

    return {name: widened(min(values), max(values)) for name, values in columns.items()}


def _row(
    tile: Sizes, left: Mapping[Problem, Times]
) -> tuple[float, float, Tile, list[Problem]] | None:
    """The box in which a tile saves the most, grown from the problems where it does best."""

    def gain(problem: Problem) -> float:
        times = left[problem]
        before, after = times.total(times.tile), times.total(tile)
        if tile == times.tile:
            return 0
        return before - after if before and after else -float("inf")

    found, chosen = None, list[Problem]()
    for problem in sorted((each for each in left if gain(each) > 0), key=gain, reverse=True):
        row = Tile(when=_bounds([*chosen, problem]), block=tile[0], warps=tile[1], stages=tile[2])
        inside = [each for each in left if row.holds(dict(each.facts))]
        if (saving := sum(map(gain, inside))) > (found[0] if found else 0):
            before = sum(left[each].total(left[each].tile) or 0 for each in inside)
            found, chosen = (saving, before, row, inside), [*chosen, problem]
    return found


def rows(measured: Mapping[Problem, Times], least: float) -> list[TileChoice]:
    """Rows to go in front of the manifest's, each of which saves at least so many microseconds."""
    found = []
    for template in sorted({problem.template for problem in measured}):
        left = {problem: t for problem, t in measured.items() if problem.template == template}
        while True:
            tiles: Sequence[Sizes] = sorted({times.best for times in left.values()})
            boxes = [box for tile in tiles if (box := _row(tile, left))]
            boxes = [box for box in boxes if box[0] > max(least, _MARGIN * box[1])]
            if not boxes:
                break
            saving, before, row, inside = max(boxes, key=lambda box: box[0])
            found.append(
                TileChoice(template=template, tile=row, before=before, after=before - saving)
            )
            left = {problem: times for problem, times in left.items() if problem not in inside}
    return found
