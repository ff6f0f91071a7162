"""Runs a test on a device that is made from a runtime library, each in a long-lived process."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest
from support import ROOT
from targets import run_in_worker

import flagreg

FULL, LEAST, READABLE = "FULL", "LEAST", "READABLE"
"""The builds of runtime/toy.c. Triton's interpreter is the last one's compiler."""
ACME = pytest.param("acme", marks=pytest.mark.hardware("sm90"))
MANIFEST = """\
schema = 1

[device]
name = "toy"
dispatch-key = "PrivateUse1"
runtime = {{ library = "{library}", prefix = "toy" }}
"""


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="flagreg-toys-")


@functools.cache
def library(build):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = Path(_folder().name, f"libtoy-{build}.so")
    source = ROOT / "tests" / "runtime" / "toy.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-D{build}", source, "-o", path], check=True)
    return path


def manifest(folder, build=FULL, more=""):
    (path := Path(folder, "toy.toml")).write_text(MANIFEST.format(library=library(build)) + more)
    return path


def interpret():
    """Stands for a vendor's Triton plugin, whose driver finds its device in `torch.toy`."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from flagreg.sim import drivers
    from flagreg.sim.interpreter import Interpreter

    class Driver(drivers._PlainDriver):
        def get_current_target(self):
            return GPUTarget("toy", 1, 32)

    torch.toy.packed_dtypes = tuple
    (interpreter := Interpreter(torch.toy, None, has_dialect=False)).install()
    (driver := Driver(torch.toy, None)).benchmarker = interpreter.benchmark
    triton.runtime.driver.set_active(driver)


class Toy:
    def __init__(self, build, path, folder):
        import torch

        self.build, self.folder, self._path = build, Path(folder), path
        self.name = "acme" if build == "acme" else "toy"
        if not hasattr(torch, self.name):
            torch.ones(1, requires_grad=True).sum().backward()  # as a program's reference may
            self.activate().close()
            if build == READABLE:
                interpret()
        self.host = getattr(torch, self.name)
        self.host.set_device(0)
        self.runtime = ctypes.CDLL(path) if path else None
        torch.manual_seed(0)

    def activate(self, more="", **options):
        text = MANIFEST.format(library=self._path)
        if self.build == "acme":
            text = f'schema = 1\nextends = "{ROOT / "examples" / "acme.toml"}"\n'
        (path := self.folder / "toy.toml").write_text(text + textwrap.dedent(more))
        return flagreg.activate(path, strict=True, **options)


def on(*builds):
    """The test's first parameter is `toy`."""

    def decorate(test):
        @pytest.mark.parametrize("toy", builds)
        @functools.wraps(test)
        def wrapper(toy, **kwargs):
            path = None if toy == "acme" else str(library(toy))
            run_in_worker(toy, test, functools.partial(Toy, toy, path), kwargs)

        return wrapper

    return decorate
