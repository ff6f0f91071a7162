"""A manifest and results that exercise every part of a report."""

import json

from flagreg.review.results.verify import (
    ExclusionResult,
    Finding,
    OpResult,
    Platform,
    Results,
    Retest,
)

REASON = "<img src=x onerror=alert(1)> </script> & @you\n::error::wobbles"
LINK = 'https://example.com/"><b>1'
BODY = f"""
    [[exclude]]
    id = "wobble"
    ops = ["gelu"]
    reason = {json.dumps(REASON)}
    evidence = {{ status = "reported", url = {json.dumps(LINK)}, date = 2001-02-03 }}

    [[exclude]]
    id = "{"long-" * 30}id"
    ops = ["abs.default"]
    when = {{ rank = 0 }}
    reason = "Crashes on scalars."
"""


def write_results(tmp_path):
    finding = Finding(
        op="erf.default",
        symptom="wrong-result",
        detail="is off by <b>1</b>",
        call="erf.default(self=float64[3])",
        dtype="float64",
        kinds=(),
        samples=2,
        reproducer="",
    )
    retest = Retest(status="no longer fails here", detail="9 samples passed")
    found = Results(
        manifest="my",
        fingerprint="0",
        platform=Platform(device="the simulator", simulated=True, versions={}),
        seed=0,
        depth=1,
        with_exclusions=True,
        ops={
            "erf.default": OpResult(status="failed", passed=5, failed=2),
            "abs.default": OpResult(status="passed", passed=7),
            "gelu.default": OpResult(status="excluded"),
            "neg.default": OpResult(status="excluded"),
        },
        findings=[finding],
        exclusions={"wobble": ExclusionResult(origin="my.toml:4", ops={"gelu.default": retest})},
    )
    (tmp_path / "results.json").write_text(found.model_dump_json())
    return tmp_path / "results.json"
