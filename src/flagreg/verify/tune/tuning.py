"""The steps of `flagreg tune`: survey a program, propose, and put the proposal to the test."""

import statistics
from collections import defaultdict
from pathlib import Path

from flagreg.plan import Plan
from flagreg.text import count, say
from flagreg.verify import proposing
from flagreg.verify.program.logbook import Cost, Entry, Timing
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.supervisor import NEVER_REACHED, Inconclusive, Program, Run
from flagreg.verify.proposal import Proposal, RouteOff, slug
from flagreg.verify.results import Platform
from flagreg.verify.tune.advice import advise
from flagreg.verify.tune.results import OpCost, Signature, Trial, Tuning

_STOPWATCH = "flagreg.verify.tune.stopwatch:Stopwatch"


def _require_success(run: Run, circumstance: str) -> None:
    if run.failed:
        raise Inconclusive(
            f"the program fails {circumstance}: {run.last_words()} (see {run.log}); "
            "`flagreg diagnose` finds the op, if one is to blame"
        )


def survey(program: Program, plan: Plan, tuning: Tuning) -> None:
    """Fill in what each op costs."""
    timings: defaultdict[str, list[Timing]] = defaultdict(list)
    tolls = []

    def hear(entry: Entry) -> None:
        if entry.timing:
            timings[entry.key].append(entry.timing)
        if entry.toll is not None:
            tolls.append(entry.toll)
        if entry.unchecked and entry.key not in tuning.untimed.setdefault(entry.unchecked, []):
            tuning.untimed[entry.unchecked].append(entry.key)

    say("run 1: timing each kind of call on both kernels")
    run = program.run(Orders(interposer=_STOPWATCH, manifest=tuning.manifest), hear=hear)
    _require_success(run, "while it is surveyed")
    if not (timings or run.diverted):
        reasons = "; ".join(tuning.untimed)
        raise Inconclusive(f"no call could be timed: {reasons}" if reasons else NEVER_REACHED)
    tuning.platform, tuning.toll = program.platform, statistics.median(tolls or [0])
    routes = {key: {kernel.label for kernel in found} for key, found in plan.vendored.items()}
    busy = {label for key in run.vendored for label in routes.get(key, ())}
    for key in run.calls.keys() | run.diverted.keys():
        signatures = [
            Signature(calls=run.repeats[each.id], **each.model_dump(exclude={"id"}))
            for each in timings[key]
        ]
        untimed = run.calls[key] - sum(each.calls for each in signatures)
        counts = {"diverted": run.diverted[key], "untimed": untimed}
        stays = not busy.isdisjoint(routes.get(key, ()))
        cost = advise(key, signatures, toll=tuning.toll, stays_registered=stays, **counts)
        tuning.ops.append(cost)
    leaving = (routes.get(cost.op, ()) for cost in tuning.ops if cost.advice == "exclude")
    tuning.idle_routes = sorted({label for labels in leaving for label in labels} - busy)
    tuning.ops.sort(key=lambda cost: (cost.excluded - cost.now, cost.op))


def _figures(cost: Cost) -> str:
    return f"{cost.host:.1f} us on the host and {cost.device:.1f} on the device"


def _proposal(cost: OpCost, toll: float, platform: Platform) -> Proposal:
    reason = f"Diverting a call costs {toll:.1f} us, which an op that is not registered saves."
    if cost.signatures:
        worst = max(cost.signatures, key=lambda s: s.calls * (s.kernel.total - s.previous.total))
        reason = (
            f"{worst.call} takes {_figures(worst.kernel)}, and on the previous kernel "
            f"{_figures(worst.previous)}."
        )
    return Proposal(
        id=slug(f"slow {cost.op.removesuffix('.default')}"),
        keys=(cost.op,),
        when=(cost.when,) if cost.when else (),
        symptom="slow",
        reason=f"{reason} This saves {cost.saving / 1e3:.2f} ms in {count(cost.calls, 'call')}.",
        evidence=proposing.evidence_from(platform),
    )


def proposals(tuning: Tuning) -> list[Proposal | RouteOff]:
    assert tuning.platform is not None
    changed = (cost for cost in tuning.ops if cost.advice != "keep")
    reason = f"The program never takes this route, and pays {tuning.toll:.1f} us a call to pass it."
    return [
        *(_proposal(cost, tuning.toll, tuning.platform) for cost in changed),
        *(RouteOff(label, reason) for label in tuning.idle_routes),
    ]


def trial(program: Program, overlay: Path, repeats: int) -> Trial:
    """Time the whole program under its manifest and under the overlay, with no interposer."""
    orders, seconds = Orders(interposer=None, manifest=""), list[list[float]](([], []))
    # The survey has warmed each kernel. Who goes first alternates, so that a drift favours neither.
    for proposed in (bool(n % 2 ^ n // 2 % 2) for n in range(2 * repeats)):
        circumstance = f"{'with' if proposed else 'without'} the proposal"
        say(f"run {len(program.runs) + 1}: timing the program {circumstance}")
        run = program.run(orders, manifest=overlay if proposed else None)
        _require_success(run, circumstance)
        seconds[proposed].append(round(run.working or run.seconds, 4))
    return Trial(before=seconds[False], after=seconds[True])
