"""Gives each proposal the cheapest remedy that passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from flagreg.manifest.repairs import DECOMPOSE, NORMALISE, Remedy
from flagreg.rules import repairs
from flagreg.rules.check import Checked
from flagreg.testing.proposals.writing import Proposal
from flagreg.testing.trial import Trial

Retest = Callable[[Remedy, Sequence[Proposal], list[str]], Sequence[Trial]]
"""Tests some ops, with proposals added to the manifest."""


def with_remedies(
    proposals: Sequence[Proposal], checked: Checked, retest: Retest
) -> list[Proposal]:
    """Tries a copy, then one vendored kernel, then several ops. A cast is never proposed."""
    manifest, inventory, found = checked.manifest, checked.inventory, list(proposals)
    if not manifest.provider.is_repairing(manifest.device):
        return found
    kernels = repairs.overloads(manifest.aten_kernels, inventory)
    known = repairs.Remedies(inventory, inventory.table(manifest.provider.backend), kernels)
    # A kernel that lists no ops would take any, whatever it computes.
    vendored = [Remedy("kernel", kernel=name) for name, keys in kernels.items() if keys]
    for remedy in (NORMALISE, *vendored, DECOMPOSE):
        tried = {
            number: replace(proposal, instead=(remedy,))
            for number, proposal in enumerate(found)
            if not (proposal.instead or proposal.is_of_repair)
            and all(known.repair(remedy, proposal.when, key) for key in proposal.keys)
        }
        if keys := sorted({key for proposal in tried.values() for key in proposal.keys}):
            trials = retest(remedy, [tried.get(n, each) for n, each in enumerate(found)], keys)
            for number, proposal in tried.items():
                found[number] = proposal if _passes(proposal, trials) else found[number]
    return found


def _passes(proposal: Proposal, trials: Sequence[Trial]) -> bool:
    """Whether the repair took some of each op's calls, and was right in all."""
    taken = [t for t in trials if t.key in proposal.keys and t.repaired and t.meets(proposal.when)]
    is_right = all(trial.verdict == "passed" for trial in taken)
    return is_right and {trial.key for trial in taken} == set(proposal.keys)
