"""The versions that vendors ship. `nox -s oldest` runs these on torch 2.7 with Triton 3.1.

Here kernels go through Triton's real compiler and launch path, to a driver that runs nothing. So
these tests show what is launched. The simulator's, which need a newer Triton, show the values.
"""

import importlib.metadata
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import tomli
import torch
import triton
import triton.language as tl
from packaging.requirements import Requirement
from support import ROOT, exclude, forked, on_path, python

import flagreg
from flagreg.compat import backports, ops, triton_hooks
from flagreg.compat.registration import Registrations, is_ours

MANIFEST = f"""schema = 1
extends = "{ROOT / "configs" / "shared" / "kernels.toml"}"
device = {{ name = "flagos", vendor-name = "cuda", dispatch-key = "PrivateUse1" }}
provider = {{ vendor = "amd", on-error = "fall-back", existing-kernels = "override" }}
[[patch]]
name = "device-name"
reason = "FlagGems calls the device cuda."
[[patch]]
name = "fast-launch"
reason = "Small calls are slow."
[kernel.attention.gluon]
entry = "gluon_attention.sm90:forward"
reason = "It needs Gluon."
"""


class Driver:
    """An sm80 GPU's driver, whose launcher only takes the kernel's name."""

    def __init__(self, host):
        self.host, self.launched, self.get_current_device = host, [], host.current_device
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17, "warpSize": 32},
            load_binary=lambda *args: (1, 1, 0, 0, 1024)[: 4 + hasattr(triton, "knobs")],
            unload_module=lambda module: None,
        )

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            if enter:
                enter(described)
            self.launched.append(metadata.name)

        return launch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", 80, 32)

    def get_benchmarker(self):
        return benchmark


def benchmark(launch, quantiles=(), **options):
    launch()
    return [1.0] * len(quantiles)


def install_driver():
    """Sets up a vendor's stack in this process. Returns the list of its launches."""
    from flagreg.providers.flag_gems import launching
    from flagreg.sim import backend
    from flagreg.sim.host import Host

    launching.relaunch_problem = lambda: None  # this driver's launcher takes any arguments
    backend.register(host := Host("flagos", (8, 0)))
    triton.runtime.driver.set_active(driver := Driver(host))
    triton.runtime.autotuner.do_bench = benchmark  # Triton 3.1 does not ask the driver
    os.environ["FLAGGEMS_CACHE_DIR"] = tempfile.mkdtemp()
    return driver.launched


def on_device(*shape):
    return torch.randn(shape).to("flagos")


@triton.jit
def add_one(pointer, count, BLOCK: tl.constexpr):
    tl.atomic_add(pointer, 1)


def routes_calls(act, launched, x):
    for _ in range(4):  # the last is replayed
        x.abs()
    assert launched == ["abs_func_kernel_rank_1"] * 4
    launched.clear()
    # The host's fallback, which must be told the op, and gets the number as a number.
    assert torch.equal((x[0] * 0.1).cpu(), x.cpu()[0] * 0.1)
    assert (act.stats()["mul.Tensor"], launched) == ({"kernel": 0, "diverted": 1}, [])
    assert act.audit() == []


def falls_back_before_a_write(x):
    with pytest.warns(flagreg.FlagregWarning, match="neg_.default fell back"):
        assert x.neg_() is x
    with pytest.raises(ValueError, match="after a launch"):
        x.sin_()


def tunes_without_timing(launched, x):
    from flagreg.compat import tuners

    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    tuned = triton.autotune(configs, key=["count"], reset_to_zero=["pointer"])(add_one)
    launched.clear()
    with tuners.without_timing():
        tuned[(1,)](x, 5)
    assert (launched, tuned.cache) == (["add_one"], {})
    tuners.draw(1)
    tuned[(1,)](x, 5)
    tuners.draw(None)
    assert (launched.count("add_one"), tuned.cache) == (3, {})  # with the draw's one trial


def runs_vendored_kernels_or_names_the_release(launched, x):
    launched.clear()
    x.lgamma()
    assert launched == ["pointwise_unary"]
    half = on_device(1, 16, 2, 64).cpu().half().to("flagos")
    flagreg.linear(half[0, 0], half[0, 0], backend="split-k")
    assert launched[-1] == "dot_products"
    if triton.__version__ < "3.6":
        with pytest.raises(flagreg.EnvelopeError, match=r"needs triton 3\.6 or newer, and this is"):
            flagreg.attention(half, half, half, backend="gluon")


@pytest.mark.long
@forked
def test_flaggems_is_routed_through_tritons_own_launcher(tmp_path):
    def broken(x):
        raise ValueError("before a launch")

    def half_done(x):
        add_one[(1,)](x, 1, 16)
        raise ValueError("after a launch")

    launched, path = install_driver(), Path(tmp_path, "vendor.toml")
    path.write_text(MANIFEST + exclude("mul.Tensor", when="rank = 1") + exclude("copy_"))
    flagreg.activate(path, strict=True).close()

    flag_gems = sys.modules["flag_gems"]
    planted = {"neg_": broken, "sin_": half_done}
    flag_gems._FULL_CONFIG = [
        (key, planted.get(key, kernel), *rest) for key, kernel, *rest in flag_gems._FULL_CONFIG
    ]
    with flagreg.activate(path, record=True, strict=True) as act:
        x = on_device(3, 4)
        routes_calls(act, launched, x)
        falls_back_before_a_write(x)
        tunes_without_timing(launched, x)
        runs_vendored_kernels_or_names_the_release(launched, x)
    launched.clear()
    assert (x.abs().cpu().equal(x.cpu().abs()), launched) == (True, [])


@pytest.mark.long
@forked
def test_a_displaced_kernel_is_reached_without_get_kernel():
    vars(torch.library).pop("get_kernel", None)
    x, keyset = torch.tensor([1.0, -2.0]), torch.DispatchKeySet(torch.DispatchKey.CPU)
    op, registrations = ops.op("add.Tensor"), Registrations()
    previous = op.previous("CPU")
    registrations.add(op, "CPU", lambda *args, **kwargs: x * 0, with_keyset=False)
    assert is_ours(op.owner("CPU"))
    assert (x + x).tolist() == [0, 0]
    assert previous(keyset, (x, x), {"alpha": 2}).tolist() == [3, -6]
    assert previous(keyset, (x.half(), 0.5), {}).dtype == torch.half
    with pytest.raises(RuntimeError, match="must match the size"):
        previous(keyset, (x, torch.ones(3)), {})
    ours = op.previous("CPU")
    registrations.close()
    assert not is_ours(op.owner("CPU"))
    assert ours(keyset, (x, x), {}).tolist() == (x + x).tolist() == [2, -4]
    with pytest.raises(ops.NoPreviousKernel):
        ops.op("abs.out").previous("XLA")(keyset, (x,), {})


@pytest.mark.parametrize(("compiler", "why"), [("absent++", "No such file"), ("false", "status 1")])
def test_with_no_compiler_either_the_message_names_both(monkeypatch, tmp_path, compiler, why):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    monkeypatch.setattr(backports, "_library", backports._library.__wrapped__)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    with pytest.raises(flagreg.ActivationError, match=rf"torch 2\.9 .* C\+\+ compiler .*{why}"):
        ops.op("add.Tensor").previous("CPU")
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".lock"]


def test_the_simulator_says_what_it_needs(monkeypatch):
    if hasattr(triton, "knobs"):
        monkeypatch.delattr(triton.knobs, "HookChain", raising=False)
    message = rf"the simulator needs triton 3\.5 or newer, and this is triton {triton.__version__}"
    with pytest.raises(flagreg.ActivationError, match=message):
        flagreg.activate("gcu300", simulate=True, strict=True)


def test_one_launch_hook_is_shared_with_a_profiler(monkeypatch):
    seen, owner = [], triton_hooks.hook_owner()
    monkeypatch.setattr(owner, "launch_enter_hook", profiler := lambda _: seen.append("profiler"))
    first, second = (triton_hooks.before_each_launch(lambda _, n=n: seen.append(n)) for n in (1, 2))
    assert first.__enter__()
    with second:
        owner.launch_enter_hook(None)
        first.__exit__(None, None, None)  # as another thread's would
        owner.launch_enter_hook(None)
    assert seen == ["profiler", 1, 2, "profiler", 2]
    assert owner.launch_enter_hook is profiler


def test_a_triton_that_is_installed_as_flagtree_has_its_own_version(tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("__version__ = '3.2.0'\nraise SystemExit")
    source = "from flagreg.compat import modules; print(modules.version('triton'))"
    assert python(source, env=on_path(tmp_path)).stdout == "3.2.0\n"


def test_installing_for_a_vendors_stack_asks_for_no_torch_or_triton():
    def closure(texts):
        for wanted in map(Requirement, texts):
            if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
                yield wanted.name
                yield from closure(importlib.metadata.requires(wanted.name) or ())

    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {*closure(project["dependencies"] + project["optional-dependencies"]["runtime"])}
    assert "flag_gems" in names
    assert names.isdisjoint({"torch", "triton", "flagtree"})
