"""A diagnosis as text for a terminal."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flagreg.review.results.diagnose import Cause, Culprit, Diagnosis, Line, Source, Variation
from flagreg.text import count, inert, one_line, paragraph

_MOST_OPERANDS = 8
_MOST_STEPS = 6
_DEPENDS_ON = {
    "values": "its values, which no condition can see",
    "program": "the program's state or its tensors' overlap, since the call passes alone",
    "nothing": "nothing that a condition can name",
}


def _place(line: Line) -> str:
    path = Path(line.file)
    for marker in {"site-packages", "dist-packages"} & set(path.parts):
        path = Path(*path.parts[path.parts.index(marker) + 1 :])
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return f"{path}:{line.number}"


def _source(source: Source) -> Iterator[tuple[str, str]]:
    for label, line in (("at", source.line), ("through", source.library)):
        if line:
            yield label, f"{_place(line)}, in {line.function}"
            yield from [("", line.text)] * bool(line.text)
    if source.backward:
        yield "through", f"the backward pass of {source.backward}"


def _reproducer(culprit: Culprit) -> str:
    if culprit.reproduces is False:
        advice = "; --save-values keeps the real ones" * (not culprit.values_saved)
        return (
            f", which passes on {'the saved' if culprit.values_saved else 'made-up'} values{advice}"
        )
    return ", which fails too" if culprit.reproduces else ", not tried"


def verdict(cause: Cause) -> str:
    """A sentence on what a call's variations showed."""
    if cause.depends_on != "condition":
        return f"The fault depends on {_DEPENDS_ON[cause.depends_on]}."
    fail = sum(bool(each.symptom) for each in cause.inside)
    passed = sum(not each.symptom for each in cause.outside)
    return (
        f"Of its variations, {fail} of {len(cause.inside)} that meet the condition fail, and "
        f"{passed} of {len(cause.outside)} that do not meet it pass."
    )


def _name(variation: Variation) -> str:
    """A variation's last step, other than a new draw of its values."""
    steps = variation.steps or ["as it is"]
    return next((s for s in reversed(steps) if not s.startswith("plain-values")), "plain-values")


def _side(variations: list[Variation], label: str, *, failing: bool) -> Iterator[tuple[str, str]]:
    """One side of a condition: the variations that went as it predicts, and then the others."""
    for failed in (failing, not failing):
        chosen = [each for each in variations if bool(each.symptom) == failed]
        names = list(dict.fromkeys(map(_name, chosen)))
        if chosen:
            verb = ("fail" if failed else "pass") + ("s" if failed else "es") * (len(chosen) == 1)
            more = ", ..." * (len(names) > _MOST_STEPS)
            yield label, f"{len(chosen)} {verb}: {', '.join(names[:_MOST_STEPS])}{more}"
            label = ""


def _cause(cause: Cause) -> Iterator[tuple[str, str]]:
    text = _DEPENDS_ON.get(cause.depends_on) or str(cause.when)
    yield "depends on", text + "; --variations ran out" * (not cause.complete)
    if cause.depends_on != "program":
        yield "simplest", cause.simplest
    yield from _side(cause.inside, "meeting it" if cause.when else "variations", failing=True)
    yield from _side(cause.outside, "outside it", failing=False)
    if any(each.symptom for each in cause.outside):
        yield "", "so the op may have another fault, which `flagreg verify` would name"


def _rows(culprit: Culprit, folder: Path, *, is_first: bool) -> Iterator[tuple[str, str]]:
    if culprit.error is not None:
        yield "error", f"{culprit.error:.2g}, relative to the reference's norm"
    yield "call" if culprit.found_by == "shadow" else "first call", culprit.call
    for n, operand in enumerate(culprit.operands[:_MOST_OPERANDS]):
        layout = f"{operand.dtype}{list(operand.shape)}, strides {list(operand.strides)}"
        yield "" if n else "operands", f"{operand.name}: {layout}, on {operand.device}"
    yield from _source(culprit.source)
    if culprit.reference == "CPU":
        yield "reference", "the CPU: the device has no other kernel, so an exclusion cannot cure it"
    for cause in culprit.causes if is_first else ():  # they are the op's, whatever the symptom
        yield from _cause(cause)
    if culprit.set_aside:
        tested = {cause.when for cause in culprit.causes}
        when = [each + " (untested)" * (each not in tested) for each in culprit.when]
        yield "set aside", "when " + " or ".join(when) if when else "always"
    if culprit.reproducer:
        yield "reproducer", f"{folder / culprit.reproducer}{_reproducer(culprit)}"


def _culprit(culprit: Culprit, folder: Path, *, is_first: bool) -> Iterator[str]:
    yield paragraph(f"CULPRIT {culprit.op} ({culprit.symptom}): {culprit.detail}")
    yield from (
        f"  {label:<12}{one_line(text)}"
        for label, text in _rows(culprit, folder, is_first=is_first)
    )


def _notes(diagnosis: Diagnosis) -> Iterator[str]:
    for reason, keys in diagnosis.unchecked.items():
        yield paragraph(f"UNCHECKED some calls of {', '.join(keys)}: {reason}")
    yield from (paragraph(f"INCONCLUSIVE {problem}") for problem in diagnosis.problems)


def _totals(diagnosis: Diagnosis) -> Iterator[str]:
    culprits, facts = len({culprit.op for culprit in diagnosis.culprits}), []
    if calls := sum(diagnosis.calls.values()):
        facts.append(
            f"The program made {count(calls, 'call')} to {count(len(diagnosis.calls), 'routed op')}"
        )
        checked = sum(diagnosis.checked.values())
        facts[0] += f", and {checked} were compared with the reference." if checked else "."
    if diagnosis.passes:
        facts.append(f"It passes on FlagGems{', less the calls set aside' * bool(culprits)}.")
    yield from [paragraph(" ".join(facts))] * bool(facts)
    verdict = count(culprits, "culprit") if culprits else "no culprit"
    if not diagnosis.complete:
        verdict = f"interrupted, with {verdict} so far"
    elif diagnosis.problems:
        verdict = f"{verdict}, and inconclusive" if culprits else "inconclusive"
    scope = f" on {diagnosis.platform}" if diagnosis.platform else ""
    scope += ", without exclusions" * (not diagnosis.with_exclusions)
    runs = count(diagnosis.runs, "run")
    yield paragraph(f"{diagnosis.manifest}{scope}; {runs}, {diagnosis.seconds:.0f} s: {verdict}")


def text(diagnosis: Diagnosis, folder: Path) -> str:
    first = {culprit.op: culprit for culprit in reversed(diagnosis.culprits)}
    sections = [_culprit(c, folder, is_first=first[c.op] is c) for c in diagnosis.culprits]
    sections += [_notes(diagnosis), _totals(diagnosis)]
    return inert("\n\n".join(filter(None, map("\n".join, sections))))
