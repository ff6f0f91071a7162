import functools
import gc
import os

import hypothesis
import pytest
from support import write_overlay
from targets import gpu

import flagreg
from flagreg.manifest.lock import Verdicts
from flagreg.rules import call_forms, precautions

BARE = """schema = 1
[device]
name = "flagos"
vendor-name = "cuda"
dispatch-key = "PrivateUse1"
[provider]
vendor = "amd"
on-error = "fall-back"
[[patch]]
name = "device-name"
reason = "FlagGems calls the device cuda."
"""

# Tests run side by side, on tensors so small that further threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# With torch imported, a full collection takes half a second, and each activation would cause one.
gc.set_threshold(100_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("hardware"):
        (found, why_not), wanted = gpu(), marker.args or ("sm90", "gfx950")
        if found not in wanted:
            pytest.skip(f"needs an {' or '.join(wanted)} GPU: {why_not}")


@pytest.fixture
def overlay(tmp_path):
    """Writes an overlay, and returns its path."""
    return functools.partial(write_overlay, tmp_path)


@pytest.fixture
def bare(tmp_path):
    """A manifest with no exclusions, so that a test sees only what it plants."""
    (path := tmp_path / "bare.toml").write_text(BARE)
    return path


@pytest.fixture(scope="session")
def simulator():
    """This process's simulator, which is gcu300's, with nothing active. Gives `torch.flagos`."""
    import torch

    flagreg.activate("gcu300", simulate=True, strict=True).close()
    return torch.flagos


@pytest.fixture
def activate(simulator, overlay):
    """Activates an overlay on simulated gcu300, until the test ends."""
    import torch

    opened = []

    def activate(body="", **options):
        options = {"simulate": True, "record": True, "strict": True} | options
        opened.append(flagreg.activate(overlay(body), **options))
        return opened[-1]

    torch.manual_seed(0)
    yield activate
    for activation in opened:
        activation.close()
    simulator.set_device(0)


@pytest.fixture
def no_envelopes(monkeypatch):
    """Gives kernels every call that no exclusion takes."""
    everything = Verdicts(passed=tuple(call_forms.CLAUSES))
    monkeypatch.setattr(precautions.Envelopes, "_recorded", lambda *_: everything)


@pytest.fixture
def plant(simulator, monkeypatch, no_envelopes):
    """Puts a row into FlagGems' table, in place of any with its key. It gets every call."""
    import flag_gems

    def plant(key, *row):
        rest = [other for other in flag_gems._FULL_CONFIG if other[0] != key]
        monkeypatch.setattr(flag_gems, "_FULL_CONFIG", (*rest, (key, *row)))

    return plant


@pytest.fixture
def convolution(simulator):
    """Gives the host a convolution, for overlays that lack the portable one."""
    import torch

    from flagreg.sim import backend

    with torch.library._scoped_library("aten", "IMPL") as library:
        for key, kernel in backend.CONVOLUTION.items():
            library.impl(key.removesuffix(".default"), kernel, "PrivateUse1")
        yield
