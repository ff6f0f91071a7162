"""Every mistake is reported with its file, line, text and a suggestion."""

import pytest
from support import REASON, drop, exclude

from flagreg import ManifestError
from flagreg.manifest.loading import MAX_CHAIN, bundled
from flagreg.rules.check import check


def problems(path):
    try:
        return check(path).problems
    except ManifestError as error:
        return error.problems


@pytest.mark.parametrize("name", ["gcu300", "gfx950", "sm90"])
def test_bundled_manifests_are_clean(name):
    assert name in bundled()
    assert check(name).problems == ()


def reason(text):
    return f'[[exclude]]\nops = ["gelu"]\nreason = "{text}"\n'


def patch(name, more=""):
    return f'[[patch]]\nname = "{name}"\n{REASON}\n{more}\n'


# The overlay's body, the offending text, part of the message, and part of the suggestion.
MISTAKES = [
    ('[device]\ndispatch_key = "CUDA"', "dispatch_key", "unknown key", "`dispatch-key`"),
    ('[device]\ndispatch-key = "cuda"', "dispatch-key", "cannot be `cuda`", "`CUDA`"),
    ('[provider]\non-error = "fallback"', "on-error", "cannot be", "`fall-back`"),
    ('[[exclude]]\nops = ["gelu"]\nresaon = "It is wrong."', "resaon", "unknown key", "`reason`"),
    ('[[exclude]]\nops = ["gelu"]', "[[exclude]]", "`reason` is missing", "add reason"),
    (f'[[exclude]]\nops = "gelu"\n{REASON}', "ops =", "must be a list", "square brackets"),
    (f"[[exclude]]\nops = []\n{REASON}", "ops =", "is empty", "fill it in"),
    (f'[exclude]\nops = ["gelu"]\n{REASON}', "[exclude]", "single table", "[[exclude]]"),
    (exclude("gelu", more='dtypes = ["float32"]'), "dtypes", "unknown key", "when = {"),
    (exclude("gelu", more='extends = "sm90"'), "sm90", "unknown key", "above the first table"),
    (exclude("gleu"), "gleu", "unknown op", "`gelu`"),
    (exclude("sort_stable"), "sort_stable", "FlagGems function", "`sort.stable`"),
    (exclude("sort.Stable"), "sort.Stable", "unknown op", "sort.stable"),
    (exclude("aten::gelu"), "aten::gelu", "unknown op", "write `gelu`"),
    (exclude("torch.ops.aten.gelu"), "torch.ops", "unknown op", "write `gelu`"),
    (exclude("rand*"), "rand*", "unknown op", "no wildcards"),
    (exclude("gelu, relu"), "gelu, relu", "unknown op", "own pair of quotes"),
    (reason(""), "reason", "is empty", "what goes wrong"),
    (reason("  "), "reason", "is empty", "what goes wrong"),
    (reason("TODO: fill in"), "reason", "placeholder", "what goes wrong"),
    (reason("n/a"), "reason", "placeholder", "what goes wrong"),
    (reason("..."), "reason", "placeholder", "what goes wrong"),
    (exclude("gelu", "gelu"), "gelu", "duplicate", "delete it"),
    (exclude("gelu") + exclude("gelu.default"), "gelu.default", "shadowed", "delete it"),
    (exclude("gelu", when="rank = 1") + exclude("gelu_"), '"gelu"', "shadowed", "delete it"),
    (
        exclude("abs", when="numel = { max = 9 }") + exclude("abs_", when="numel = { max = 4 }"),
        "abs_",
        "shadowed",
        "delete it",
    ),
    (exclude("gelu", when='dtypes = ["fp32"]'), "fp32", "unknown dtype", "float32"),
    (exclude("gelu", when="rank = { min = 3, max = 2 }"), "rank", "never hold", "split"),
    (exclude("gelu", when="contiguous = true, expanded = true"), "when", "never hold", "split"),
    (exclude("gelu.default", when="broadcasting = true"), "when", "fewer than two", "change"),
    (exclude("gelu", when='args = { aproximate = "tanh" }'), "when", "`approximate`", "change"),
    (exclude("gelu", when="args = { approximate = 3 }"), "when", "takes str", "change"),
    (exclude("gelu", when='absent = ["self"]'), "when", "never has None", "change"),
    (exclude("gelu", more="when = {}"), "when", "no condition", "leave it out"),
    (exclude("gelu", more='versions = { torch = "2.11" }'), "2.11", "version range", "<5.4"),
    (exclude("gelu", more='versions = { torch = ">3,<2" }'), ">3", "never hold", "`and`"),
    (exclude("gelu", more='evidence = { status = "reproduced" }'), "evidence", "where", "where ="),
    (
        exclude("abs", more='id = "x"') + exclude("neg", more='id  = "x"'),
        "id  =",
        "duplicate",
        "id",
    ),
    (
        exclude("gelu", more='evidence = { status = "reported", date = "3/4/26" }'),
        "3/4/26",
        "not a date",
        "2026-03-31",
    ),
    (patch("device-gaurd"), "gaurd", "unknown patch", "`device-guard`"),
    (patch("cpu-arithmetic"), "[[patch]]", "`dtypes` is missing", "add `dtypes`"),
    (patch("device-name"), "device-name", "no name to replace", "vendor-name"),
    (patch("unpin-device", 'drivers = ["a.B"]'), "unpin-device", "names none", "plugins"),
    ('[device]\ndispatch-key = "XPU"\narch = "xe"', "xe", "CUDA or ROCm", "provider.arch"),
]


@pytest.mark.parametrize(("body", "text", "message", "suggestion"), MISTAKES)
def test_mistake(overlay, body, text, message, suggestion):
    path = overlay(body, extends="gfx950")
    (problem,) = problems(path)
    assert problem.path == path
    assert problem.text == path.read_text().split("\n")[problem.line - 1].strip()
    assert text in problem.text
    assert message in problem.message
    assert suggestion in problem.suggestion
    assert problem.severity != "warning"


def test_a_drop_of_an_id_that_is_gone_is_a_warning(overlay):
    (problem,) = check(overlay(drop("nothing"), extends="gfx950")).problems
    assert (problem.severity, "no inherited" in problem.message) == ("warning", True)


def test_all_problems_come_at_once_and_in_order(overlay):
    body = f"""
        [provider]
        on_error = "raise"
        [[exclude]]
        ops = [
          "gelu",
          "gleu",
        ]
        colour = "red"
        reason = "TBD"
        [[exclude]]
        ops = ["sort_stable"]
        {REASON}
    """
    assert [(problem.line, problem.text) for problem in problems(overlay(body))] == [
        (5, 'on_error = "raise"'),
        (9, '"gleu",'),
        (11, 'colour = "red"'),
        (12, 'reason = "TBD"'),
        (14, 'ops = ["sort_stable"]'),
    ]


def test_a_parents_problem_names_the_parent(overlay):
    parent = overlay(exclude("gleu"), name="parent.toml")
    assert [problem.path for problem in problems(overlay(extends="parent.toml"))] == [parent]


def test_repeating_an_inherited_exclusion_suggests_drop(overlay):
    (problem,) = problems(overlay(exclude("sort")))
    assert problem.severity == "redundant"
    assert 'id = "int64-widening"' in problem.suggestion


def test_an_entry_that_says_it_is_about_the_chip_adds_to_one_about_the_kernel(overlay):
    assert not problems(overlay(exclude("sort", more='about = "chip"')))


def test_a_dormant_name_that_flaggems_uses_for_another_op_is_a_warning(overlay):
    (problem,) = check(overlay(exclude("batch_norm_backward"))).problems
    assert problem.severity == "warning"
    assert problem.suggestion == "write `native_batch_norm_backward.default`"


def test_extends_cycle(overlay):
    overlay(extends="b.toml", name="a.toml")
    (problem,) = problems(overlay(extends="a.toml", name="b.toml"))
    assert "cycle: b.toml -> a.toml -> b.toml" in problem.message
    assert problem.line == 2


def test_extends_has_a_depth_limit(overlay):
    path = overlay(name="0.toml")
    for number in range(MAX_CHAIN):
        path = overlay(extends=path.name, name=f"{number + 1}.toml")
    assert f"more than {MAX_CHAIN} files" in problems(path)[0].message


def test_missing_manifests(overlay, tmp_path):
    assert "`gcu300`" in problems("gcu30")[0].suggestion
    assert "no manifest `gone.toml`" in problems(overlay(extends="gone.toml"))[0].message
    assert "cannot read" in problems(tmp_path)[0].message


def test_a_newer_schema_is_the_only_complaint(tmp_path):
    (path := tmp_path / "new.toml").write_text("schema = 2\nnovelty = true\n")
    (problem,) = problems(path)
    assert "newer than this release" in problem.message
    assert problem.suggestion == "upgrade flagreg"


def test_a_vendor_that_the_inventory_lacks_is_a_warning(overlay):
    (problem,) = check(overlay('[provider]\nvendor = "metax"', extends="gfx950")).problems
    assert "no table for `metax`" in problem.message
