"""The report's advice, when it is pasted into a manifest, brings a call back to the device."""

import re
import runpy

import pytest
from support import ROOT

from flagreg.aten.names import family
from flagreg.compat import ops
from flagreg.review.results.usage import Calls, Usage
from flagreg.review.usage.causes import Causes
from flagreg.rules.check import check
from flagreg.sim import DEFECTS


@pytest.mark.long
def test_every_supply_that_is_advised_works(repair):
    fault = runpy.run_path(str(ROOT / "benchmarks" / "core_ops.py"))["fault"]
    table = check("gcu300").table
    causes, act, advised = Causes(table), repair(defects=DEFECTS), {}

    def remedy(key):
        row = {"op": key, "where": "host", "via": "cpu", "why": [], "source": None}
        advice = causes.of(Calls(**row, count=1, bytes=0, seconds=0)).advice
        return re.search(r"supply.*(instead = .*)", advice)

    for key in (op.key for op in ops.registered_at("CPU") if remedy(op.key)):
        if key not in table.all_routes:
            fault(key, act)
    for calls in Usage(**act.usage()).on_host:
        if found := remedy(calls.op):
            advised[family(calls.op)] = calls.op, found[1]
    act.close()
    entry = '[[supply]]\nops = ["{}"]\n{}\nreason = "The report advises it."\n'
    act = repair(
        "".join(entry.format(name, how) for name, (_, how) in advised.items()), defects=DEFECTS
    )
    assert "special_entr" in advised
    assert {key: why for key, _ in advised.values() if (why := fault(key, act))} == {}
