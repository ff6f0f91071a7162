"""Every portable kernel keeps to the limits of a vendor's compiler."""

import importlib
import inspect
import re
import sys

import pytest
from portable_calls import CHIPS, check, portable_only
from support import ROOT, execute
from triton import JITFunction

PORTABLE = ROOT / "vendor" / "portable"
CHECKS = "flagreg.compat.checks_kernel"  # it runs on the same chips, in front of any kernel


def defined_in(package):
    """The package's Triton functions, and the cached functions that generate its other kernels."""
    kernels, generators = set(), set()
    files = (file.relative_to(PORTABLE).with_suffix("") for file in PORTABLE.rglob("*.py"))
    for name in (CHECKS, *(".".join([package, *file.parts]) for file in files)):
        module = importlib.import_module(name.removesuffix(".__init__"))
        for value in vars(module).values():
            if isinstance(value, JITFunction):
                kernels.add(value)
            elif hasattr(value, "cache_info") and re.search(
                r"\bgenerated\(|\.kernel\(", inspect.getsource(value)
            ):
                generators.add(value)
    return kernels, generators


def uses(generator):
    return generator.cache_info().hits + generator.cache_info().misses


def test_each_kernel_is_right_under_the_defect_models(simulator, portable, monkeypatch):
    from flagreg.sim.interpreter import language

    kernels, generators = defined_in(portable("", "__name__"))
    before, reached, rewritten = {g: uses(g) for g in generators}, set(), language.rewritten
    monkeypatch.setattr(language, "rewritten", lambda k, *r: reached.add(k) or rewritten(k, *r))
    for chip, (*_, calls) in CHIPS.items():
        with portable_only(chip) as activation:
            for name, call in calls.items():
                check(activation, name, call)
    reached |= {k.fn.__globals__.get("formula") for k in reached}  # on pairs it runs as Python
    missed = [*(kernels - reached), *(g for g in generators if uses(g) == before[g])]
    names = sorted(f"{each.__module__.partition('.')[2]}.{each.__name__}" for each in missed)
    assert generators
    assert not names, f"add a call to tests/portable_calls.py that reaches {names}"


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "launches.pickle"
    result = execute(sys.executable, ROOT / "tests" / "portable_calls.py", path)
    assert result.returncode == 0, result.stderr
    return path


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm90", "gfx950"])
def test_each_kernel_compiles(launches, arch):
    replay = ROOT / "tests" / "portable_replay.py"
    result = execute(sys.executable, replay, launches, arch, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
