"""An exclusion of an op that PyTorch turns into others never silently does nothing."""

import json
import re
import warnings

import pytest
from support import exclude, flagreg

from flagreg import activate
from flagreg.cli import render
from flagreg.cli.tools import chosen_ops
from flagreg.rules import inventory
from flagreg.rules.check import check

BECOMES = {
    "softmax": {"_softmax"},
    "softmax.int": {"_softmax"},
    "log_softmax": {"_log_softmax"},
    "layer_norm": {"native_layer_norm"},
    "batch_norm": {"native_batch_norm"},
    "matmul": {"bmm", "dot", "mm", "mv"},
    "linear": {"addmm", "bmm", "dot", "mm", "mv"},
    "max_pool2d": {"max_pool2d_with_indices"},
    "convolution": {"_conv_depthwise2d"},
    "dropout.default": {"mul", "native_dropout"},  # the CPU would call `bernoulli_`
    "mul.Scalar": {"mul.Tensor"},
    "to": {"_to_copy", "copy"},
    "scalar_tensor": {"fill"},
    "_foreach_sqrt": {"sqrt"},
}
AMONG = {
    "cross_entropy_loss": {"_log_softmax", "nll_loss_forward", "nll_loss2d_forward"},
    "scaled_dot_product_attention": {"_flash_attention_forward", "_safe_softmax", "bmm"},
    "dropout": {"native_dropout", "bernoulli"},
    "alpha_dropout": {"bernoulli"},
    "einsum": {"bmm"},
    "lstm": {"mm"},
}


@pytest.fixture
def problems(overlay):
    return lambda *body: check(overlay("".join(body), "gfx950")).problems


def suggested(problem):
    return re.findall(r'"([\w.]+)"', problem.suggestion)


@pytest.mark.parametrize("name", BECOMES | AMONG)
def test_check_names_the_parts_and_passes_once_they_are_pasted(problems, name):
    (problem,) = problems(exclude(name))
    parts = suggested(problem)
    assert (problem.severity, problem.text) == ("ineffective", f'ops = ["{name}"]')
    assert set(parts) == BECOMES[name] if name in BECOMES else set(parts) > AMONG[name]
    assert problems(exclude(*parts)) == problems(exclude(name, *parts)) == ()


def test_an_entry_gets_one_list_with_nothing_that_is_excluded_already(problems):
    (problem,) = problems(exclude("gelu", "matmul", "linear", "bmm"), exclude("dot"))
    assert suggested(problem) == ["addmm", "mm", "mv"]


@pytest.mark.parametrize("name", ["conv2d", "rms_norm", "max", "linalg_svd", "view", "copysign"])
def test_a_name_with_a_kernel_or_with_no_part_that_has_one_passes(problems, name):
    assert problems(exclude(name)) == ()


def test_a_composite_whose_calls_are_unknown_fails(problems):
    assert inventory.load().composites["smm.default"] is None
    (problem,) = problems(exclude("smm"))
    assert (problem.severity, "run --report" in problem.suggestion) == ("ineffective", True)


def test_parts_must_be_excluded_for_all_the_calls_that_the_entry_means(problems):
    half, wide = 'dtypes = ["float16"]', 'dtypes = ["floating"]'
    assert problems(exclude("softmax", when=half), exclude("_softmax", when=wide)) == ()
    assert len(problems(exclude("softmax", when=wide), exclude("_softmax", when=half))) == 1
    lapsed = 'versions = { torch = "<2" }'
    assert len(problems(exclude("softmax"), exclude("_softmax", more=lapsed))) == 1


def test_a_part_that_cannot_meet_the_condition_is_not_in_the_list(problems):
    when = 'absent = ["weight"]'
    (problem,) = problems(exclude("cross_entropy_loss", when=when))
    assert suggested(problem) == ["nll_loss2d_forward", "nll_loss_forward"]
    assert "can never hold for _log_softmax.default" in problem.suggestion
    assert problems(exclude(*suggested(problem), when=when)) == ()


def test_an_entry_for_a_later_release_passes(problems):
    (problem,) = problems(exclude("matmul"))
    assert problems(exclude("matmul", more=problem.suggestion.rpartition(" with ")[2])) == ()


def test_a_file_of_generic_defects_is_not_about_a_vendors_parts(overlay, tmp_path):
    text = f'schema = 1\nextends = "{overlay("", "sm90")}"\nkernels = "generic"\n'
    (path := tmp_path / "generic.toml").write_text(text + exclude("matmul"))
    (problem,) = check(path).problems
    assert "dot" in suggested(problem)
    assert "mm" not in suggested(problem)


def test_a_generic_defect_may_name_a_kernel_that_one_vendor_leaves_unused(overlay, tmp_path):
    parent = overlay('[provider]\ninventory = "5.3.4"\n', "gcu300")
    text, path = f'schema = 1\nextends = "{parent}"\n', tmp_path / "mine.toml"
    path.write_text(text + 'kernels = "generic"\n' + exclude("arccos.default"))
    assert "ineffective" not in {problem.severity for problem in check(path).problems}
    path.write_text(text + exclude("arccos.default"))
    assert "ineffective" in {problem.severity for problem in check(path).problems}


def test_a_kernel_for_the_out_form_alone_hides_nothing(problems, tmp_path):
    data = json.loads(inventory.load().dumps())
    data["tables"]["amd"]["matmul.out"] = {"kernel": "flag_gems.ops.matmul:matmul_out"}
    (tmp_path / "own.json").write_text(json.dumps(data))
    (problem,) = problems('[provider]\ninventory = "own.json"\n', exclude("matmul"))
    assert set(suggested(problem)) == BECOMES["matmul"]
    (problem,) = problems(exclude("copysign.Tensor"))
    assert problem.suggestion == "write `copysign`"


def test_an_inventory_without_the_mapping_gets_the_bundled_one(overlay, tmp_path):
    older = inventory.load().model_copy(update={"composites": {}, "arguments": {}})
    (path := tmp_path / "older.json").write_text(older.dumps())
    (problem,) = check(overlay(exclude("softmax")), path).problems
    assert suggested(problem) == ["_softmax"]


def test_explain_lists_the_parts_with_their_status(overlay):
    table = check(overlay(exclude("matmul", "mm", "clip", more='id = "mine"'), "gfx950")).table
    text = render.explanation(table, "matmul", table.inventory.resolve("matmul"))
    assert "    dot.default: registered\n    mm.default: excluded (mine)\n" in text
    text = render.explanation(table, "clip.default", ["clip.default"])
    assert text.startswith("clip.default: excluded")
    assert text.endswith("    clamp.default: registered")


def test_the_ops_option_takes_the_parts(capsys):
    names, keys = chosen_ops(["softmax,gelu.default", "conv2d.default"], check("gfx950"))
    assert set(names) == keys == {"_softmax.default", "gelu.default", "conv2d.default"}
    assert "`softmax` into other ops, so it stands for _softmax.default" in capsys.readouterr().err


def test_the_ops_option_keeps_an_op_that_is_supplied():
    assert "convolution.default" in chosen_ops(["convolution.default"], check("gcu300"))[1]
    assert "convolution.default" not in chosen_ops(["convolution.default"], check("gfx950"))[1]


def test_the_command_fails_and_the_manifest_loads_with_one_warning(overlay):
    path = overlay(exclude("softmax", "layer_norm"))
    result = flagreg("check", path)
    assert (result.returncode, result.stdout.endswith("1 problem\n")) == (1, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        activate(path).close()
    (warning,) = caught
    assert '"_softmax", "native_layer_norm"' in str(warning.message)
