"""Writes down the calls that a condition is learnt from, and a reproducer for those that fail."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from flagreg.dispatch.operands import span
from flagreg.testing import reproducer, reproducer_values
from flagreg.testing.calls import Call, cells, snapshot
from flagreg.testing.program import call_site, reference
from flagreg.testing.program.observer import ProgramObserver
from flagreg.testing.program.records import Failure, Record
from flagreg.testing.trial import Trial
from flagreg.tools.diagnose.causes import saved
from flagreg.tools.diagnose.causes.facts import trial_of

_MOST_KEPT = 64
_MOST_SAVED = 8


def nbytes(call: Call) -> int:
    return sum(span(t.shape, t.stride()) * t.element_size() for t in call.operands.values())


def _saved(call: Call, place: str) -> str:
    return f"torch.load(__file__.removesuffix('.py') + '.pt')[{place!r}]"


class TrialRecorder:
    def __init__(self, observer: ProgramObserver) -> None:
        self._observer, self._recorder = observer, observer.recorder
        self._options = options = observer.options
        self._suspected = options.diverted.keys() | options.suspects
        self._kept: defaultdict[str, dict[int, Call]] = defaultdict(dict)
        self._failures: Counter[str] = Counter()
        self._pending_files: dict[str, Path] = {}

    def passed(self, signature: int, outline: Call) -> None:
        """Keeps a passing call. Its facts are slow to find, so they wait until its op fails."""
        kept = self._kept[outline.key]
        if signature not in kept and len(kept) < _MOST_KEPT:
            kept[signature] = outline
            if outline.key in self._suspected:
                self._write_pass(outline)

    def _write_pass(self, outline: Call) -> None:
        trial = trial_of(outline).model_copy(update={"verdict": "passed"})
        self._recorder.write(Record(key=outline.key, passed=trial))

    def failed(self, call: Call, found: dict[str, Any]) -> None:
        """Writes a failing call, with the fields in `found`. Each symptom gets one reproducer."""
        trial = trial_of(call).model_copy(update=found)
        if self._recorder.is_new("saved", call.key, trial.symptom, trial.facts):
            self._failures[call.key] += 1
            if self._failures[call.key] <= _MOST_SAVED:
                self._pending_files.pop(call.key, None)
                self._save(call, trial)
        if self._recorder.is_new(call.key, trial.symptom):
            self._recorder.write(Record(key=call.key, failure=self._in_full(call, trial)))
        elif self._recorder.is_new(call.key, trial.symptom, trial.facts):
            self._recorder.write(Record(key=call.key, failure=Failure(trial=trial)))
        if call.key not in self._suspected:
            self._suspected.add(call.key)
            for outline in self._kept[call.key].values():
                self._write_pass(outline)

    def pending(self, call: Call) -> Failure:
        """What to conclude if a call never returns. Only a suspect's is worked out in full."""
        if call.key not in self._options.suspects:
            return Failure(trial=Trial(id="", key=call.key, call=call.brief))
        trial = trial_of(call).model_copy(update={"verdict": "failed"})
        if returned := self._pending_files.pop(call.key, None):
            returned.unlink(missing_ok=True)
        if not (file := self._recorder.folder / saved.name(trial)).exists():
            self._pending_files[call.key] = file
            self._save(call, trial)
        return self._in_full(call, trial)

    def _save(self, call: Call, trial: Trial) -> None:
        """Keeps a call with its values, to be varied once the program has ended."""
        if nbytes(call) > saved.MOST_BYTES:
            return
        draft = self._recorder.folder / f"{os.getpid()}.draft"
        copy = call.mapped(snapshot)
        with suppress(OSError, RuntimeError):  # a full disk must not lose the finding
            torch.save(copy.having({"generator": None} if copy.value("generator") else {}), draft)
            draft.replace(self._recorder.folder / saved.name(trial))

    def _in_full(self, call: Call, trial: Trial) -> Failure:
        values = None
        if 0 < nbytes(call) <= self._options.most_saved:
            values = self._recorder.folder / f"{os.getpid()}-{call.key}-{trial.symptom}.pt"
            copies = {at: cells(t.detach()).to("cpu", copy=True) for at, t in call.operands.items()}
            torch.save(copies, values)
        script = reproducer.script(
            call,
            trial,
            self._observer.accelerator,
            self._observer.manifest,
            self._options.manifest,
            values=_saved if values else reproducer_values.made_up,
        )
        return Failure(
            trial=trial,
            call_site=call_site.of(call),
            reproducer=script,
            values=values,
            on_cpu=call.key in reference.on_cpu,
        )
