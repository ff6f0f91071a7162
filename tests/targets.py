"""Runs one test body on simulated gfx950 and on a real GPU, each in a long-lived worker process.

A process has one device and one FlagGems vendor. A kernel that hangs or faults costs only a worker.
"""

import atexit
import functools
import gc
import inspect
import multiprocessing
import reprlib
import runpy
import tempfile
import textwrap
import traceback
from pathlib import Path

import pebble
import pytest
from support import launches, python

import flagreg

SIMULATED = "simulated"
HARDWARE = pytest.param("hardware", marks=pytest.mark.hardware)
BOTH = (SIMULATED, HARDWARE)
SECONDS = 240


@functools.cache
def gpu():
    """The bundled manifest for this machine's GPU, or None and the reason."""
    source = """
        from flagreg.rules.check import check
        from flagreg.device.accelerator import Accelerator
        for name in ("sm90", "gfx950"):
            print(Accelerator(check(name).manifest).start() or "")
    """
    result = python(source)
    assert result.returncode == 0, result.stderr
    reasons = dict(zip(("sm90", "gfx950"), result.stdout.splitlines(), strict=True))
    return next((name for name, why in reasons.items() if not why), None), reasons["sm90"]


class Target:
    def __init__(self, manifest, simulated, folder):
        import torch

        self.manifest, self.simulated, self.folder = manifest, simulated, Path(folder)
        self.device = torch.device("flagos" if simulated else "cuda", 0)
        torch.manual_seed(0)

    @property
    def host(self):
        import torch

        return torch.get_device_module(self.device)

    def activate(self, overlay="", **options):
        path = self.folder / "overlay.toml"
        path.write_text(f'schema = 1\nextends = "{self.manifest}"\n{textwrap.dedent(overlay)}')
        return flagreg.activate(path, simulate=self.simulated, strict=True, **options)

    def vendor(self, source):
        """Write `mine.kernel`, under a vendor/ beside the overlay."""
        from flagreg.provenance import vendoring
        from flagreg.provenance.record import Origin

        folder = self.folder / "vendor" / "mine"
        folder.mkdir(parents=True)
        (folder / "kernel.py").write_text(textwrap.dedent(source))
        vendoring.adopt(folder, Origin(statement="Written for a test."), "MIT")

    def put(self, *tensors):
        return [None if tensor is None else tensor.to(self.device) for tensor in tensors]

    launches = staticmethod(launches)


def decibels(result, expected):
    assert result.shape == expected.shape
    result, expected = result.cpu().double(), expected.cpu().double()
    return float(10 * (expected.square().sum() / (result - expected).square().sum()).log10())


@functools.cache
def _pool(target):
    pool = pebble.ProcessPool(1, context=multiprocessing.get_context("spawn"))
    atexit.register(pool.stop)
    return pool


_namespace = functools.cache(runpy.run_path)


@functools.cache
def _start_simulator():
    gc.set_threshold(100_000)  # as conftest.py does
    flagreg.activate("gfx950", simulate=True, strict=True).close()


def _target(manifest, simulated, folder):
    if simulated:
        _start_simulator()
    return Target(manifest, simulated, folder)


def run_in_worker(worker, test, make_target, kwargs):
    """Runs a test in the process of that name. `make_target` gets a temporary folder."""
    call = test.__code__.co_filename, test.__name__, make_target, kwargs
    _pool(worker).schedule(_in_worker, call, timeout=SECONDS).result()


def _in_worker(file, name, make_target, kwargs):
    with tempfile.TemporaryDirectory() as folder:
        try:
            inspect.unwrap(_namespace(file)[name])(make_target(folder), **kwargs)
        except pytest.fail.Exception as failure:  # it is no Exception, and would end the worker
            raise AssertionError(str(failure)) from failure
        except AssertionError as failure:  # pytest does not explain an assert in here
            *_, (frame, _) = traceback.walk_tb(failure.__traceback__)
            values = {name: reprlib.repr(value) for name, value in frame.f_locals.items()}
            raise AssertionError(f"{failure} with {values}") from failure
        except Exception as error:  # Dynamo's, for one, cannot be pickled
            raise RuntimeError(repr(error)) from error


def on(*targets):
    """The test's first parameter is `target`. Its others must pickle."""

    def decorate(test):
        @pytest.mark.parametrize("target", targets)
        @functools.wraps(test)
        def wrapper(target, **kwargs):
            simulated = target == SIMULATED
            manifest = "gfx950" if simulated else gpu()[0]
            run_in_worker(target, test, functools.partial(_target, manifest, simulated), kwargs)

        return wrapper

    return decorate
