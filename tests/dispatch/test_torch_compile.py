"""`torch.compile` on simulated gcu300, with every defect model on."""

import json
import re
import runpy
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from support import ROOT, exclude, execute, flagreg, forked, left_the_device
from torch.fx.experimental.proxy_tensor import make_fx

from flagreg import FlagregWarning, activate
from flagreg.sim import DEFECTS

pytestmark = pytest.mark.usefixtures("own_caches")


@pytest.fixture(scope="module")
def own_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def chip(simulator, tmp_path):
    def start(body=""):
        (path := tmp_path / "my.toml").write_text(f'schema = 1\nextends = "gcu300"\n{body}')
        return activate(path, simulate=True, defects=DEFECTS, record=True, strict=True)

    return start


def ran(activation, via):
    return " ".join(call["op"] for call in activation.usage()["calls"] if call["via"] == via)


def agrees(compiled, function, *inputs):
    found = compiled(*(x.to("flagos") for x in inputs))
    torch.testing.assert_close(found, function(*inputs), check_device=False)


def test_a_llama_trains_compiled_and_never_leaves_the_device(chip):
    models = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))
    size = replace(models["TINY"], batch=2, tokens=3)
    with chip() as activation:
        ours = models["build"](
            "llama-train", activation.device, torch.float32, size, compiled=True
        )()
    _, worst = models["errors"](ours, models["build"]("llama-train", "cpu", torch.float32, size)())
    assert worst < 1e-3
    assert not left_the_device(activation)
    assert "silu" in ran(activation, "compiled")
    assert "mm" in ran(activation, "provider") + ran(activation, "vendored")
    assert "bmm" not in ran(activation, "provider") + ran(activation, "vendored")  # it is tiled


def test_what_the_chip_cannot_do_runs_eagerly_at_any_size(chip):
    def function(x, wide):
        joined = torch.cat([x[:, 2:], -x[:, :2]], 1)
        return x * 3 % 0.75, (joined + 1).log1p().tanh() * x.numel(), (wide * 2**33 + 1) // 3

    with chip() as activation:
        compiled = torch.compile(function, dynamic=True, fullgraph=True)
        for rows in (9, 40):
            agrees(
                compiled, function, torch.arange(rows * 5.0).view(-1, 5) / 256, torch.arange(rows)
            )
        agrees(compiled, function, torch.arange(200.0).view(-1, 5) % 2 / 4, torch.arange(40))
    generated = ran(activation, "compiled")
    assert ("cat" in generated, "tanh" in generated) == (True, True)
    assert ("log1p" in ran(activation, "vendored"), left_the_device(activation)) == (True, set())


def test_an_op_between_two_graphs_runs_its_kernel_uncompiled(chip):
    def function(x):
        chosen = x.masked_select(x > 0)
        return chosen.unique() * torch.allclose(x, x + 1)

    traced = []
    with chip() as activation:
        compiled = torch.compile(function, backend=lambda graph, _: traced.append(graph) or graph)
        agrees(compiled, function, torch.randn(9))
    stacks = "".join(str(n.meta.get("stack_trace")) for each in traced for n in each.graph.nodes)
    assert set(re.findall(r'File "(.*?)"', stacks)) == {__file__}
    assert not left_the_device(activation)


def test_a_grid_beyond_the_limits_is_launched_in_parts(chip):
    def function(x):
        return x * 2, (x + x.T).softmax(1)

    with chip("[device]\ngrid-limits = [2, 1, 1]") as activation:
        agrees(torch.compile(function), function, torch.randn(50, 50))
    assert ran(activation, "compiled")
    assert {c["source"].split(":")[0] for c in activation.usage()["calls"]} == {Path(__file__).name}


def test_an_exclusion_about_the_chip_holds_and_an_edit_is_not_answered_from_a_cache(chip):
    def function(x):
        return F.gelu(x) + 1

    compiled, portable = torch.compile(function), 'instead = [{ kernel = "portable" }]\n'
    for more, when, is_eager in (
        ('about = "kernel"', "", False),
        ("", "", True),
        ("", 'dtypes = ["float16"]', False),
    ):
        with chip(exclude("gelu", when=when, more=portable + more)) as activation:
            agrees(compiled, function, torch.randn(7))
        assert ("gelu" in ran(activation, "vendored")) == is_eager
        assert ("gelu" in ran(activation, "compiled")) != is_eager


def test_explain_says_which_exclusions_hold():
    assert "about: the chip" in flagreg("explain", "gcu300", "remainder.Tensor").stdout
    assert "about: the chip" not in flagreg("explain", "gcu300", "sort.stable").stdout


def test_a_bad_index_still_raises(chip):
    with chip(), pytest.raises(IndexError, match="index 9"):
        torch.compile(lambda x, i: x[i] + 1)(
            *(x.to("flagos") for x in (torch.ones(3), torch.tensor([9]).int()))
        ).cpu()


def test_reduce_overhead_replays_a_graph_and_keeps_earlier_results(chip):
    def function(x, total):
        total += x.sum()
        return x.exp() @ x.T

    with chip() as activation:
        compiled, inputs = torch.compile(function, mode="reduce-overhead"), torch.randn(4, 3, 5)
        ours, right = torch.zeros(()).to("flagos"), torch.zeros(())
        found = [compiled(x.to("flagos"), ours) for x in inputs]
        expected = [function(x, right) for x in inputs]
        torch.testing.assert_close((found, ours), (expected, right), check_device=False)
    launches = [c["count"] for c in activation.usage()["calls"] if c["via"] == "compiled"]
    assert set(launches) == {2}  # one call, and one capture


@toys.on(toys.READABLE)
def test_it_works_on_a_runtime_and_says_that_there_are_no_graphs(toy):
    def function(x):
        return (x @ x).softmax(1)

    with toy.activate(record=True) as activation, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", FlagregWarning)
        found = torch.compile(function, mode="reduce-overhead")((x := torch.randn(4, 4)).to("toy"))
        torch.testing.assert_close(found.cpu(), function(x))
    assert "softmax" in ran(activation, "compiled")
    assert any("toy has no graphs" in str(each.message) for each in said)


@toys.on(toys.LEAST)
def test_with_no_compiler_a_compiled_model_runs_through_the_cpu(toy):
    with toy.activate():
        assert torch.compile(lambda x: x * 2 + 1)(torch.ones(2).to("toy")).tolist() == [3, 3]


@pytest.mark.long
@forked
def test_a_vendors_backend_is_kept_and_constrained():
    from torch._inductor.codegen import common

    from flagreg.compat.changes import Changes
    from flagreg.compat.inductor import Policy, backend
    from flagreg.rules.check import check

    activate("gcu300", simulate=True, strict=True).close()
    unaware = check("gcu300").manifest.device.model_copy(update={"compiler_cannot": ()})
    backend.register(Policy(unaware, torch.flagos, str, bool), Changes())
    theirs = common.device_codegens["flagos"]
    with activate("gcu300", simulate=True, defects=["float-modulo"], strict=True):
        agrees(torch.compile(lambda x: x * 3 % 0.75), lambda x: x * 3 % 0.75, torch.arange(200.0))
    assert common.device_codegens["flagos"] is theirs


@pytest.fixture
def unaware(bare):
    """A manifest that does not know of the chip's wrong remainder."""
    text = bare.read_text().replace("schema = 1", 'schema = 1\nextends = "generic"')
    bare.write_text(text)
    return bare, "--simulate", "--defect", "float-modulo"


@pytest.mark.long
def test_verify_finds_a_wrong_generated_kernel_and_its_proposal_mends_it(unaware, tmp_path):
    options = "--compile", "--ops", "remainder.Tensor,tanh.default,mm", "--workers", 1, "--json"
    options += "--kinds", "exact-multiples", "-o", tmp_path
    before = unaware[0].read_text()
    ran = flagreg("verify", *unaware, *options, "--propose", unaware[0], timeout=900)
    script = next((tmp_path / "reproducers").iterdir()).read_text()
    results = json.loads(ran.stdout)
    assert {key: op["status"] for key, op in results["ops"].items()} == {
        "remainder.Tensor": "failed",
        "tanh.default": "passed",
    }
    assert flagreg("verify", *unaware, *options, timeout=900).returncode == 0
    unaware[0].write_text(before)
    assert "Mismatched elements" in execute(sys.executable, "-c", script).stderr


@pytest.mark.long
def test_diagnose_blames_a_generated_kernel(unaware, tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import torch\n"
        "x = torch.arange(200.0).to('flagos')\n"
        "assert not torch.compile(lambda x: (x * 3 % 0.75).abs())(x).cpu().any()\n"
    )
    options = "--repeats", 1, "-o", tmp_path / "out", "--propose", unaware[0]
    options += "--ops", "abs"
    flagreg("diagnose", *unaware, *options, "--", sys.executable, program, timeout=900)
    found = json.loads((tmp_path / "out" / "diagnosis.json").read_text())
    assert [(c["op"], c["generated"]) for c in found["culprits"]] == [("remainder.Scalar", True)]
    assert found["passes"]


def test_it_compiles_on_a_machine_that_has_another_gpu(chip, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    with chip() as active:
        agrees(torch.compile(lambda x: x * 7 + 2), lambda x: x * 7 + 2, torch.arange(5.0))
    assert "triton_poi" in ran(active, "compiled")


def test_a_graph_follows_the_manifest_that_is_in_effect_when_it_is_traced(chip):
    def traced():
        q = torch.ones(1, 2, 8, 16).to("flagos").requires_grad_()
        attend = make_fx(lambda q: F.scaled_dot_product_attention(q, q, q), tracing_mode="symbolic")
        return "flagreg.tiled_attention" in attend(q).code

    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()
    before = traced()
    with chip():
        during = traced()
    assert (before, during, traced()) == (False, True, False)
