"""Runs the program in shadow mode until it gets to its end, and decides whom a death is due to."""

from flagreg.text import say
from flagreg.verify.diagnose.case import Case
from flagreg.verify.program.orders import Orders
from flagreg.verify.program.supervisor import Death, Program, Run

_SHADOW = "flagreg.verify.diagnose.shadow.shadow:Shadow"


def shadow(program: Program, orders: Orders, case: Case) -> Run:
    """Returns the last run. An op is blamed for a death only if it has killed two processes."""
    suspects: set[str] = set()
    unconfirmed: dict[str, Death] = {}
    while True:
        known = case.keys
        current = {"interposer": _SHADOW, "rules": case.rules, "suspects": frozenset(suspects)}
        say(f"run {len(program.runs) + 1}: checking calls against the reference")
        try:
            run = program.run(orders.model_copy(update=current), hear=case.hear)
        finally:
            case.learn()
        found = case.keys - known
        for death in run.deaths:
            key = death.flight.key
            say(f"in {key}, {death.detail}")
            suspects.add(key)
            if found - {key}:
                continue  # another op's stray write may have done it, and that op is now set aside
            if death.flight.failure:
                case.blame(death)
            else:
                unconfirmed[key] = death
        case.learn()
        if not (run.deaths or (run.failed and found)):
            break
    for key in sorted(unconfirmed.keys() - case.keys):
        death = unconfirmed[key]
        case.problems.append(
            f"Once, during {death.flight.call}, {death.detail}. That did not happen again, so no "
            "op is blamed for it."
        )
    return run
