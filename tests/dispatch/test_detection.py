"""Without its whole stack, a manifest does nothing, and says why."""

import os
import sys
import warnings
from pathlib import Path

import pytest
from support import isolated, write_overlay

import flagreg

TOOLS = ("gcu-compiler-opt", "gcu-compiler-compile")


def install(folder, plugin="triton_gcu/triton", tools=TOOLS, host=""):
    """Lay out a vendor's stack, with a plugin that must not be imported."""
    folder = Path(folder)
    (folder / "bin").mkdir()
    for tool in tools:
        (folder / "bin" / tool).touch()
    if plugin:
        (folder / plugin).mkdir(parents=True)
        for package in (folder / plugin, (folder / plugin).parent):
            (package / "__init__.py").write_text("raise SystemExit('imported')")
    if host is not None:
        (folder / "torch_fl.py").write_text(host)
    sys.path.insert(0, str(folder))
    os.environ["TRITON_GCU_PATH"] = str(folder)


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        ({"plugin": None}, "the Triton plugin is not installed"),
        ({"tools": TOOLS[:1]}, "bin/gcu-compiler-compile"),
        ({"tools": TOOLS[1:]}, "bin/gcu-compiler-opt"),
        ({"host": None}, "torch_fl is not installed"),
    ],
)
@isolated
def test_nothing_is_imported_or_patched_without_the_stack(tmp_path, stack, reason):
    install(tmp_path, **stack)
    environment = dict(os.environ)
    warnings.simplefilter("error")
    with flagreg.activate("gcu300", record=True) as act:
        assert not act.active
        assert reason in act.reason
        assert (act.stats(), act.patches) == ({}, {})
    assert not {"torch", "triton", "triton_gcu", "torch_fl", "flag_gems"} & set(sys.modules)
    assert os.environ == environment
    with pytest.raises(flagreg.ActivationError, match=reason):
        flagreg.activate("gcu300", strict=True)


@isolated
def test_the_toolchains_default_root(tmp_path):
    install(tmp_path)
    del os.environ["TRITON_GCU_PATH"]
    body = '[device.toolchain]\nroot = "/nowhere"\nfiles = ["cc"]'
    assert (
        flagreg.activate(write_overlay(tmp_path, body)).reason == "the toolchain has no /nowhere/cc"
    )


@isolated
def test_a_broken_stack_gives_one_warning(tmp_path):
    install(tmp_path, host="raise OSError('libtopsrt.so: no such file')")
    import torch

    with pytest.warns(flagreg.FlagregWarning, match=r"OSError: libtopsrt\.so") as caught:
        act = flagreg.activate("gcu300")
    assert [warning.filename for warning in caught] == [__file__]
    assert (act.active, act.device) == (False, torch.device("cpu"))
    with pytest.raises(flagreg.ActivationError) as raised:
        flagreg.activate("gcu300", strict=True)
    assert isinstance(raised.value.__cause__, OSError)


@pytest.mark.parametrize(
    ("available", "hip", "reason"),
    [
        (False, None, "torch has no cuda device"),
        (True, None, "the GPU is sm80, not sm90"),
        (True, "7.0", "the GPU is gfx942, not sm90"),
    ],
)
def test_another_gpu_or_none(monkeypatch, available, hip, reason):
    import torch

    class Properties:
        major, minor, gcnArchName = 8, 0, "gfx942:sramecc+:xnack-"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index=None: Properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert flagreg.activate("sm90").reason == reason


def test_a_whole_stack_is_activated_by_the_same_path(simulator, tmp_path, monkeypatch):
    """The simulator's device and driver are in this process, and here they pose as the vendor's."""
    import torch

    (tmp_path / "bin").mkdir()
    for tool in TOOLS:
        (tmp_path / "bin" / tool).touch()
    monkeypatch.setenv("TRITON_GCU_PATH", str(tmp_path))
    libentry = sys.modules["flag_gems.utils.libentry"]
    monkeypatch.setattr(libentry, "minor_version", 7)
    stock = libentry.LibEntry.run
    with pytest.raises(flagreg.ActivationError, match=r"supports Triton up to 3\.6"):
        flagreg.activate("gcu300", strict=True)
    with pytest.warns(flagreg.FlagregWarning, match="cannot activate"):
        assert not flagreg.activate("gcu300").active
    assert libentry.LibEntry.run is stock
    monkeypatch.setattr(libentry, "minor_version", 6)
    with flagreg.activate("gcu300", record=True, strict=True) as act:
        assert torch.tensor([-1.0]).to(act.device).abs().item() == 1
    assert act.stats()["abs.default"]["kernel"] == 1
