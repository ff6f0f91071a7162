"""Writes a support matrix as CSV, Markdown or JSON."""

import csv
import io
from collections.abc import Iterator

from flagreg.review import markdown as md
from flagreg.review.matrix.model import STATES, Matrix
from flagreg.text import inert, inert_json, one_line

FORMAT = 1


def _totals(matrix: Matrix) -> Iterator[tuple[str, bool, list[int]]]:
    for only_core in (False, True):
        totals = matrix.totals(only_core=only_core).values()
        yield from ((state, only_core, [each[state] for each in totals]) for state in STATES)


def as_text(value: str) -> str:
    """Keeps a spreadsheet from reading a cell as a formula, a number or a date."""
    line = inert(one_line(value))
    is_word = not line or line[0].isalpha() or line[0] == "_"
    return line if is_word else f"'{line}"


def as_csv(matrix: Matrix) -> str:
    run = "simulated" if matrix.results.platform.simulated else "hardware"
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(["op", "core", *map(as_text, matrix.dtypes), "run", "note"])
    for row in matrix.rows.values():
        cells = [row.cells.get(dtype, "") for dtype in matrix.dtypes]
        writer.writerow([as_text(row.op), "yes" * row.core, *cells, run, as_text(row.note)])
    for state, only_core, counts in _totals(matrix):
        writer.writerow([f"total{' core' * only_core}: {state}", "", *counts, run, ""])
    return output.getvalue()


def as_markdown(matrix: Matrix) -> str:
    results, dtypes = matrix.results, list(map(md.text, matrix.dtypes))
    where = "on the simulator" if results.platform.simulated else "on hardware"
    facts = [f"Verified {where}: {results.platform}; seed {results.seed}.", *results.caveats()]
    blocks = [f"# Support matrix of {md.code(results.manifest)}", md.text(" ".join(facts))]
    for title, wanted in (("All ops", False), ("Core ATen", True)):
        rows = ([s, *map(str, counts)] for s, core, counts in _totals(matrix) if core == wanted)
        blocks += [f"## Totals: {title}", md.table(["State", *dtypes], rows)]
    rows = (
        [
            md.code(r.op),
            "yes" * r.core,
            *(r.cells.get(d, "") for d in matrix.dtypes),
            md.text(r.note),
        ]
        for r in matrix.rows.values()
    )
    legend = "\n".join(f"- **{state}**: {meaning}" for state, meaning in STATES.items())
    blocks += ["## Ops", legend, md.table(["Op", "Core", *dtypes, "Note"], rows)]
    return "\n\n".join(blocks) + "\n"


def as_json(matrix: Matrix) -> str:
    results = matrix.results
    data = {
        "format": FORMAT,
        "manifest": results.manifest,
        "simulated": results.platform.simulated,
        "platform": str(results.platform),
        "caveats": list(results.caveats()),
        "dtypes": matrix.dtypes,
        "totals": matrix.totals(),
        "core_totals": matrix.totals(only_core=True),
        "ops": [
            {"op": row.op, "core": row.core, "dtypes": row.cells, "note": row.note}
            for row in matrix.rows.values()
        ],
    }
    return inert_json(data, indent=1) + "\n"
