"""`device.runtime`, and manifests with no [provider] or with a vendor that FlagGems lacks."""

import json
import re
import shutil

import pytest
from support import ROOT, flagreg, python
from toys import FULL, LEAST, MANIFEST, library, manifest

from flagreg.errors import ActivationError, ManifestError
from flagreg.manifest import runtime
from flagreg.rules.check import check
from flagreg.runtime import library as libraries


def written(tmp_path, *changes, more=""):
    text = MANIFEST.format(library="libabsent.so")
    for old, new in changes:
        text = text.replace(old, new)
    (path := tmp_path / "toy.toml").write_text(text + more)
    return path


def test_five_lines_are_a_whole_manifest_and_reviewing_it_loads_nothing(tmp_path):
    checked = check(path := written(tmp_path))
    assert (checked.problems, checked.table.routes) == ((), {})
    assert checked.table.all_routes["mm.default"].is_repaired
    for command in (["check"], ["plan"], ["diff", "sm90"], ["report"]):
        done = flagreg(*command, path)
        assert (done.returncode, "this answers for" in done.stderr) == (0, False), done.stderr
    assert "kernel portable" in flagreg("explain", path, "mm").stdout


def test_the_example_keeps_none_of_the_exclusions_that_are_about_flaggems():
    checked = check(ROOT / "examples" / "acme.toml")
    assert (checked.problems, checked.table.routes) == ((), {})
    assert {entry.source.path.name for entry in checked.manifest.exclusions} == {"repairs.toml"}
    assert checked.manifest.device.tiles == check("sm90-bare").manifest.device.tiles


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"PrivateUse1"', '"CUDA"', "is PrivateUse1"),
        ('name = "toy"', 'name = "cuda"', "has a device `cuda` already"),
        ('name = "toy"', 'name = "gcu300"', "cannot read the name"),
        ('name = "toy"', 'name = "toy"\nhost = "torch_toy"', "would each make the device"),
        (', prefix = "toy"', "", "`prefix` is missing"),
        (" }", ', symbols = { Maloc = "get" } }', "did you mean `Malloc`"),
        ("library", "libary", "did you mean `library`"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(ManifestError, match=message):
        check(written(tmp_path, (old, new)))


def test_the_manifest_and_the_cpp_list_the_same_functions():
    source = (ROOT / "src/flagreg/compat/device/runtime.h").read_text()
    listed = {*re.findall(r"\bF\((\w+)", source), "GetErrorString"}
    assert listed == {*runtime.REQUIRED, *runtime.OPTIONAL}


def test_a_missing_library_or_function_is_named(tmp_path):
    def load(name="./libtoy.so", prefix="toy", **symbols):
        spec = runtime.Runtime(library=name, prefix=prefix, symbols=symbols)
        return libraries.load(spec, tmp_path)

    shutil.copy(library(LEAST), tmp_path / "libtoy.so")
    with pytest.raises(libraries.Absent, match=r'write "\./libtoy\.so"'):
        load("libtoy.so")
    with pytest.raises(ActivationError, match="no otherGetDeviceCount, otherSetDevice, otherFree"):
        load(prefix="other", Malloc="toyMalloc")
    with pytest.raises(ActivationError, match="no toyClear"):
        load(Memset="toyClear")
    assert (bool(load()["Malloc"][1]), load()["Memset"]) == (True, ("toyMemset", 0))


def test_a_process_has_one_device_and_a_machine_without_the_library_has_none(tmp_path):
    (tmp_path / "other").mkdir()
    source = """
        import sys, flagreg
        absent, first, second = sys.argv[1:]
        print(flagreg.activate(absent).reason)
        flagreg.activate(first, strict=True).close(), flagreg.activate(first, strict=True)
        flagreg.activate(second, strict=True)
    """
    paths = written(tmp_path), manifest(tmp_path / "other", FULL), tmp_path / "second.toml"
    paths[2].write_text(MANIFEST.format(library=library(LEAST)))
    done = python(source, *paths)
    assert "cannot load the runtime library libabsent.so" in done.stdout
    assert "has the device `toy` from another runtime" in done.stderr


def test_a_misspelt_vendor_gets_a_hint_and_a_new_one_does_not(tmp_path):
    def problems(vendor):
        return check(written(tmp_path, more=f'[provider]\nvendor = "{vendor}"\n')).problems

    assert [problem.suggestion for problem in problems("enflam")] == ["did you mean `enflame`?"]
    assert problems("acme") == ()
    refused = flagreg("init", "nvidai", cwd=tmp_path)
    assert (refused.returncode, "did you mean `nvidia`" in refused.stderr) == (2, True)


def test_a_vendor_that_flaggems_lacks_is_simulated_at_once(tmp_path):
    assert flagreg("init", "acme", cwd=tmp_path).returncode == 0
    assert check(tmp_path / "acme.toml").problems == ()
    program = """if True:
        import torch
        x = torch.randn(4, 6)
        for call in (lambda x: x.t().tanh(), lambda x: x.relu() @ x.t(), torch.special.i1):
            torch.testing.assert_close(call(x.to("acme")).cpu(), call(x))
    """
    options = "--simulate", "--usage", "usage.json", "--", "python", "-W", "error", "-c", program
    ran = flagreg("run", "acme.toml", *options, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    places = {c["op"]: c["via"] for c in json.loads((tmp_path / "usage.json").read_text())["calls"]}
    assert (places["tanh.default"], places["relu.default"]) == ("provider", "vendored")
