"""[kernel.*] and [workspace.*], as `check`, `plan` and `explain` see them."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, flagreg, write_overlay

from flagreg import ManifestError
from flagreg.rules.check import check

ENVELOPE = "[kernel.attention.gluon.envelope]\n"
ROUTE = '[kernel.linear.split-k.route]\nreason = "These are faster."\n'
WORKSPACE = "[workspace.split-k]\n"
COUNTERS = '[workspace.mine]\nbuffers.n = { dtype = "int32", size = 4, initial = 0 }'

# The overlay's body, which ends with the offending line, and parts of the message and suggestion.
MISTAKES = [
    ("[kernel.atention.mine]", "no kernel can implement", "`attention`"),
    ('[kernel.attention]\nentry = "a:b"', "must be one named table", "[kernel.attention.NAME]"),
    ("[[kernel]]", "must hold tables", "[kernel.attention.NAME]"),
    ("[kernel.attention.torch]", "PyTorch's own", "another name"),
    ('[kernel.attention."a b"]', "not a valid name", "split-k"),
    ("[kernel.attention.mine]", "`entry` is missing", "under vendor/"),
    ('[kernel.attention.mine]\nentry = "../x.py:f"', "not an entry point", "under vendor/"),
    ('[kernel.attention.mine]\nentry = "nowhere:f"', "no vendor/ has", "vendor/nowhere"),
    ('[kernel.attention.mine]\nentry = "split_k.lunch:f"', "there is no", "module's name"),
    ('[kernel.attention.mine]\nentry = "split_k.launch:froward"', "has no `froward`", "name"),
    ("[kernel.attention.gluon]\nopt_in = false", "unknown key", "`opt-in`"),
    ('[kernel.attention.gluon]\nreason = "TODO"', "placeholder", "why it is here"),
    ('[kernel.attention.gluon]\nworkspaces = ["mine"]', "no workspace", "[workspace.mine]"),
    (ENVELOPE + "dims.Dh.max = 64", "no dimension `Dh`", "Sq, Hq, D"),
    (ENVELOPE + 'dims.Sq.max = "Sk"', "no dimension `Sk`", "Skv"),
    (ENVELOPE + "dims.D.maximum = 64", "unknown key", "min, max, multiple-of"),
    (ENVELOPE + "dims.D.max = 1.5", "neither a size", "256"),
    (ENVELOPE + "dims.D = { min = 64, max = 32 }", "cannot all hold", "bounds"),
    (ENVELOPE + "dims.D = 100", "cannot all hold: D is 100; D is a multiple of 8", "bounds"),
    (ENVELOPE + "dims.D.min = 512", "cannot all hold", "bounds"),
    (ENVELOPE + "dims.D.multiple-of = 0", "multiple of 0", "positive"),
    (ENVELOPE + 'dtypes = ["flaot16"]', "unknown dtype", "`float16`"),
    (ENVELOPE + 'layouts = ["nchw"]', "no order of an operand's axes", "bshd"),
    (ENVELOPE + "alignment = 24", "not a power of two", "16"),
    (ENVELOPE + "args.casual = true", "did you mean `causal`", "correct"),
    (ENVELOPE + "cases.long.dims.Sq.min = 5", "`when` is missing", "add"),
    (ENVELOPE + "cases.causal.dimz = 1", "unknown key", "`dims`"),
    ('[kernel.linear.split-k.envelope]\nlayouts = ["nk", "n"]', "no layout fits `x`", '"mk"'),
    (ROUTE + 'ops = ["matmul"]', "cannot be routed", "linear, mm, addmm"),
    (ROUTE + 'ops = ["mm"]\nwithin.dims.B = 1', "no dimension `B`", "M, K, N"),
    ('[kernel.linear.split-k]\nroute.ops = ["mm"]', "`reason` is missing", "reason"),
    (COUNTERS, "no capture policy", 'policy = "per-graph"'),
    ("[workspace.mine]", "`buffers` is missing", "add"),
    (WORKSPACE + 'capture.policy = "cached"', "cannot be `cached`", "per-graph, keep-alive"),
    (WORKSPACE + "capture.max-bytes = 1000", "needs 1,048,832 bytes", "raise"),
    (WORKSPACE + "buffers.counters.initial = 0.5", "int32 cannot hold 0.5", "change"),
    (WORKSPACE + "buffers.counters.size = 0", "`size` is invalid", "greater than 0"),
    (WORKSPACE + "buffers.counters.inital = 0", "unknown key", "`initial`"),
]


@pytest.mark.parametrize(("body", "message", "suggestion"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_is_reported_once_on_its_line(overlay, body, message, suggestion):
    with pytest.raises(ManifestError) as caught:
        check(path := overlay(body, "sm90"))
    (problem,) = caught.value.problems
    assert (problem.path, problem.text) == (path, body.rpartition("\n")[2])
    assert message in problem.message
    assert suggestion in problem.suggestion


def test_an_entry_cannot_leave_vendor_through_a_link(tmp_path, overlay):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor" / "mine").symlink_to(ROOT / "vendor" / "split_k")
    with pytest.raises(ManifestError, match="leads out of vendor/"):
        check(overlay('[kernel.linear.mine]\nentry = "mine.launch:forward"'))


def test_an_overlay_changes_one_key_and_keeps_the_rest(overlay):
    body = (
        f'{ENVELOPE}dims.D.max = 64\n{ROUTE}ops = ["mm"]\n{WORKSPACE}capture.policy = "keep-alive"'
    )
    plan = json.loads(flagreg("plan", overlay(body, "sm90"), "--json").stdout)
    limits = plan["kernels"]["attention.gluon"]["envelope"]
    assert [text for text in limits if text[0] == "D"] == [
        "D is at most 64",
        "D is a multiple of 8",
    ]
    assert plan["workspaces"]["split-k"]["capture"] == {"policy": "keep-alive", "max-bytes": 2**30}
    assert plan["kernels"]["linear.split-k"]["route"]["within"] == []  # a route is replaced whole
    assert {key for key, route in plan["routes"].items() if route["vendored"]} == {"mm.default"}


def test_explain_covers_kernels_routes_and_workspaces():
    kernel, op = (flagreg("explain", "sm90", name).stdout for name in ("split-k", "addmm"))
    for text in ('backend="split-k"', "Written for flagreg", "M is at most 256", "starting at 0"):
        assert text in kernel
    assert "go to linear.split-k" in op
    assert "only if K is at most 8,192" in op


LINES = (ROOT / "configs/shared/kernels.toml").read_text().split("\n")
KEYS = [n for n, line in enumerate(LINES) if "=" in line or line.startswith("[")]
VALUES = [
    "1",
    "-1",
    "true",
    '""',
    '"x"',
    "[]",
    "[1]",
    '["x"]',
    "{}",
    "{ a = 1 }",
    "{ a = {} }",
    "nan",
]


@given(st.sampled_from(KEYS[2:]), st.sampled_from(VALUES), st.integers(1, 4))
def test_no_damage_escapes_as_another_exception(tmp_path_factory, number, value, depth):
    table = next(line for line in LINES[number::-1] if line.startswith("[")).strip("[]")
    keys = [*table.split("."), *LINES[number].partition(" =")[0].split(".")]
    body = f"{'.'.join(keys[: depth + 1] if '[' not in LINES[number][0] else keys[:1])} = {value}"
    with contextlib.suppress(ManifestError):
        assert check(write_overlay(tmp_path_factory.getbasetemp(), body, "sm90")).manifest.kernels


def test_an_envelope_may_leave_no_size_that_trains(tmp_path):
    text = 'schema = 1\nextends = "sm90"\n[kernel.attention.gluon.envelope]\ndims.D = 256\n'
    (tmp_path / "wide.toml").write_text(text)
    assert check(tmp_path / "wide.toml").problems == ()


def test_a_drop_removes_an_inherited_kernel_and_its_route():
    own, bare = (
        {k.label: k for k in check(name).manifest.kernels} for name in ("sm90", "sm90-bare")
    )
    assert own["linear.split-k"].spec.route
    assert own.keys() - bare.keys() == {"attention.gluon", "linear.split-k"}
