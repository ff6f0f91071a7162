"""A manifest and results that exercise every part of a report."""

import json

from flagreg.review.results.verify import (
    Coverage,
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


def covered(**places):
    """An op's result, from each dtype's state in the matrix."""

    def coverage(state):
        if state in ("failing", "untested"):
            return Coverage(passed=1, failed=state == "failing", thin="slow", ran_on="flaggems")
        is_ours = state not in ("cpu", "native")
        return Coverage(passed=is_ours, diverted=not is_ours, ran_on=state)

    status = "failed" if "failing" in places.values() else "passed"
    return OpResult(status=status, dtypes={name: coverage(at) for name, at in places.items()})


def write_run(path, ops, *, simulated=True, **more):
    aten = {"mode.default": "cpu", "view.default": "native", "add.Scalar": "composite"}
    aten |= dict.fromkeys(("abs.default", "add.Tensor", "erf.default", "neg.default"), "routed")
    platform = Platform(device="a chip", simulated=simulated, versions={})
    fields = {"manifest": "my", "fingerprint": "0", "seed": 0, "depth": 1, "with_exclusions": True}
    found = Results(platform=platform, ops=ops, **fields | {"aten": aten} | more)
    path.write_text(found.model_dump_json())
    return path


def calls(op, count=1, *why, where="host", source="model.py:7", seconds=0.001):
    via = "cpu" if where == "host" else "provider"
    site = {"op": op, "where": where, "via": via, "why": why, "source": source}
    return site | {"count": count, "bytes": 4000 * count, "seconds": seconds}


def write_usage(path, *rows):
    path.write_text(json.dumps({"format": 1, "calls": rows}))
    return path
