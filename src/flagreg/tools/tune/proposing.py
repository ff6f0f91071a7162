"""Turns a tuning's choices into manifest data, with the figures that they rest on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from flagreg.aten.names import alphabetical, family
from flagreg.review.results.tune import Diversion, OpCost, Tuning
from flagreg.rules.check import Checked
from flagreg.rules.conditions import Condition
from flagreg.testing.proposals.writing import Proposal, Tiles, evidence_from, slug
from flagreg.tools.tune import candidates

_MOST_FIGURES = 12
_NAMES = {"portable": "the portable kernel", "previous": "the previous kernel"}


def _change(before: float, after: float) -> str:
    return f"{before / 1e3:.3g} to {after / 1e3:.3g}"


def tiles(tuning: Tuning) -> Tiles:
    found = defaultdict(list)
    for each in tuning.tiles:
        found[each.template].append((each.tile, f"{_change(each.before, each.after)} ms"))
    return found


def _figures(members: Sequence[tuple[str, Diversion]]) -> str:
    """Those of the ops that gain most, and the total of the rest."""
    rows = [(key.removesuffix(".default"), each.before, each.after) for key, each in members]
    rows.sort(key=lambda row: row[2] - row[1])
    if len(rest := rows[_MOST_FIGURES:]) > 1:
        before, after = sum(row[1] for row in rest), sum(row[2] for row in rest)
        rows[_MOST_FIGURES:] = [(f"{len(rest)} more ops,", before, after)]
    return "; ".join(f"{name} {_change(before, after)}" for name, before, after in rows)


def _name(cost: OpCost, diversion: Diversion, tuning: Tuning, checked: Checked) -> str:
    """An op's whole family, unless the calls of another overload speak against that."""
    kin = [other for other in tuning.ops if family(other.op) == family(cost.op)]
    agreed = all(
        any((d.when, d.to) == (diversion.when, diversion.to) for d in other.diversions)
        for other in kin
    )
    # Where the device may lack an overload, only a repair is sure to keep it off the CPU.
    is_safe = (
        candidates.remedies(checked, cost.op)
        or checked.manifest.device.dispatch_key != "PrivateUse1"
    )
    return family(cost.op) if agreed and is_safe and not diversion.wrong else cost.op


def _label(when: Condition) -> Iterator[str]:
    for clause in when:
        if clause.key == "numel":
            yield "small" if clause.value.min is None else "large"
        elif clause.key == "contiguous":
            yield "contiguous" if clause.value else "strided"
        else:
            yield "half" if clause.key == "dtypes" else "float32"


def entries(tuning: Tuning, checked: Checked) -> list[Proposal]:
    """One exclusion for all the ops that send the same range of calls to the same place."""
    assert tuning.platform is not None
    groups = defaultdict(list)
    for cost in tuning.ops:
        for each in cost.diversions:
            name = _name(cost, each, tuning, checked)
            groups[each.when, each.to, each.wrong].append((name, cost.op, each))
    provider, found = checked.manifest.provider, []
    for (text, to, wrong), members in groups.items():
        when = Condition.parse(text)
        names = [name for name, _, _ in members]
        figures = _figures([(key, each) for _, key, each in members])
        reason = f"With {_NAMES[to]}, the milliseconds of the recorded calls go from: {figures}."
        # Without `repairs = "always"`, these serve only an overload that the device lacks.
        instead = (each for name in names for each in candidates.remedies(checked, name))
        found.append(
            Proposal(
                id=slug(" ".join(["wrong" if wrong else "faster", to, *_label(when)])),
                keys=tuple(sorted(set(names), key=alphabetical)),
                when=when,
                symptom="wrong-result" if wrong else "slow",
                reason=f"It is wrong: {wrong}." if wrong else reason,
                evidence=evidence_from(tuning.platform),
                instead=tuple(dict.fromkeys(instead)),
                is_of_repair=True,
                goes_first=True,
                repairs_always=to == "portable" and provider.repairs != "always",
            )
        )
    return found
