"""The steps of `flagreg tune`: profile a program, propose, and time the proposal."""

import statistics
from collections import defaultdict
from pathlib import Path

from flagreg.review.results.tune import Cost, OpCost, Signature, Speedup, Tuning
from flagreg.review.results.verify import Platform
from flagreg.rules.conditions import Condition
from flagreg.rules.table import RuleTable
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Record, Timing
from flagreg.testing.program.supervisor import NEVER_REACHED, Inconclusive, Program, Run
from flagreg.testing.proposals.writing import Proposal, RouteOff, evidence_from, slug
from flagreg.text import count, say
from flagreg.tools.tune.advice import advise

_PROFILER = "flagreg.tools.tune.profiler:Profiler"


def _require_success(run: Run, circumstance: str) -> None:
    if run.failed:
        raise Inconclusive(
            f"the program fails {circumstance}: {run.outcome()} (see {run.log}); "
            "`flagreg diagnose` finds the op, if one is to blame"
        )


def profile(program: Program, plan: RuleTable, tuning: Tuning) -> None:
    """Fills in what each op costs."""
    timings: defaultdict[str, list[Timing]] = defaultdict(list)
    overheads = []

    def on_record(record: Record) -> None:
        if record.timing:
            timings[record.key].append(record.timing)
        if record.overhead is not None:
            overheads.append(record.overhead)
        if record.unchecked and record.key not in tuning.untimed.setdefault(record.unchecked, []):
            tuning.untimed[record.unchecked].append(record.key)

    say("run 1: timing each kind of call on both kernels")
    run = program.run(RunOptions(observer=_PROFILER, manifest=tuning.manifest), on_record=on_record)
    _require_success(run, "while it is profiled")
    if not (timings or run.counts.diverted):
        reasons = "; ".join(tuning.untimed)
        raise Inconclusive(f"no call could be timed: {reasons}" if reasons else NEVER_REACHED)
    tuning.platform, tuning.toll = program.platform, statistics.median(overheads or [0])
    routes = {key: {kernel.label for kernel in found} for key, found in plan.vendored.items()}
    busy = {label for key in run.counts.vendored for label in routes.get(key, ())}
    for key in run.counts.calls.keys() | run.counts.diverted.keys():
        signatures = [
            Signature(calls=run.counts.repeats[each.id], **each.model_dump(exclude={"id"}))
            for each in timings[key]
        ]
        untimed = run.counts.calls[key] - sum(each.calls for each in signatures)
        counts = {"diverted": run.counts.diverted[key], "untimed": untimed}
        stays = not busy.isdisjoint(routes.get(key, ()))
        cost = advise(key, signatures, overhead=tuning.toll, stays_registered=stays, **counts)
        tuning.ops.append(cost)
    leaving = (routes.get(cost.op, ()) for cost in tuning.ops if cost.advice == "exclude")
    tuning.idle_routes = sorted({label for labels in leaving for label in labels} - busy)
    tuning.ops.sort(key=lambda cost: (cost.excluded - cost.now, cost.op))


def _figures(cost: Cost) -> str:
    return f"{cost.host:.1f} us on the host and {cost.device:.1f} on the device"


def _proposal(cost: OpCost, overhead: float, platform: Platform) -> Proposal:
    reason = f"Diverting a call costs {overhead:.1f} us, which an op that is not registered saves."
    if cost.signatures:
        worst = max(cost.signatures, key=lambda s: s.calls * (s.kernel.total - s.previous.total))
        reason = (
            f"{worst.call} takes {_figures(worst.kernel)}, and on the previous kernel "
            f"{_figures(worst.previous)}."
        )
    return Proposal(
        id=slug(f"slow {cost.op.removesuffix('.default')}"),
        keys=(cost.op,),
        when=Condition.parse(cost.when or ""),
        symptom="slow",
        reason=f"{reason} This saves {cost.saving / 1e3:.2f} ms in {count(cost.calls, 'call')}.",
        evidence=evidence_from(platform),
    )


def proposals(tuning: Tuning) -> list[Proposal | RouteOff]:
    assert tuning.platform is not None
    changed = (cost for cost in tuning.ops if cost.advice != "keep")
    reason = f"The program never takes this route, and pays {tuning.toll:.1f} us a call to pass it."
    return [
        *(_proposal(cost, tuning.toll, tuning.platform) for cost in changed),
        *(RouteOff(label, reason) for label in tuning.idle_routes),
    ]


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
