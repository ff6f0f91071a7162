"""What the simulator shows of gfx950's compiler, and of Enflame's own host."""

import json
import os
import sys
from pathlib import Path

import pytest
import support
import torch
import triton
import triton.language as tl
from support import drop, forked, write_overlay

import flagreg
from flagreg.compat import triton_hooks, triton_ir
from flagreg.rules.check import check
from flagreg.sim.faults import DeviceFault

INT64 = "TORCH_GCU_ENABLE_INT64_AND_UINT64"


def agrees(function, *inputs, device="flagos", **tolerance):
    result = function(*(x.to(device) for x in inputs)).cpu()
    torch.testing.assert_close(result, function(*inputs), equal_nan=True, **tolerance)


def truncated(x, y):
    return torch.div(x, y, rounding_mode="trunc")


@triton.jit
def grows_in_a_loop(pointer, count):
    total = 0
    for _ in range(count):
        total += tl.load(pointer)  # Python lets a variable change its type, and Triton does not
    tl.store(pointer, total)


@triton.jit
def apply(FUNCTION: tl.constexpr, x, y, out):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, FUNCTION(tl.load(x + lanes), tl.load(y + lanes)))


def needs_the_libdevice_patch(folder, x):
    unpatched = write_overlay(folder, drop("libdevice"), "gfx950")
    for defects, message in (
        ([], "cannot compile .* __nv_tanhf"),
        (["compile"], "CUDA __nv_tanhf"),
    ):
        options = {"simulate": True, "strict": True, "exclusions": False, "defects": defects}
        with flagreg.activate(unpatched, **options), pytest.raises(RuntimeError) as raised:
            x.to("flagos").tanh()
        assert raised.match(message)
        assert triton_hooks.is_compile_error(raised.value)


def divides_towards_zero():
    from flagreg.compat.libdevice_kernel import div_rz

    inf, most = float("inf"), torch.finfo().max
    x = torch.tensor([1, -1, 6, most, inf, 1, 0, 1])
    y = torch.tensor([3, 3, 3, 0.5, 2, 0, 0, -inf])
    third = torch.tensor(1 / 3).nextafter(torch.tensor(0.0))
    apply[(1,)](div_rz, x.to("flagos"), y.to("flagos"), out := torch.empty(8, device="flagos"))
    expected = torch.tensor([third, -third, 2, most, inf, inf, float("nan"), 0])
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def compiles_once_for_each_dtype():
    integers = torch.ones(32, dtype=torch.int32).to("flagos")
    before = len(triton_ir._compiled)
    for count, start in ((1, 0), (2, 1), (16, 4)):
        grows_in_a_loop[(1,)](integers[start:], count)
    assert len(triton_ir._compiled) == before + 1
    for _ in range(2):
        with pytest.raises(triton.CompilationError, match="Loop-carried variable total"):
            grows_in_a_loop[(1,)](integers.float(), 2)


@forked
def test_gfx950s_kernels_compile_with_its_own_libdevice(tmp_path):
    os.environ["TRITON_CACHE_DIR"] = str(
        tmp_path
    )  # its keys do not tell one libdevice from another
    torch.manual_seed(0)
    x, y = torch.randn(40) * 9, torch.rand(40) + 0.1
    # This imports FlagGems, and so the patch has to work after that.
    needs_the_libdevice_patch(tmp_path, x)
    stock = sys.modules["flag_gems.utils"].tl_extra_shim
    options = {"simulate": True, "strict": True, "exclusions": False, "record": True}
    with flagreg.activate("gfx950", defects=["compile"], **options) as act:
        assert triton.runtime.driver.active.get_current_target().backend == "hip"
        agrees(torch.tanh, x)
        for function in (torch.ops.aten.silu_backward, truncated, torch.floor_divide):
            agrees(function, x, y)
        divides_towards_zero()
        compiles_once_for_each_dtype()
    assert act.stats()["silu_backward.default"] == {"kernel": 1, "diverted": 0}
    assert sys.modules["flag_gems.utils"].tl_extra_shim is stock


def test_compiling_needs_a_target_and_the_patch_a_backend(activate):
    with pytest.raises(flagreg.ActivationError, match=r"`compile` needs a device\.arch"):
        activate(defects=["compile"])
    with pytest.raises(flagreg.ActivationError, match=r"extra\.acme\.libdevice does not exist"):
        activate(f'[[patch]]\nname = "libdevice"\nbackend = "acme"\n{support.REASON}')


@pytest.mark.long
def test_verify_reports_a_kernel_that_does_not_compile(tmp_path):
    path = write_overlay(tmp_path, drop("libdevice"), "gfx950")
    options = ("--simulate", "--ops=tanh.default", "--workers=1", "--json", "-o", tmp_path)
    env = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    results = json.loads(support.flagreg("verify", path, *options, env=env).stdout)
    assert "compiling for gfx950" in results["platform"]["device"]
    plain = next(finding for finding in results["findings"] if not finding["kinds"])
    assert (plain["symptom"], "CUDA __nv_tanh" in plain["detail"]) == ("compile-error", True)
    assert "CUDA __nv_tanh" in support.python(plain["reproducer"], env=env).stderr


def test_torch_gcu_shares_gcu300s_exclusions():
    own, shared = (check(name).manifest for name in ("torch-gcu", "gcu300"))
    assert {e.origin for e in own.exclusions} >= {e.origin for e in shared.exclusions}


@forked
def test_torch_gcu_keeps_packed_tensors_from_triton(tmp_path):
    def overlay(body):
        (path := Path(tmp_path, "my.toml")).write_text(f'schema = 1\nextends = "torch-gcu"\n{body}')
        return flagreg.activate(path, simulate=True, record=True, strict=True)

    data, index = torch.randn(4, 4), torch.tensor([2, 0])
    with overlay(drop("int64-storage") + drop("float64-storage")):
        import flag_gems

        with pytest.raises(DeviceFault, match=r"on torch\.int64, which this host packs"):
            flag_gems.ops.neg(index.to("gcu"))
        with pytest.raises(DeviceFault, match=r"on torch\.float64"):
            agrees(torch.abs, data.double(), device="gcu")
    with overlay("") as act:
        agrees(torch.Tensor.__getitem__, data, index, device="gcu")
        for function in (torch.abs, torch.lgamma, torch.Tensor.float, lambda x: x.cumsum(0)):
            agrees(function, data.double(), device="gcu")
        agrees(lambda x: x.sum(dtype=torch.float64), data, device="gcu")
        with torch.gcu.stream(torch.gcu.Stream()):
            agrees(torch.mm, data, data, device="gcu:1")
    assert act.stats()["mm.default"]["kernel"] == 1
    assert os.environ[INT64] == "1"  # tensors outlive the activation


def test_a_lasting_variable_never_changes_under_a_tensor(activate, monkeypatch):
    patch = 'name = "environment"\nid = "x"\nvariables.LAYOUT = "1"\nlasting = true\n'
    patch = f"[[patch]]\n{patch}{support.REASON}"
    monkeypatch.setenv("LAYOUT", "0")
    with pytest.raises(flagreg.ActivationError, match="is `0`; start the program with LAYOUT=1"):
        activate(patch)
    monkeypatch.delenv("LAYOUT")
    monkeypatch.setattr("flagreg.sim.Simulator.may_hold_tensors", True)
    with pytest.raises(flagreg.ActivationError, match="is unset, and the device is in use"):
        activate(patch)
    monkeypatch.setenv("LAYOUT", "1")
    assert activate(patch).patches["x"] == ()
