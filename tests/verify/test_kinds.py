"""With no exclusions, `verify` finds each kind of fault in FlagGems' own kernels."""

import json
import sys

import pytest
from support import execute, flagreg, planting, write_overlay

# The kind of fault: an op that has it, a kind of sample that shows it, and part of the finding.
FAULTS = {
    "a model's shapes": ("native_layer_norm_backward.default", "model", "past the end of its own"),
    "negative indices": ("index.Tensor", "negative-index", "is wrong"),
    "an operand to ignore": ("addmm.default", "ignored-nan", "such as nan"),
    "cells around a view": ("any.default", "narrowed", "True for False"),
    "neighbouring integers": ("eq.Scalar", "neighbours", "True for False"),
    "a number beyond the dtype": ("mul_.Tensor", "beyond-range", "such as nan"),
    "a number between two values": ("eq.Scalar", "between-values", "False for True"),
    "a fraction into bool": ("copy_.default", "conversion", "False for True"),
    "a conjugate view": ("resolve_conj.default", "conjugate-view", "is wrong"),
    "a negative view": ("copy_.default", "negative-view", "is wrong"),
    "a complex operand": ("mul_.Tensor", "complex64", "is wrong"),
    "a long reduction": ("mean.default", "long", "such as inf"),
    "a result's strides": ("index.Tensor", "inner-index", "is not contiguous"),
    "an ignored memory format": ("ones_like.default", "memory-format", "is not channels-last"),
    "a missing error": ("add_.Tensor", "python-scalar", "accepts a call that PyTorch refuses"),
    "an op with no OpInfo sample": ("_weight_norm_interface.default", "bfloat16", "not float32"),
    "an ignored generator": ("normal_.default", "generator", "equal seeds"),
    "too little scratch": ("vdot.default", "long", "past the end of its own float32[1024]"),
    "a grid's limit": ("bmm.default", "long", "the device's limits"),
    "random numbers in a graph": ("native_dropout.default", "captured", "two replays"),
    "tuning in a graph": ("addmm.default", "new-size", "while a graph is being captured"),
    "a large stride": ("bmm.default", "large-stride", "is wrong"),
    "a large index": ("index.Tensor", "large-index", "is wrong"),
}
SLOW = {"native_layer_norm_backward.default", "_weight_norm_interface.default", "bmm.default"}
SLOW |= {"addmm.default", "normal_.default", "native_dropout.default"}


def findings(ops, folder):
    """Verifies some of the ops, and gives the finding for each of their faults."""
    options = "--ops", ",".join(ops), "--simulate", "--no-compile", "--no-exclusions"
    options += "--workers", 1, "--json", "-o", folder
    results = json.loads(flagreg("verify", "sm90", *options, timeout=600).stdout)

    def finding(op, kind, text):
        shown = (f for f in results["findings"] if kind in (f["dtype"], *f["kinds"]))
        return next((f for f in shown if f["op"] == op and text in f["detail"]), None)

    assert results["incidents"] == []
    return {fault: finding(*how) for fault, how in FAULTS.items() if how[0] in ops}


@pytest.mark.long
def test_each_kind_is_found_unaided(tmp_path):
    found = findings({op for op, _, _ in FAULTS.values()} - SLOW, tmp_path)
    assert [fault for fault in found if not found[fault]] == []

    (script := tmp_path / "script.py").write_text(found["a missing error"]["reproducer"])
    ran = execute(sys.executable, script)
    assert (ran.returncode, "accept" in ran.stderr) == (1, True), ran.stderr


def test_chosen_kinds_find_a_total_and_a_bad_index(tmp_path):
    ops = "cumsum.default,index_select.default,scatter_.src,gather.default,sin.default"
    options = "--ops", ops, "--kinds", "near-limit,bad-index", "--simulate", "--no-compile"
    options += "--workers", 1, "--json", "-o", tmp_path
    overlay = write_overlay(tmp_path, extends="sm90")  # with the checks, and no generic exclusion
    plants = dict.fromkeys(["index_select.default", "scatter_.src"], "goes_unchecked")
    plants["cumsum.default"] = "is_wrapped"  # so that it has no envelope
    ran = flagreg("verify", overlay, *options, env=planting(tmp_path, plants))
    results = json.loads(ran.stdout)
    found = {f["op"]: f for f in results["findings"] if f["dtype"] in ("float32", "int32")}
    assert "near-limit" in found["cumsum.default"]["kinds"]
    assert "accepts a value that PyTorch refuses" in found["index_select.default"]["detail"]
    assert "bad-index" in found["scatter_.src"]["kinds"]
    assert "attempt(nullcontext)" not in found["scatter_.src"]["reproducer"]
    checked = results["ops"]["gather.default"]
    assert (checked["status"], checked["refused"]) == ("passed", 3)
    assert "sin.default" not in results["ops"]


@pytest.mark.long
def test_each_kind_is_found_in_the_ops_that_are_slow_to_simulate(tmp_path):
    found = findings(SLOW, tmp_path)
    assert [fault for fault in found if not found[fault]] == []
