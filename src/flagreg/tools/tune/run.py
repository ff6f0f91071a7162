"""The steps of `flagreg tune`: try each kernel, search the tiles, choose, and time the outcome."""

import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from flagreg.manifest.tiles import Sizes
from flagreg.review.results.tune import Signature, Speedup, Tuning
from flagreg.testing.pool import Pool
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.supervisor import Inconclusive, Program, Run
from flagreg.testing.rehearsal import Rehearsal
from flagreg.testing.samples.call_choice import most_unlike
from flagreg.testing.samples.call_file import Line, Operand
from flagreg.text import count, say
from flagreg.tools.tune import tasks, tiles
from flagreg.tools.tune.advice import advise
from flagreg.tools.tune.tasks import Problem, Survey, Tiling

_UNLIKE_CALLS, _MOST_CALLS = 4, 64
"""Of one op."""
_NEARLY_ALL = 0.95
_SMALL_CALL = 2**22
"""A call takes the host about as long as this many elements take the device."""
_NEGLIGIBLE = 2e-4
"""A share of the program's time that is not worth timing, or a row of tiles."""
_ROWS_TO_A_CLAUSE = 5
"""A clause costs a reviewer more than a row does, and may be fitted to noise."""
_WITHIN_REACH = 2.5
"""How much slower than the best a portable kernel may be, for other tiles to be worth trying."""
_USUAL_GAIN = 0.03
_BATCH = 24
"""How many calls' tiles are compiled before they are timed."""
_STEPS = 2
"""How far from the manifest's tile a search goes."""


Timed = Sequence[tuple[Line, Survey]]
Measured = dict[Problem, tiles.Times]


def _weight(line: Line) -> int:
    operands = (item for _, item in line.items() if isinstance(item, Operand))
    return line.calls * (_SMALL_CALL + sum(math.prod(each.shape) for each in operands))


def _heaviest(lines: Sequence[Line]) -> list[Line]:
    """Of each op, the calls that make up nearly all of its work, and a few that differ most."""
    least = _NEGLIGIBLE * sum(map(_weight, lines))
    by_op, found = defaultdict[str, list[Line]](list), list[Line]()
    for line in sorted(lines, key=_weight, reverse=True):
        by_op[line.op].append(line)
    for own in by_op.values():
        totals = list(accumulate(map(_weight, own)))
        enough = bisect_left(totals, _NEARLY_ALL * totals[-1]) + 1
        heavy = [own[0], *(x for x in own[1 : min(enough, _MOST_CALLS)] if _weight(x) > least)]
        unlike = most_unlike(own[:_MOST_CALLS], _UNLIKE_CALLS)
        found += {str(line): line for line in (*heavy, *unlike)}.values()
    return sorted(found, key=_weight, reverse=True)


class Tuner(Rehearsal):
    def tune(self, lines: Sequence[Line], workers: int, seconds: float, tuning: Tuning) -> None:
        """Fills in the costs and the choices. The search for tiles ends after some `seconds`."""
        with Pool(workers) as pool:
            timed = self._time_kernels(pool, _heaviest(lines))
            if not timed:
                raise Inconclusive(
                    f"no call could be timed: {'; '.join({*self.failures.values()})}"
                )
            tuning.platform = timed[0][1].platform
            measured = {p: tiles.Times(t) for _, found in timed for p, t in found.tiling.items()}
            least = _NEGLIGIBLE * sum(line.calls * _least(found.signature) for line, found in timed)
            try:
                self._search(pool, timed, measured, time.monotonic() + seconds)
            finally:  # an interrupt here would lose all that has been timed
                self._conclude(lines, timed, measured, least, tuning)

    def _conclude(
        self, lines: Sequence[Line], timed: Timed, measured: Measured, least: float, tuning: Tuning
    ) -> None:
        tuning.tiles = tiles.rows(measured, least)
        calls, by_op = Counter[str](), defaultdict[str, list[Signature]](list)
        for line in lines:
            calls[line.op] += line.calls
        for line, found in timed:
            _apply_tiles(line, found, measured, tuning)
            by_op[line.op].append(found.signature)
        for key, own in by_op.items():
            untimed = calls[key] - sum(signature.calls for signature in own)
            tuning.ops.append(advise(key, own, untimed, _ROWS_TO_A_CLAUSE * least))
        tuning.ops.sort(key=lambda cost: (-cost.saving, -cost.now, cost.op))
        for key, cause in sorted(self.failures.items()):
            tuning.untimed.setdefault(cause, []).append(key)

    def _time_kernels(self, pool: Pool, lines: Sequence[Line]) -> list[tuple[Line, Survey]]:
        what = f"compiling and checking the kernels of {count(len(lines), 'call')}"
        surveyed = self.each(pool, tasks.survey, [(line,) for line in lines], what)
        surveys = {id(line): found for (line,), found in surveyed}
        if failed := [(line,) for line in lines if id(line) not in surveys]:
            self.failures.clear()  # the other workers may have taken the memory
            again = self.in_turn(pool, tasks.survey, failed, "trying those that failed, alone")
            surveys |= {id(line): found for (line,), found in again}
        wanted = [
            (line, list(dict.fromkeys(["now", *surveys[id(line)].modes.values()])))
            for line in lines
            if id(line) in surveys
        ]
        timed = []
        for (line, _), costs in self.in_turn(pool, tasks.time_kernels, wanted, "timing them"):
            signature = (found := surveys[id(line)]).signature
            signature.now = costs["now"]
            for choice, mode in found.modes.items():
                if choice:
                    is_now = choice == signature.runs_on and "now" not in signature.wrong
                    setattr(signature, choice, costs["now" if is_now else mode].model_copy())
            timed.append((line, found))
        return timed

    def _search(self, pool: Pool, timed: Timed, measured: Measured, deadline: float) -> None:
        """Takes the calls with the most to gain first, since the time may run out."""
        worth = [(line, found) for line, found in timed if _is_worth_a_search(found.signature)]
        worth.sort(key=lambda each: -each[0].calls * _room(each[1].signature))
        for start in range(0, len(worth), _BATCH):
            for _ in range(_STEPS):
                if time.monotonic() >= deadline:
                    say(f"no time is left for the tiles of {count(len(worth) - start, 'call')}")
                    return
                self._try_tiles(pool, worth[start : start + _BATCH], measured)

    def _try_tiles(self, pool: Pool, some: Timed, measured: Measured) -> None:
        untried = [(line, list(_untried(line, found, measured))) for line, found in some]
        shares = [
            (line, [{}, *tilings[at : at + 4]])
            for line, tilings in untried
            for at in range(0, len(tilings), 4)
        ]
        right = defaultdict[int, list[Tiling]](list)
        what = f"compiling {count(sum(len(tilings) for _, tilings in untried), 'other tile')}"
        for (line, _), tilings in self.each(pool, tasks.check_tiles, shares, what):
            right[id(line)] += tilings
        wanted = [(line, [{}, *right[id(line)]]) for line, _ in some if right[id(line)]]
        for (line, tilings), times in self.in_turn(pool, tasks.time_tiles, wanted, "timing them"):
            name = str(line)
            for tiling, own in zip(tilings[1:], times[1:], strict=True):
                ((problem, tile),) = tiling.items()
                by_tile = measured[problem].by_tile
                usual = by_tile[measured[problem].tile].setdefault(name, line.calls * times[0])
                by_tile[tile][name] = usual * own / (times[0] or math.inf)


def _least(signature: Signature) -> float:
    costs = signature.now, signature.portable, signature.previous
    return min(cost.total for cost in costs if cost)


def _is_worth_a_search(signature: Signature) -> bool:
    own = signature.portable
    return own is not None and own.host < own.device < _WITHIN_REACH * _least(signature)


def _room(signature: Signature) -> float:
    """What better tiles might save a call: the lead of a rival, or else a little."""
    assert signature.portable is not None
    own, rivals = signature.portable.device, filter(None, (signature.kernel, signature.previous))
    return own - min([own * (1 - _USUAL_GAIN), *(cost.device for cost in rivals)])


def _untried(line: Line, found: Survey, measured: dict[Problem, tiles.Times]) -> Iterator[Tiling]:
    """The neighbours of each problem's best tile so far, and the tiles that won for others."""
    for problem in found.tiling:
        times = measured[problem]
        rivals = (t for p, t in measured.items() if p.template == problem.template)
        winners = Counter(t.best for t in rivals if t.best != t.tile).most_common(3)
        near: list[Sizes] = [*tiles.neighbours(times.best), *(tile for tile, _ in winners)]
        for tile in dict.fromkeys(near):
            if tile != times.tile and (tile, str(line)) not in times.tried:
                times.tried.add((tile, str(line)))
                yield {problem: tile}


def _apply_tiles(
    line: Line, found: Survey, measured: dict[Problem, tiles.Times], tuning: Tuning
) -> None:
    """Takes what the new tiles save off a call's cost."""
    signature = found.signature
    for problem in found.tiling:
        own = (c.tile for c in tuning.tiles if c.template == problem.template)
        row = next((tile for tile in own if tile.holds(dict(problem.facts))), None)
        times = measured[problem]
        before, after = (
            times.by_tile[t].get(str(line)) for t in (times.tile, row.sizes if row else times.tile)
        )
        for cost in (
            signature.portable,
            signature.now if signature.runs_on == "portable" else None,
        ):
            if cost and before and after:
                cost.device *= after / before


def _require_success(run: Run, circumstance: str) -> None:
    if run.failed:
        raise Inconclusive(
            f"the program fails {circumstance}: {run.outcome()} (see {run.log}); "
            "`flagreg diagnose` finds the op, if one is to blame"
        )


def time_proposal(program: Program, overlay: Path, repeats: int) -> Speedup:
    """Times the whole program under its manifest and under the overlay, with no observer."""
    options, seconds = RunOptions(observer=None, manifest=""), list[list[float]](([], []))
    # Profiling has warmed each kernel. Who goes first alternates, so that a drift favours neither.
    for proposed in (bool(n % 2 ^ n // 2 % 2) for n in range(2 * repeats)):
        circumstance = f"{'with' if proposed else 'without'} the proposal"
        say(f"run {len(program.runs) + 1}: timing the program {circumstance}")
        run = program.run(options, manifest=overlay if proposed else None)
        _require_success(run, circumstance)
        seconds[proposed].append(round(run.working or run.seconds, 4))
    return Speedup(before=seconds[False], after=seconds[True])
