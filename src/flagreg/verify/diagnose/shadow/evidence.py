"""Writes down the calls that a condition is learnt from, and a reproducer for those that fail."""

import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from flagreg.runtime.installation import Installation
from flagreg.runtime.operands import span
from flagreg.verify import reproducer
from flagreg.verify.calls import Call, cells, dtype_name
from flagreg.verify.facts import facts
from flagreg.verify.journal import Trial
from flagreg.verify.program import reference, sighting
from flagreg.verify.program.logbook import Entry, Failure, Logbook
from flagreg.verify.program.orders import Orders

_MOST_KEPT = 64


def nbytes(call: Call) -> int:
    return sum(span(t.shape, t.stride()) * t.element_size() for t in call.operands.values())


def _trial(call: Call) -> Trial:
    dtype = next((dtype_name(tensor.dtype) for tensor in call.data.values()), "float32")
    text = call.brief
    return Trial(id=text, key=call.key, call=text, dtype=dtype, facts=facts(call))


def _saved(place: str, memory: Tensor) -> str:
    return f"torch.load(__file__.removesuffix('.py') + '.pt')[{place!r}]"


class Evidence:
    def __init__(self, installation: Installation, orders: Orders, logbook: Logbook) -> None:
        self._installation, self._orders, self._logbook = installation, orders, logbook
        self._doubted = {rule.key for rule in orders.rules} | orders.suspects
        self._kept: defaultdict[str, dict[int, Call]] = defaultdict(dict)

    def passed(self, signature: int, outline: Call) -> None:
        """Working out a call's facts is slow, so it waits until its op is in doubt."""
        kept = self._kept[outline.key]
        if signature not in kept and len(kept) < _MOST_KEPT:
            kept[signature] = outline
            if outline.key in self._doubted:
                self._write_pass(outline)

    def _write_pass(self, outline: Call) -> None:
        trial = _trial(outline).model_copy(update={"verdict": "passed"})
        self._logbook.write(Entry(key=outline.key, passed=trial))

    def failed(self, call: Call, found: dict[str, Any]) -> None:
        """`found` holds the trial's verdict. An op gets one reproducer for each symptom."""
        trial = _trial(call).model_copy(update=found)
        if self._logbook.is_new(call.key, trial.symptom):
            self._logbook.write(Entry(key=call.key, failure=self._in_full(call, trial)))
        elif self._logbook.is_new(call.key, trial.symptom, trial.facts):
            self._logbook.write(Entry(key=call.key, failure=Failure(trial=trial)))
        if call.key not in self._doubted:
            self._doubted.add(call.key)
            for outline in self._kept[call.key].values():
                self._write_pass(outline)

    def in_advance(self, call: Call) -> Failure:
        """For a call that may end the process."""
        return self._in_full(call, _trial(call).model_copy(update={"verdict": "failed"}))

    def _in_full(self, call: Call, trial: Trial) -> Failure:
        values = None
        if 0 < nbytes(call) <= self._orders.most_saved:
            values = self._logbook.folder / f"{os.getpid()}-{call.key}-{trial.symptom}.pt"
            copies = {at: cells(t.detach()).to("cpu", copy=True) for at, t in call.operands.items()}
            torch.save(copies, values)
        script = reproducer.script(
            call,
            trial,
            self._installation,
            self._orders.manifest,
            values=_saved if values else reproducer.made_up,
        )
        return Failure(
            trial=trial,
            sighting=sighting.of(call),
            reproducer=script,
            values=values,
            on_cpu=call.key in reference.on_cpu,
        )
