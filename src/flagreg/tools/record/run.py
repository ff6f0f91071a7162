"""Runs a program once, and collects the calls of all its processes."""

from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Record
from flagreg.testing.program.supervisor import Inconclusive, Program
from flagreg.testing.samples import call_choice, call_file
from flagreg.testing.samples.call_file import Line
from flagreg.text import count, paragraph

_OPTIONS = RunOptions(
    observer="flagreg.tools.record.observer:CallRecorder", manifest="", only=frozenset()
)


class Recording:
    """What has been recorded so far. It can be saved however the program ends."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._repeats: Counter[str] = Counter()
        self._notes: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def lines(self) -> list[Line]:
        counts = ({"calls": max(self._repeats[name], 1)} for name in self._lines)
        return [
            line.model_copy(update=n) for line, n in zip(self._lines.values(), counts, strict=True)
        ]

    def run(self, program: Program, manifest: Path | None = None) -> None:
        run = program.run(_OPTIONS, on_record=self._add, manifest=manifest)
        self._repeats = run.counts.repeats
        if run.failed:
            raise Inconclusive(f"the program failed: {run.outcome()} (see {run.log})")
        if not self.lines:
            raise Inconclusive(
                "no call was recorded: the program must put its tensors on the manifest's device"
                + "".join(f"; {note}" for note in self._notes)
            )

    def _add(self, record: Record) -> None:
        if record.call:
            self._lines.update([record.call])
        if record.unchecked:
            self._notes[record.unchecked].add(record.key)

    def save(self, path: Path, most: int) -> str:
        """Writes at most so many calls of each op, and returns a summary."""
        by_op = groupby(sorted(self.lines, key=lambda line: line.op), lambda line: line.op)
        chosen = {key: call_choice.most_unlike(lines, most + 1) for key, lines in by_op}
        kept = [line for key in sorted(chosen) for line in chosen[key][:most]]
        call_file.write(path, kept)
        notes = {note: sorted(keys) for note, keys in self._notes.items()}
        if cut := sorted(key for key in chosen if len(chosen[key]) > most):
            notes[f"only the {most} most unlike calls are kept (--per-op)"] = cut
        total = f"Wrote {count(len(kept), 'call')} to {count(len(chosen), 'op')} in {path}."
        details = (paragraph(f"{note}: {', '.join(keys)}", 2) for note, keys in notes.items())
        return "\n".join([paragraph(total), *details])
