"""Runs the program in shadow mode until it reaches its end, and attributes each crash to an op."""

from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.supervisor import Death, Program, Run
from flagreg.text import say
from flagreg.tools.diagnose.findings import Findings

_SHADOW = "flagreg.tools.diagnose.shadow.observer:ShadowObserver"


def shadow(program: Program, options: RunOptions, findings: Findings) -> Run:
    """Runs the program until it ends, and returns that run. An op must crash twice to be blamed."""
    suspects: set[str] = set()
    unconfirmed: dict[str, Death] = {}
    while True:
        known = findings.keys
        current = {
            "observer": _SHADOW,
            "diverted": findings.diverted,
            "suspects": frozenset(suspects),
        }
        say(f"run {len(program.runs) + 1}: checking calls against the reference")
        try:
            run = program.run(options.model_copy(update=current), on_record=findings.on_record)
        finally:
            findings.learn()
        found = findings.keys - known
        for death in run.deaths:
            key = death.pending.trial.key
            say(f"in {key}, {death.detail}")
            suspects.add(key)
            if found - {key}:
                continue  # another op's stray write may have done it, and that op is now set aside
            if death.pending.call_site:
                findings.blame(death)
            else:
                unconfirmed[key] = death
        findings.learn()
        if not (run.deaths or (run.failed and found)):
            break
    for key in sorted(unconfirmed.keys() - findings.keys):
        death = unconfirmed[key]
        findings.problems.append(
            f"Once, during {death.pending.trial.call}, {death.detail}. That did not happen again, "
            "so no op is blamed for it."
        )
    return run
