"""Writes the results of `verify --modules` as CSV, Markdown or JSON."""

import csv
import io
from collections import Counter

from flagreg.review import markdown as md
from flagreg.review.matrix.render import FORMAT, as_text
from flagreg.review.results.verify import MODULE_STATES, Results
from flagreg.text import inert_json


def _rows(results: Results) -> list[tuple[str, str, str]]:
    found = (results.modules or {}).items()
    return [
        (name, r.status, ", ".join(r.through_cpu) if r.status == "cpu" else r.detail)
        for name, r in found
    ]


def _totals(results: Results) -> dict[str, int]:
    counts = Counter(state for _, state, _ in _rows(results))
    return {state: counts[state] for state in MODULE_STATES}


def as_csv(results: Results) -> str:
    run = "simulated" if results.platform.simulated else "hardware"
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(["module", "state", "run", "note"])
    writer.writerows([as_text(n), state, run, as_text(note)] for n, state, note in _rows(results))
    writer.writerows([f"total: {state}", n, run, ""] for state, n in _totals(results).items())
    return output.getvalue()


def as_markdown(results: Results) -> str:
    facts = [f"Verified on {results.platform}; seed {results.seed}.", *results.caveats()]
    totals = _totals(results)
    rows = ([md.code(name), state, md.text(note)] for name, state, note in _rows(results))
    blocks = [
        f"# Modules and optimisers on {md.code(results.manifest)}",
        md.text(" ".join(facts)),
        md.table(
            ["State", "Meaning", "Count"],
            ([state, words, str(totals[state])] for state, words in MODULE_STATES.items()),
        ),
        md.table(["Module", "State", "Note"], rows),
    ]
    return "\n\n".join(blocks) + "\n"


def as_json(results: Results) -> str:
    data = {
        "format": FORMAT,
        "manifest": results.manifest,
        "simulated": results.platform.simulated,
        "platform": str(results.platform),
        "caveats": list(results.caveats()),
        "totals": _totals(results),
        "modules": [
            {"module": n, "state": state, "note": note} for n, state, note in _rows(results)
        ],
    }
    return inert_json(data, indent=1) + "\n"
