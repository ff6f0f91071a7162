"""Works out a support matrix from the results of `flagreg verify`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from flagreg.aten.names import alphabetical
from flagreg.review.results.verify import Coverage, Finding, OpResult, Place, Results
from flagreg.rules import inventory as inventories
from flagreg.text import one_line

State = Place | Literal["untested", "failing"]

STATES: dict[State, str] = {
    "flaggems": "Right on FlagGems' kernel.",
    "repaired": "Right once normalised, cast, or decomposed into ops that stay on the device.",
    "vendored": "Right on a kernel from vendor/.",
    "native": "The host's own kernel, which is not tested.",
    "cpu": "It goes through the CPU, in whole or in part.",
    "untested": "The run has no evidence for it.",
    "failing": "Some call gave a wrong result, raised, aborted or hung.",
}
"""What each state means, from best to worst."""
ON_DEVICE: tuple[State, ...] = ("flaggems", "repaired", "vendored", "native")
DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8"),
    *("bool", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
)

Totals = dict[str, dict[State, int]]
"""For each dtype, the ops in each state."""


@dataclass(frozen=True)
class Row:
    op: str
    core: bool
    cells: Mapping[str, State]
    """By dtype. One that PyTorch refuses for the op is left out, if samples have shown that."""
    note: str = ""
    was_run: bool = False
    is_inferred: bool = False


class Matrix:
    def __init__(self, results: Results) -> None:
        self.results, self._inventory = results, inventories.load(inventories.BUNDLED)
        self._core = frozenset(self._inventory.core)
        self._findings = defaultdict[str, list[Finding]](list)
        for finding in results.findings:
            self._findings[finding.op].append(finding)
        found = [finding.dtype for finding in results.findings]
        found += [dtype for result in results.ops.values() for dtype in result.dtypes]
        self.dtypes = list(dict.fromkeys([*DTYPES, *sorted(found)]))

    @cached_property
    def rows(self) -> dict[str, Row]:
        # A file from before `aten` was recorded does not say which ops end in a kernel.
        listed = self.results.aten or self._inventory.aten.keys() - self._inventory.composites
        keys = {*listed, *self._core, *self.results.ops, *self._findings}
        return {key: self._row(key) for key in sorted(keys, key=alphabetical)}

    def totals(self, *, only_core: bool = False) -> Totals:
        rows = [row for row in self.rows.values() if row.core or not only_core]
        counts = {dtype: Counter(row.cells.get(dtype) for row in rows) for dtype in self.dtypes}
        return {dtype: {state: own[state] for state in STATES} for dtype, own in counts.items()}

    def _row(self, key: str, inside: Sequence[str] = ()) -> Row:
        result, findings = self.results.ops.get(key), self._findings.get(key, [])
        row = self._without_samples(key, inside)
        if result and result.dtypes:
            cells = {
                dtype: _state(coverage) or row.cells.get(dtype, "untested")
                for dtype, coverage in result.dtypes.items()
            }
            row = replace(row, cells=cells, note=result.note or "", is_inferred=False)
        elif result and result.status == "passed":
            shown: dict[str, State] = {result.ordinary: "flaggems"} if result.ordinary else {}
            note = "it passed, in a run that did not record each dtype"
            row = replace(row, cells={**row.cells, **shown}, note=note)
        elif result and "untested" in row.cells.values():
            row = replace(row, note=result.note or result.status)
        if failing := _failing(result, findings):
            note = f"{findings[0].symptom}: {findings[0].detail}" if findings else row.note
            row = replace(row, cells={**row.cells, **dict.fromkeys(failing, "failing")}, note=note)
        elif key in self.results.unreviewed:
            row = replace(row, note="its kernel is unreviewed, and gets no call until accepted")
        return replace(row, note=one_line(row.note, 200), was_run=bool(result or findings))

    def _without_samples(self, key: str, inside: Sequence[str]) -> Row:
        """A row from what the dispatcher holds for the op, which is the same in each dtype."""
        found, is_core = self.results.aten.get(key), key in self._core
        if found == "native" or found == "cpu":
            return Row(key, is_core, dict.fromkeys(self.dtypes, found))
        parts = self._inventory.composites.get(key) if found != "routed" else None
        if not (parts and self.results.aten) or key in inside:
            return Row(key, is_core, dict.fromkeys(self.dtypes, "untested"))
        known = [p for p in parts if p in self.results.aten or self._inventory.composites.get(p)]
        rows = [self._row(part, (*inside, key)) for part in known]
        cells = {dtype: _worst(row.cells.get(dtype) for row in rows) for dtype in self.dtypes}
        note = f"inferred from its parts: {', '.join(known or parts)}"
        shown = {dtype: state for dtype, state in cells.items() if state}
        return Row(key, is_core, shown, note, is_inferred=True)


def _state(coverage: Coverage) -> State | None:
    if coverage.failed:
        return "failing"
    if coverage.ran_on in ("native", "cpu"):
        return coverage.ran_on
    is_shown = (coverage.passed or coverage.diverted) and not coverage.thin
    return coverage.ran_on if is_shown else "untested"


def _failing(result: OpResult | None, findings: Sequence[Finding]) -> list[str]:
    dtypes = [finding.dtype for finding in findings]
    if result and result.status == "failed" and not dtypes:
        dtypes = [dtype for dtype, coverage in result.dtypes.items() if coverage.failed]
        return dtypes or [result.ordinary or DTYPES[0]]
    return dtypes


def _worst(states: Iterable[State | None]) -> State | None:
    found = set(states) - {None}
    if found <= set(ON_DEVICE) and found - {"native"}:
        return "repaired"
    return next((state for state in reversed(STATES) if state in found), None)
