"""Each of gcu300's patches is needed, does what it says, and can be undone."""

import os
import sys
import types
from unittest import mock

import pytest
import torch
import triton
from support import REASON, drop, error_in_fork, forked, write_overlay
from torch import nn

import flagreg
from flagreg.compat import modules
from flagreg.device.patches.driver import wall_clock
from flagreg.rules.check import check
from flagreg.sim.faults import DeviceFault

RAISE = '[provider]\non-error = "raise"\n'
PLUGIN = "triton.backends.enflame"


def agrees(function, *shapes, device="flagos:0"):
    inputs = [torch.randn(shape) for shape in shapes]
    result = function(*(x.to(device) for x in inputs))
    assert result.device == torch.device(device)
    torch.testing.assert_close(result.cpu(), function(*inputs), atol=1e-4, rtol=1e-4)


def backward_of_baddbmm(bias, a, b):
    """FlagGems' `baddbmm` has its own gradient, through a `bmm` that it imported by value."""
    function = torch.baddbmm if a.is_cpu else sys.modules["flag_gems"].baddbmm
    return torch.autograd.grad(function(bias, a.requires_grad_(), b).sum(), a)[0]


def launches_the_vendors_bmm():
    launched = []
    triton.knobs.runtime.launch_enter_hook.add(lambda data: launched.append(data.get()["function"]))
    agrees(backward_of_baddbmm, (2, 4, 4), (2, 4, 4), (2, 4, 4))
    assert {k.__module__ for k in launched if k.__name__ == "bmm_kernel"} == {"gcu300.ops.bmm"}


def knows_the_architecture():
    with mock.patch.object(torch.flagos, "current_device") as asked:
        assert type(triton.runtime.driver.active)().get_arch().endswith("gcu300")
    assert not asked.called, "a device was queried"


def adds_int64():
    x = torch.tensor([2**40, 1])
    assert torch.equal((x.to("flagos") + 1).cpu(), x + 1)


# For each patch, work that needs it, and what goes wrong without it.
NEEDS = {
    "environment": (knows_the_architecture, "a device was queried"),
    "device-name": (lambda: agrees(torch.abs, 4), "no attribute 'gcu'"),
    "wall-clock-event": (lambda: agrees(torch.mm, (4, 4), (4, 4)), "Event cannot be built"),
    "flush-buffer": (lambda: agrees(torch.mm, (4, 4), (4, 4)), "device string: gcu"),
    "rebind-sub-ops": (launches_the_vendors_bmm, "TILE_M"),
    "unpin-device": (lambda: agrees(torch.abs, 4, device="flagos:1"), "refuses to launch"),
    "portable-arithmetic": (adds_int64, "Error"),
}


def work(path, name):
    defects = ["int64-widening"] if name == "portable-arithmetic" else []
    with flagreg.activate(path, simulate=True, strict=True, defects=defects):
        NEEDS[name][0]()


# Every manifest gets the guard, and `fast-launch` only saves time.
OPTIONAL = "device-guard", "fast-launch"


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [e.label for e in check("gcu300").manifest.patches if e.label not in OPTIONAL]
)
def test_each_patch_is_needed(overlay, name):
    without = error_in_fork(work, path=overlay(RAISE + drop(name)), name=name)
    assert NEEDS[name][1] in without.strip().split("\n")[-1]


@forked
def test_with_every_patch_the_same_work_succeeds(tmp_path):
    for name in NEEDS:
        work(write_overlay(tmp_path, RAISE), name)


def model_and_input():
    torch.manual_seed(0)
    layers = nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Conv2d(2, 3, 3, padding=1)
    return nn.Sequential(*layers), torch.randint(10, (2, 2, 5))


def forward_and_backward(device):
    model, tokens = model_and_input()
    output = model.to(device)(tokens.to(device))
    output.square().mean().backward()
    results = [output.detach(), *(parameter.grad for parameter in model.parameters())]
    assert {result.device for result in results} == {torch.device(device)}
    return [result.cpu() for result in results]


@pytest.mark.parametrize("current", [0, 1])
@pytest.mark.parametrize("index", [0, 1])
def test_training_matches_the_cpu_on_either_device(convolution, activate, index, current):
    act = activate(RAISE)
    torch.flagos.set_device(current)
    torch.testing.assert_close(forward_and_backward(f"flagos:{index}"), forward_and_backward("cpu"))
    assert torch.flagos.current_device() == current
    for key in ("addmm.default", "mm.default", "native_layer_norm.default", "embedding.default"):
        assert act.stats()[key]["kernel"] > 0


def test_results_are_the_same_active_and_inactive(convolution, activate):
    inactive = forward_and_backward("flagos:0")
    activate(RAISE)
    torch.testing.assert_close(forward_and_backward("flagos:0"), inactive)


def test_patches_list_their_changes_and_are_undone(activate):
    def state():
        driver, backend = sys.modules[f"{PLUGIN}.driver"], sys.modules[f"{PLUGIN}.backend"]
        owners = [driver._GCUDriver, backend.GCUDriver, backend, sys.modules[f"{PLUGIN}.toolkit"]]
        owners += [torch.flagos, sys.modules["flag_gems.ops.baddbmm"], driver._GCUDriver.instance]
        return [dict(vars(owner)) for owner in owners], dict(os.environ), hasattr(torch, "gcu")

    before = state()
    with activate() as act:
        assert state() != before
    assert state() == before
    assert len(act.patches) == 8
    assert all(act.patches.values())
    assert f"{PLUGIN}.toolkit.device_name: set to `flagos`" in act.patches["device-name"]


@pytest.mark.parametrize(
    ("name", "parameters", "target"),
    [
        ("device-name", 'constants = ["toolkit.name"]', "toolkit.name"),
        ("flush-buffer", 'driver = "gone.Driver"\nsize = 4', "gone.Driver"),
        ("flush-buffer", 'driver = "backend.GCUDriver"\nsize = 4', "backend.GCUDriver.get_empty"),
        ("unpin-device", 'drivers = ["backend.Driver"]', "backend.Driver"),
    ],
)
def test_a_missing_target_is_named_with_the_version(activate, name, parameters, target):
    with pytest.raises(flagreg.ActivationError) as raised:
        activate(drop(name) + f'[[patch]]\nname = "{name}"\n{parameters}\n{REASON}')
    assert f"patch `{name}` (overlay.toml:6): {PLUGIN}.{target}" in str(raised.value)
    assert f"does not exist in triton {triton.__version__}" in str(raised.value)


def test_a_patch_says_when_it_is_too_late(activate, monkeypatch):
    version = sys.modules["flag_gems"].__version__
    late = f'[[patch]]\nname = "environment"\nid = "late"\nvariables = {{ LATE = "1" }}\n{REASON}'
    with pytest.raises(flagreg.ActivationError, match=rf"too late to change \$LATE: .* {version}"):
        activate(late)
    monkeypatch.setattr(sys.modules["flag_gems"], "device", "gcu")
    with pytest.raises(flagreg.ActivationError, match=f"too late .* descriptor: .* {version}"):
        activate()


def test_environment_respects_what_the_user_has_set(activate, monkeypatch):
    monkeypatch.setenv("COMPILE_ARCH", "gcu301")
    assert activate().patches["environment"] == ()
    assert os.environ["COMPILE_ARCH"] == "gcu301"


def test_the_driver_is_renamed_under_both_of_its_names(activate, monkeypatch):
    for name in ("triton_gcu", "triton_gcu.triton"):
        monkeypatch.setitem(sys.modules, name, modules.blank(name))
    for part in ("toolkit", "backend", "driver"):
        twin = modules.blank(f"triton_gcu.triton.{part}")
        for name, value in vars(sys.modules[f"{PLUGIN}.{part}"]).items():
            vars(twin).setdefault(name, value)
        monkeypatch.setitem(sys.modules, twin.__name__, twin)
    activate()
    for plugin in (PLUGIN, "triton_gcu.triton"):
        assert sys.modules[f"{plugin}.toolkit"].device_name == "flagos"
    driver = triton.runtime.driver.active
    assert driver.get_active_torch_device() == torch.device("flagos:0")
    assert driver.get_device_interface() is torch.gcu is torch.flagos


@pytest.mark.long
@pytest.mark.parametrize(
    "device", ['name = "gcu"', 'plugins = ["triton_gcu.triton"]', 'name = "acme"']
)
@forked
def test_other_names_for_the_host_and_the_plugin(tmp_path, device):
    path = write_overlay(tmp_path, f"{RAISE}[device]\n{device}")
    with flagreg.activate(path, simulate=True, record=True, strict=True) as act:
        agrees(torch.mm, (4, 4), (4, 4), device=f"{act.device.type}:1")
    assert act.stats()["mm.default"]["kernel"] == 1


def test_the_event_synchronises_before_it_reads_the_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    pending = [0.25, 1.0]
    host = types.SimpleNamespace(synchronize=lambda: now.insert(0, now[0] + pending.pop()))
    start, end = wall_clock(host)(enable_timing=True), wall_clock(host)(enable_timing=True)
    start.record()
    end.record()
    assert start.elapsed_time(end) == 250


def test_a_working_event_is_left_alone(activate, monkeypatch):
    monkeypatch.setattr(torch.flagos, "Event", event := wall_clock(torch.flagos))
    assert activate().patches["wall-clock-event"] == ()
    assert torch.flagos.Event is event


def test_sub_ops_are_rebound_in_ops_fused_and_the_vendors_modules(activate):
    changes = activate().patches["rebind-sub-ops"]
    for prefix in ("flag_gems.ops.baddbmm.bmm", "flag_gems.fused.", "gcu300.ops."):
        assert any(change.startswith(prefix) for change in changes), prefix
    assert sys.modules["flag_gems.ops"].bmm.__module__ == "flag_gems.ops.bmm"
    assert torch.allclose(*[torch.ones(2).to("flagos")] * 2)


class TestDeviceGuard:
    @pytest.fixture
    def seen(self, plant):
        seen = []

        def kernel(*args, **kwargs):
            seen.append(torch.flagos.current_device())
            raise ValueError

        for key in ("cat", "eye.out", "hann_window", "add.Tensor", "ones_like"):
            plant(key, kernel)
        return seen

    @pytest.mark.parametrize(
        "call",
        [
            lambda x: torch.cat([x, x]),
            lambda x: torch.eye(2, out=x),
            lambda x: torch.hann_window(2, device=x.device),
            lambda x: torch.tensor(1.0) + x,
            lambda x: torch.ones_like(x.to("flagos:0"), device=x.device),
        ],
        ids=["list", "keyword", "factory", "CPU scalar first", "like another device's"],
    )
    def test_the_device_is_found_and_restored(self, seen, activate, call):
        activate(RAISE + drop("factories") + drop("device-guard"))
        with pytest.raises(ValueError):  # noqa: PT011
            call(torch.ones(2).to("flagos:1"))
        assert (seen, torch.flagos.current_device()) == ([1], 0)

    def test_one_device_needs_no_guard(self, seen, activate, monkeypatch):
        x = torch.ones(2).to("flagos:1")
        monkeypatch.setattr(torch.flagos, "device_count", lambda: 1)
        activate(RAISE)
        with pytest.raises(ValueError):  # noqa: PT011
            x + 1
        assert seen == [0]

    def test_the_patch_refuses_a_host_that_cannot_switch(self, activate, monkeypatch):
        monkeypatch.delattr("flagreg.runtime.module.DeviceModule.set_device")
        with pytest.raises(flagreg.ActivationError, match=r"device-guard.*set_device"):
            activate()
        monkeypatch.undo()


class TestCpuArithmetic:
    def test_int64_data_goes_to_the_cpu(self, activate):
        act, x = activate(RAISE), torch.tensor([2**53 + 1, -3])
        y = x.to("flagos:1")
        for function in (lambda x: x * 3, lambda x: x.sum(), lambda x: torch.cat([x, x]), abs):
            assert function(y).device == y.device
            assert torch.equal(function(y).cpu(), function(x))
        assert torch.ones(2).to("flagos").sum(dtype=torch.int64).item() == 2
        assert not any(calls["kernel"] for calls in act.stats().values())

    def test_an_op_that_returns_its_operand_returns_the_callers(self, activate):
        act, x = activate(), torch.arange(3).to("flagos")
        assert torch.ops.aten.conj_physical(x).data_ptr() == x.data_ptr()
        assert act.stats()["conj_physical.default"] == {"kernel": 0, "diverted": 1}

    def test_int64_indices_beside_float_data_stay(self, activate):
        act, data, index = activate(RAISE), torch.randn(4, 3), torch.tensor([2, 0])
        for function in (lambda x, i: x.index_select(0, i), lambda x, i: torch.embedding(x, i)):
            result = function(data.to("flagos"), index.to("flagos"))
            assert torch.equal(result.cpu(), data[index])
        assert act.stats()["index_select.default"] == {"kernel": 1, "diverted": 0}
        assert act.stats()["embedding.default"] == {"kernel": 1, "diverted": 0}

    def test_in_place_forms_write_back_through_a_view(self, activate):
        act, x = activate(RAISE), torch.arange(6).to("flagos")
        view = x[::2]
        assert view.add_(10) is view
        assert x.tolist() == [10, 1, 12, 3, 14, 5]
        assert act.stats()["add_.Tensor"] == {"kernel": 0, "diverted": 1}

    def test_out_forms_are_resized_and_written(self, activate):
        act, x = activate(RAISE), torch.arange(4).view(2, 2).to("flagos")
        out = x.new_empty(0)
        assert torch.mm(x, x, out=out) is out
        assert out.tolist() == [[2, 3], [6, 11]]
        assert act.stats()["mm.out"] == {"kernel": 0, "diverted": 1}

    def test_the_dtypes_are_the_manifests(self, activate):
        patch = f'[[patch]]\nname = "cpu-arithmetic"\ndtypes = ["float64"]\n{REASON}'
        act = activate(drop("portable-arithmetic") + patch)
        torch.ones(2, dtype=torch.float64).to("flagos").abs()
        assert act.stats()["abs.default"] == {"kernel": 0, "diverted": 1}


def test_the_flush_buffer_follows_the_current_device(activate):
    activate()
    driver = triton.runtime.driver.active
    with torch.flagos.device(1):
        buffer = driver.get_empty_cache_for_benchmark()
        driver.clear_cache(buffer)
    assert (buffer.device, buffer.nbytes) == (torch.device("flagos:1"), 256 * 2**20)
    with pytest.raises(DeviceFault, match="refuses to flush flagos:1 from flagos:0"):
        driver.clear_cache(buffer)


def test_both_constructors_are_unpinned_every_time_they_run(activate):
    classes = sys.modules[f"{PLUGIN}.backend"].GCUDriver, type(triton.runtime.driver.active)
    torch.flagos.set_device(1)
    with activate():
        drivers = [construct() for construct in classes * 2]
        assert [driver.get_current_device() for driver in drivers] == [1] * 4
        assert not any("get_current_device" in vars(driver) for driver in drivers)
    assert [driver.get_current_device() for driver in drivers] == [0] * 4


def test_kernels_launch_on_the_current_stream(activate):
    patch = '[[patch]]\nname = "unpin-device"\ndrivers = ["backend.GCUDriver", "driver._GCUDriver"]'
    with torch.flagos.stream(torch.flagos.Stream()):
        with activate(RAISE):
            agrees(torch.abs, 4)
        activate(f"{RAISE}{drop('unpin-device')}{patch}\n{REASON}")
        with pytest.raises(DeviceFault, match="on the current stream alone"):
            agrees(torch.abs, 4)
