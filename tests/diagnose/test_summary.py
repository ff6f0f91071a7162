from pathlib import Path

from flagreg.review.results.diagnose import Culprit, Diagnosis, Line, Source
from flagreg.tools.diagnose import summary


def test_a_programs_text_stays_text():
    line = Line(file="a.py", number=1, function="f", text="::error::x [bold]\x1b[31m")
    culprit = Culprit(
        op="abs.default",
        found_by="bisection",
        symptom="wrong-result",
        detail="it printed ##[error]\x07",
        call="abs.default()",
        operands=[],
        source=Source(line=line),
    )
    diagnosis = Diagnosis(manifest="m", command=[], with_exclusions=True, culprits=[culprit])
    text = summary.text(diagnosis, Path("out"))
    assert " \\::error::x [bold]\\x1b[31m" in text
    assert not any(raw in text for raw in ("\x1b", "\x07", "##[error"))
